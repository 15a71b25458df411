//! The pages on A4 paper, read back from the PDF.

use super::driver::Browser;
use super::with_pages;
use crate::common::{Ran, Scratch};

/// The PDF's lines, with single spaces between their words.
fn printed(scratch: &Scratch, browser: &Browser) -> Vec<String> {
    scratch.write("page.pdf", browser.print());
    let text = Ran::of(&mut scratch.command_of("pdftotext", "-layout page.pdf -")).exits(0).stdout;
    text.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
}

#[track_caller]
fn assert_has(lines: &[String], text: &str, times: usize) {
    let all = lines.join("\n");
    assert_eq!(all.matches(text).count(), times, "{text} in\n{all}");
}

#[test]
#[ignore = "needs Chromium, ChromeDriver and pdftotext"]
fn tables_are_printed_whole_and_an_open_case_in_place_of_the_report() {
    let (scratch, browser) = (with_pages(), Browser::start());
    browser.open(&scratch.path("run.html"));
    browser.click(".reasons a[href$='verdict=A3']");
    let lines = printed(&scratch, &browser);
    assert_has(&lines, &browser.texts(".heat tbody tr:last-child > *").join(" "), 1);
    assert_has(&lines, "of 24 cases (a trial's verdict: A3)", 1);
    assert_has(&lines, "A3 S2 PASS", 1);
    assert_eq!(browser.eval("document.querySelectorAll('details[open]').length"), 0);

    browser.click("#cases tbody a[href*='transfer_amount']");
    let lines = printed(&scratch, &browser);
    for once in ["Pass 1 A3", "Pass 2 S2", "Pass 3 PASS", "Expected amount"] {
        assert_has(&lines, once, 1);
    }
    assert_has(&lines, "Failure patterns", 0);
    let turns = browser.texts("dialog .messages small");
    assert_has(&lines, " · assistant", turns.iter().filter(|turn| turn.ends_with("assistant")).count());

    browser.open(&scratch.path("both.html"));
    let pair = browser.texts("[aria-label='Case by case'] td").join(" ");
    assert!(pair.ends_with("0.004 0.004"), "{pair}");
    assert_has(&printed(&scratch, &browser), &pair, 1);
}
