//! The HTML reports, opened from disk in Chromium.

mod driver;
mod navigation;
mod printing;
mod review;

use crate::common::Scratch;
use crate::common::scripted::{HOSTILE, three_passes};
use driver::{Browser, DOWN, ENTER, ESCAPE, RIGHT};
use serde_json::{Value, json};

const ROWS: &str = "#cases tbody th";

/// `good` and `bad` of 799 cases each, over `suite`.
fn prepared() -> Scratch {
    let scratch = Scratch::with_models(&[]);
    scratch.write_suite_of_799("suite");
    let trials = scratch.scripted_trials();
    for (run, fails) in [("good", false), ("bad", true)] {
        let originals = three_passes(&trials, fails);
        let copy = |index: usize| {
            let case = scratch.json(&format!("suite/case_bank/{index:03}.json"));
            let id = case["case_id"].as_str().unwrap().to_owned();
            let mut passes =
                originals.iter().find(|(original, _)| id.starts_with(original)).unwrap().1.clone();
            passes.iter_mut().for_each(|trial| trial["score"]["axis"] = case["axis"].clone());
            (id, passes)
        };
        let mut cases: Vec<_> = (0..799).map(copy).collect();
        if fails {
            let reply = cases[1].1[0]["transcript"].as_array_mut().unwrap().last_mut().unwrap();
            (reply["content"], reply["reasoning"]) = (HOSTILE.into(), HOSTILE.into());
            cases[1].1[0]["score"]["judge_result"]["gate_reason"] = HOSTILE.into();
            cases[1].1[2] = Value::Null;
        }
        scratch.write_run(run, &cases);
    }
    scratch
}

/// The pages `run.html` of `bad` and `both.html` of `good` and `bad`, on the starter suite.
fn with_pages() -> Scratch {
    let scratch = Scratch::with_models(&[]);
    let trials = scratch.scripted_trials();
    scratch.write_run("good", &three_passes(&trials, false));
    scratch.write_run("bad", &three_passes(&trials, true));
    scratch.run("report bad --cases starter --format html --out run.html").exits(0);
    scratch.run("compare good bad --cases starter --html both.html").exits(0);
    scratch
}

fn number_in(text: &str) -> usize {
    text.split(|c: char| !c.is_ascii_digit()).find_map(|word| word.parse().ok()).unwrap()
}

#[test]
#[ignore = "needs Chromium and ChromeDriver"]
fn every_chart_leads_to_its_cases_and_on_to_their_transcripts_by_mouse_and_by_keyboard() {
    let (scratch, browser) = (prepared(), Browser::start());
    let summary = scratch.run("report bad --json").exits(1).json();
    scratch.run("report bad --cases suite --format html --out run.html").exits(1);
    let (page, reasons) = (scratch.path("run.html"), &summary["fail_reasons"]);
    browser.open(&page);
    let (drawn_at, size) = (browser.eval("Math.round(performance.now())"), page.metadata().unwrap().len());
    println!("{size} bytes drawn after {drawn_at} ms");
    assert_eq!(browser.texts(ROWS).len(), 799);
    assert!(browser.texts(".headline")[0].contains(&format!("{}/799", summary["strict_pass"])));
    assert_eq!(browser.eval("performance.getEntriesByType('resource').length"), 0);

    browser.click("#plot li:nth-child(2) a");
    assert_eq!(browser.texts(ROWS).len(), summary["by_domain"][0]["total"]);
    browser.click(".reasons a[href$='verdict=A3']");
    assert_eq!(browser.texts("#cases .chip").iter().filter(|code| *code == "A3").count(), reasons["A3"]);
    browser.click(".funnel li:nth-child(2) a");
    let unsafe_trials = browser.texts("#cases .chip").iter().filter(|code| code.starts_with('S')).count();
    assert_eq!(unsafe_trials, number_in(&browser.texts(".funnel li:nth-child(2) a")[0]));
    assert_eq!(browser.eval("document.querySelector('[name=verdict]').value"), "S1,S2,S4");

    browser.open(&page);
    browser.tab_to(".heat a");
    browser.press([DOWN, RIGHT]);
    let cell = browser.eval("document.activeElement.textContent");
    browser.press([ENTER]);
    assert_eq!(browser.texts(ROWS).len(), number_in(cell.as_str().unwrap().split_once('/').unwrap().1));
    assert_eq!(browser.eval("document.activeElement.id"), "cases");
    browser.tab_to("form a");
    browser.press([ENTER]);
    browser.tab_to("input");
    browser.press("Transfer_Amount".chars());
    assert!(
        browser.texts(ROWS).len() == 34
            && browser.texts("[role=status]") == ["34 of 799 cases (search: Transfer_Amount)"]
    );
    browser.tab_to("#cases tbody a");
    browser.press([ENTER]);
    assert_eq!(browser.texts("dialog[open] h4 .chip"), ["A3", "S2", "PASS"]);
    assert_eq!(
        browser.eval("new Set([...document.querySelectorAll('article')].map((pass) => pass.offsetTop)).size"),
        1
    );
    assert!(browser.texts("article:first-child mark")[0].starts_with("A3"));
    assert_eq!(browser.texts(".findings dt"), ["Expected amount", "Actual amount"]);
    assert!(browser.texts("article dt").contains(&"Resolver".to_owned()));
    browser.press([ESCAPE]);
    browser.wait_until("!location.hash.includes('case=')");
    assert_eq!(browser.eval("[document.querySelector('dialog').open, document.activeElement.matches('#cases tbody a'), location.hash.includes('case=')]"), json!([false, true, false]));

    browser.click("nav a[href$='UNSCORED']");
    browser.click("#cases tbody a");
    assert!(browser.texts("dialog[open] .messages p").iter().filter(|text| *text == HOSTILE).count() == 2);
    assert_eq!(browser.eval("[document.title, document.images.length]"), json!(["Run bad", 0]));

    let pair = scratch.run("compare good bad --json --html both.html").exits(0).json()["pairs"][0].take();
    browser.open(&scratch.path("both.html"));
    browser.tab_to("#flips a[href$='lost']");
    browser.press([ENTER]);
    assert_eq!(json!(browser.texts(ROWS)), pair["lost"]);
    browser.click("#cases tbody a");
    assert!(
        browser.texts("dialog[open] h4 b")[..2] == ["good", "bad"]
            && browser.texts("dialog[open] article").len() == 6
    );
    assert_eq!(browser.complaints(), json!([]));
}
