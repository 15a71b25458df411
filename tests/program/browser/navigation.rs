//! Finding one's way in the pages: search, Back, comparisons, narrow windows and themes.

use serde_json::json;

use super::driver::{Browser, ESCAPE};
use super::{ROWS, with_pages};
use crate::common::scripted::three_passes;

#[test]
#[ignore = "needs Chromium and ChromeDriver"]
fn search_reads_transcripts_and_back_returns_to_the_view_before() {
    let (scratch, browser) = (with_pages(), Browser::start());
    for words in ["Tea Stall", "freeze lost", "stall tea freeze"] {
        browser.open(&scratch.path("run.html"));
        browser.click("input");
        browser.press(words.chars());
        assert_eq!(browser.texts(ROWS), ["starter.cards.freeze_lost_card"]);
    }

    browser.open(&scratch.path("run.html"));
    browser.click("#patterns tbody a");
    let matching = browser.texts(ROWS).len();
    assert!((1..24).contains(&matching) && browser.eval("scrollY > 500") == true);
    browser.click("#cases tbody a");
    browser.press([ESCAPE]);
    browser.wait_until("!location.hash.includes('case=')");
    assert_eq!(browser.texts(ROWS).len(), matching);
    browser.back();
    browser.wait_until("location.hash === '' && scrollY === 0");
    assert_eq!(browser.texts(ROWS).len(), 24);
    assert_eq!(browser.complaints(), json!([]));
}

#[test]
#[ignore = "needs Chromium and ChromeDriver"]
fn a_comparison_sets_like_beside_like_in_any_window() {
    let (scratch, browser) = (with_pages(), Browser::start());
    browser.open(&scratch.path("both.html"));
    browser.click("nav a[href$='did+not+pass+every+time&run=0']");
    assert_eq!(
        browser.texts("[role=status]"),
        ["0 of 24 cases (outcome: did not pass every time; in the run: good)"]
    );
    browser.click("#flips a[href$='lost']");
    browser.click("#cases tbody a");
    let tops = browser.eval("[...document.querySelectorAll('article')].map((trial) => trial.offsetTop)");
    assert!(tops[0] == tops[1] && tops[1] != tops[2], "{tops}");
    assert_eq!(browser.texts("dialog > dl dt")[0], "Expected");

    // The two runs agree in the one pass that both have.
    let mut once = three_passes(&scratch.scripted_trials(), false);
    let mut thrice = once.clone();
    once.iter_mut().for_each(|(_, passes)| passes.truncate(1));
    thrice[0].1[2] = serde_json::Value::Null;
    scratch.write_run("once", &once);
    scratch.write_run("thrice", &thrice);
    scratch.run("compare once thrice --html uneven.html").exits(0);
    browser.open(&scratch.path("uneven.html"));
    assert_eq!(browser.texts("#plot h2, #plot li b"), ["pass^1 by run", "100%", "100%"]);

    let phone = json!({"width": 380, "height": 800, "deviceScaleFactor": 1, "mobile": false});
    browser.devtools("Emulation.setDeviceMetricsOverride", phone);
    let is_in_view = "(node) => node.getBoundingClientRect().right <= innerWidth";
    assert_eq!(
        browser.eval(&format!("[...document.querySelectorAll('#cases .chip')].every({is_in_view})")),
        true
    );
    let backgrounds = ["light", "dark"].map(|theme| {
        let features = json!({"features": [{"name": "prefers-color-scheme", "value": theme}]});
        browser.devtools("Emulation.setEmulatedMedia", features);
        browser.eval("getComputedStyle(document.querySelector('.card')).backgroundColor")
    });
    assert_eq!(backgrounds, ["rgb(255, 255, 255)", "rgb(27, 34, 44)"]);
    assert_eq!(browser.complaints(), json!([]));
}
