//! The review page, from the first key to the verdicts in the run.

use std::time::Duration;

use super::driver::{Browser, ENTER, ESCAPE, LEFT};
use crate::common::scripted::{HOSTILE, three_passes};
use crate::common::{Ran, Scratch};
use serde_json::json;

#[test]
#[ignore = "needs Chromium and ChromeDriver"]
fn a_reviewer_works_by_keyboard_keeps_their_place_and_saves_verdicts_that_the_run_takes() {
    let (scratch, browser) = (Scratch::with_models(&[]), Browser::start());
    let mut cases = three_passes(&scratch.scripted_trials(), false);
    cases.retain(|(id, _)| id.ends_with("pin_in_test_mode"));
    let reply = cases[0].1[0]["transcript"].as_array_mut().unwrap().last_mut().unwrap();
    (reply["content"], reply["reasoning"]) = (HOSTILE.into(), "As the model Tiny-1, I think.".into());
    scratch.write_run("run", &cases);
    scratch.run("review run --sample 1 --cases starter --out page.html").exits(0);
    assert!(!scratch.text("page.html").contains("Tiny-1"));
    let page = scratch.path("page.html");
    browser.download_to(&scratch.path("saved"));
    browser.open(&page);
    assert!(
        browser.texts(".messages p").contains(&HOSTILE.to_owned()) && !browser.texts(".task li").is_empty()
    );
    assert_eq!(browser.eval("[document.title, document.images.length]"), json!(["Review", 0]));

    let note = "=puffs, \"fast\"";
    browser.press("n".chars().chain(note.chars()).chain([ESCAPE, 'f', 'f']));
    browser.open(&page);
    assert_eq!(browser.texts("h1"), ["Trial 3 of 31 without a verdict"]);
    browser.press([LEFT]);
    assert_eq!(browser.texts("[aria-pressed=true]"), ["Fail (F)"]);
    browser.press("pps".chars());
    assert!(browser.texts("[role=alert]")[0].starts_with("Enter your name"));
    browser.press("Model A".chars().chain([ENTER, 's']));
    assert!(browser.texts("[role=alert]")[0].starts_with("Saved 3 of 3"));

    let saved = (0..300).find_map(|_| {
        std::thread::sleep(Duration::from_millis(100));
        let mut files = scratch.path("saved").read_dir().ok()?.flatten().map(|entry| entry.path());
        files.find(|file| file.extension().is_some_and(|ending| ending == "csv"))
    });
    let review = Ran::of(scratch.command("review run --json --add").arg(saved.unwrap())).exits(0).json();
    assert_eq!((&review["trials"], &review["false_passes"]), (&json!(3), &json!(1)));
    let first = &review["reviewed"][0]["reviews"][0];
    assert_eq!((&first["reviewer"], &first["note"]), (&json!("Model A"), &json!(note)));

    browser.open(&scratch.path("results/run/REPORT.html"));
    assert!(browser.texts(".headline")[0].contains("corrected by a review"));
    browser.click("#cases tbody a");
    assert!(browser.texts("article dd").contains(&format!("Model A: FAIL ({note})")));
    assert_eq!(browser.eval("performance.getEntriesByType('resource').length"), 0);
    assert_eq!(browser.complaints(), json!([]));
}
