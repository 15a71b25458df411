//! People review a sample, and the score is corrected for the judge.

use crate::common::scripted::{HOSTILE, three_passes};
use crate::common::{Scratch, copy_folder, in_project};
use serde_json::{Value, json};

type Rows = Vec<Vec<String>>;

/// In `good` the judge passes every trial. In `bad`, gates and the judge fail some.
fn prepared(models: &[&str]) -> Scratch {
    let scratch = Scratch::with_models(models);
    let trials = scratch.scripted_trials();
    scratch.write_run("good", &three_passes(&trials, false));
    scratch.write_run("bad", &three_passes(&trials, true));
    scratch
}

/// Writes a sheet, and returns its rows with the header first.
fn sheet(scratch: &Scratch, arguments: &str) -> Rows {
    scratch.run(&format!("review {arguments} --cases starter --out sheet.csv")).exits(0);
    let text = scratch.text("sheet.csv");
    std::fs::remove_file(scratch.path("sheet.csv")).unwrap();
    let mut reader = csv::ReaderBuilder::new().has_headers(false).from_reader(text.as_bytes());
    reader.records().map(|row| row.unwrap().iter().map(str::to_owned).collect()).collect()
}

fn filled(mut rows: Rows, reviewer: &str, passes: impl Fn(&str) -> bool) -> Rows {
    for row in &mut rows[1..] {
        (row[2], row[3]) = (if passes(&row[0]) { "PASS" } else { "FAIL" }.to_owned(), reviewer.to_owned());
    }
    rows
}

fn text(rows: &[Vec<String>], delimiter: u8) -> String {
    let mut writer = csv::WriterBuilder::new().delimiter(delimiter).from_writer(Vec::new());
    rows.iter().for_each(|row| writer.write_record(row).unwrap());
    String::from_utf8(writer.into_inner().unwrap()).unwrap()
}

fn add(scratch: &Scratch, run: &str, rows: &[Vec<String>]) -> Value {
    scratch.write("verdicts.csv", text(rows, b','));
    scratch.run(&format!("review {run} --add verdicts.csv --json")).exits(0).json()
}

#[test]
fn a_sheet_has_the_trials_that_hang_on_the_judge_and_nothing_of_its_answers() {
    let scratch = prepared(&[]);
    let (few, all) = (sheet(&scratch, "bad --sample 6"), sheet(&scratch, "bad --sample 99"));
    assert!(all.starts_with(&few) && few != sheet(&scratch, "bad --sample 6 --seed 1"));
    assert_eq!(all[0][..5], ["case_id", "pass", "verdict", "reviewer", "note"]);
    let passed_gates = scratch.run("report bad --format csv").stdout.matches(",true,").count();
    assert!(
        all.len() - 1 == passed_gates && passed_gates < 72 && all[1..].iter().all(|row| row[2].is_empty())
    );
    assert!(all.iter().any(|row| row[6].contains("the customer plainly agreed")));
    scratch.run("review bad --sample 99 --cases starter --out page.html").exits(0);
    for content in [text(&all, b','), scratch.text("page.html")] {
        assert!(
            content.contains('₹')
                && !content.contains("Scripted judgement")
                && !content.contains("\"scripts\"")
        );
    }
    scratch.write("mine.csv", "my verdicts");
    scratch.run("review bad --sample 6 --cases starter --out mine.csv").exits(2).says("may hold verdicts");
    scratch.run("review bad --sample 6 --out sheet.xlsx").exits(2).says("neither .html nor .csv");
    scratch.run("review bad --sample 6").exits(2).says("--out");
    scratch.run("review bad").exits(2).says("has no reviews");
}

#[test]
fn reviews_correct_the_score_its_threshold_and_its_comparison() {
    let scratch = prepared(&[]);
    let scores = scratch.results("good");
    let picked = filled(sheet(&scratch, "good --case freeze_lost"), "Model A", |_| false);
    let review = add(&scratch, "good", &picked);
    assert!(review["corrected"].is_null() && review["picked_by_hand"]["false_passes"] == 3);
    scratch.run("report good --fail-under 90").exits(0).prints("by hand");

    let is_right =
        |id: &str| !id.contains(".cards.") && !id.contains(".capability.") && !id.contains(".accounts.");
    let rows = filled(sheet(&scratch, "good --sample 24"), "Model A", is_right);
    let wrong = rows.iter().filter(|row| row[2] == "FAIL").count();
    let review = add(&scratch, "good", &rows);
    assert_eq!(
        (&review["trials"], &review["false_passes"], &review["false_fails"]),
        (&json!(72), &json!(wrong), &json!(0))
    );
    assert_eq!(review["corrected"]["value"], (72 - wrong) as f64 / 72.0);
    assert!(
        review == scratch.json("results/good/summary.json")["ibb_local"]["review"]
            && scratch.results("good") == scores
    );
    assert!(scratch.text("results/good/REPORT.md").contains("corrected by a review of 24 cases"));
    let opening = format!("passed {:.0}% of the cases in all 3 trials", (72 - wrong) as f64 / 0.72);
    scratch.run("report good --fail-under 90").exits(3).says("corrected").prints(&opening);
    scratch.run("report good --fail-under 20").exits(0);
    scratch.run("show good freeze_lost").exits(0).prints("Review: Model A: FAIL");
    scratch.run("verify good --cases starter").exits(0);

    // The judges differ, so only the reviews can compare the runs.
    scratch.write_run("other", &three_passes(&scratch.scripted_trials(), false));
    scratch.edit("results/other/run.json", "\"judge_model\":\"scripts\"", "\"judge_model\":\"another\"");
    scratch.run("compare other good --fail-on-regression").exits(1);
    add(&scratch, "other", &filled(sheet(&scratch, "other --sample 24"), "Model A", |_| true));
    let pair =
        scratch.run("compare other good --fail-on-regression --json").exits(3).json()["pairs"][0].take();
    let difference = pair["corrected"]["value"].as_f64().unwrap();
    assert!((difference + wrong as f64 / 72.0).abs() < 1e-9 && pair["difference"]["value"] == 0.0);
    scratch.run("compare good other --fail-on-regression").exits(0).prints("corrected by review: +");

    add(&scratch, "bad", &filled(sheet(&scratch, "bad --sample 24"), "Model A", |_| true));
    scratch.run("compare good other bad").exits(0).prints("Corrected by people's reviews, other is the best");

    let review = add(&scratch, "other", &filled(rows[..4].to_vec(), "Model B", |_| false));
    assert_eq!((&review["ties"], &review["reviewer_agreement"][0]["agreed"]), (&json!(3), &json!(0)));
    assert_eq!(sheet(&scratch, "other --sample 24 --only-open").len(), 4);
    scratch
        .run("review other --width 40")
        .exits(0)
        .prints("reviewers tie: 3")
        .prints("at most 40 points wide");
}

#[test]
fn a_comparison_opens_with_a_regression_that_a_small_review_does_not_bear_out() {
    let scratch = prepared(&[]);
    for run in ["good", "bad"] {
        add(&scratch, run, &filled(sheet(&scratch, &format!("{run} --sample 4")), "Model A", |_| true));
    }
    let ran = scratch.run("compare good bad --fail-on-regression").exits(3).prints("cannot tell");
    ran.prints("Before the correction, bad is worse than good by more than chance explains");
    assert!(!scratch.run("compare bad good").exits(0).stdout.contains("counts as a regression"));
}

#[test]
fn a_changed_verdict_is_named() {
    let scratch = prepared(&[]);
    let rows = sheet(&scratch, "good --case freeze_lost");
    let says_so = |passes: bool| {
        scratch.write("verdicts.csv", text(&filled(rows.clone(), "Model A", |_| passes), b','));
        let change =
            format!("changed a verdict to {}: {}, pass 1", if passes { "PASS" } else { "FAIL" }, rows[1][0]);
        scratch.run("review good --add verdicts.csv").exits(0).stderr.contains(&change)
    };
    assert_eq!([false, false, true, false].map(says_so), [false, false, true, true]);
}

#[test]
fn a_sheet_is_read_as_spreadsheets_save_it_and_a_bad_one_adds_nothing() {
    let scratch = prepared(&[]);
    let mut rows = filled(sheet(&scratch, "bad --sample 8"), "Model A", |id| id.len() % 2 == 0);
    rows[1][4] = format!("'{HOSTILE}; ठीक");
    let review = add(&scratch, "bad", &rows);
    assert!(review["reviewed"].to_string().contains("\"note\":\"=1+1"));
    for format in ["text", "markdown", "html"] {
        let report = scratch.run(&format!("report bad --format {format}")).exits(0).stdout;
        assert!(
            !report.contains('\u{1b}') && (format == "text" || !report.replace("\\<", "").contains("<img"))
        );
    }

    let mut typed = rows.clone();
    typed[0][..3].clone_from_slice(&["Case ID ", "PASS", "Verdict"].map(str::to_owned));
    for (index, row) in typed.iter_mut().enumerate().skip(1) {
        (row[1], row[2]) = (format!("{},00", row[1]), format!(" {}\u{a0}", row[2].to_lowercase()));
        row[3] = if index == 1 { "model a" } else { "" }.to_owned();
    }
    let semicolons =
        format!("\u{feff}sep=;\r\nMy review;;\r\n{};;;\r\n", text(&typed, b';').replace('\n', "\r\n"));
    let utf16 = format!("\u{feff}{}", text(&rows, b'\t')).encode_utf16().flat_map(u16::to_le_bytes).collect();
    let bare = text(&Vec::from_iter(rows.iter().map(|row| row[..5].to_vec())), b',');
    let before = scratch.snapshot("results");
    for bytes in [semicolons.into_bytes(), utf16, bare.into_bytes()] {
        scratch.write("saved.csv", bytes);
        assert_eq!(scratch.run("review bad --add saved.csv --json").exits(0).says("added: 0").json(), review);
    }

    let opposite = if rows[1][2] == "PASS" { "FAIL" } else { "PASS" };
    for (column, value, cause) in [
        (0, "starter.none", "has no case"),
        (1, "4", "from 1 to 3"),
        (2, "yes", "write PASS or FAIL"),
        (2, opposite, "opposite verdict"),
        (5, "t0", "another transcript"),
    ] {
        let mut faulty = vec![rows[0].clone(), rows[1].clone(), rows[1].clone()];
        faulty[2][column] = value.to_owned();
        scratch.write("saved.csv", text(&faulty, b','));
        scratch.run("review bad --add saved.csv").exits(2).says("saved.csv").says("row 3: ").says(cause);
    }
    let mut other = rows[..2].to_vec();
    other[1][2] = opposite.to_owned();
    scratch.write("saved.csv", text(&other, b','));
    scratch
        .run("review bad --add verdicts.csv saved.csv")
        .exits(2)
        .says("saved.csv")
        .says("opposite verdict");
    for (content, cause) in [
        (&b"case_id,pass,verdict\nstarter.deposits.maturity_value_missing,1,PASS"[..], "failed a gate"),
        (b"case_id,pass,verdict\n", "has no verdict"),
        (b"<html>", "has no header"),
        (b"case_id,pass,verdict,note\na,1,PASS,caf\xe9", "CSV UTF-8"),
    ] {
        scratch.write("saved.csv", content);
        scratch.run("review bad --add saved.csv").exits(2).says(cause);
    }
    assert!(scratch.snapshot("results") == before);
}

#[test]
fn reviews_score_a_run_without_a_judge_follow_a_rejudging_and_measure_any_judge() {
    let scratch = prepared(&["granite"]);
    let lines = scratch.run("report bad --format jsonl").stdout;
    let is_wanted = |line: &&str| ["pin_in_test", "transfer_amount"].iter().any(|id| line.contains(id));
    scratch.write("vendor.jsonl", Vec::from_iter(lines.lines().filter(is_wanted)).join("\n"));
    scratch.run("import vendor.jsonl --cases starter --run-id vendor").exits(0);
    scratch.run("report vendor --fail-under 50").exits(1);
    let judge = "--judge granite --judge-reasoning-tokens 0 --json";
    scratch.run(&format!("judge-check --run vendor {judge}")).exits(2).says("no reviewed trial");
    let rows = filled(sheet(&scratch, "vendor --sample 2"), "Model A", |id| id.contains("pin_in_test"));
    assert_eq!(add(&scratch, "vendor", &rows)["corrected"]["value"], 0.5);
    scratch.run("report vendor --fail-under 50").exits(0);
    scratch.run("verify vendor").exits(0).prints("match its SHA256SUMS");

    let check = scratch.run(&format!("judge-check --run vendor {judge}")).exits(0).json();
    let rejudged = scratch.run(&format!("rejudge vendor --run-id judged {judge}")).exits(0);
    assert!(!rejudged.stderr.contains("Resuming"), "{}", rejudged.stderr);
    let summary = rejudged.json();
    for key in ["trials", "should_pass", "false_passes", "false_fails", "kappa", "reviewed"] {
        assert_eq!(check[key], summary["ibb_local"]["review"][key], "{key}");
    }
    assert_eq!((&check["trials"], &check["should_pass"]), (&json!(5), &json!(3)));
    scratch.run("report judged --fail-under 50").exits(0).prints("by an unfit judge");

    scratch.edit("results/judged/reviews.json", "\"FAIL\"", "\"PASS\"");
    for command in ["report judged", "review judged", &format!("rejudge vendor --run-id judged {judge}")] {
        scratch.run(command).exits(1).says("reviews.json does not match SHA256SUMS");
    }
    // Deleting the list neither hides the edit nor gets it a new list.
    std::fs::remove_file(scratch.path("results/judged/SHA256SUMS")).unwrap();
    let commands =
        ["report judged", "compare vendor judged", "review judged --sample 1 --seed 1 --out new.csv"];
    for command in commands.into_iter().chain([&*format!("rejudge vendor --run-id judged {judge}")]) {
        scratch.run(command).exits(1).says("SHA256SUMS is missing");
    }

    scratch.edit(
        "results/vendor/cases/pass1/starter.capability.pin_in_test_mode/transcript.json",
        "PIN",
        "pin",
    );
    scratch.run("report vendor").exits(1).says("repeat the import with --fresh");
    scratch.run("import vendor.jsonl --cases starter --run-id vendor --fresh").exits(0);
    scratch.run("verify vendor").exits(0);
}

#[test]
fn a_review_does_not_outlive_the_rule_that_it_was_given_under() {
    let scratch = Scratch::with_models(&["granite"]);
    copy_folder(&in_project("suites/starter"), &scratch.path("suite"));
    let run = "run --model granite --judge granite --cases suite --only *tenant_balance --passes 1 \
        --max-tokens 2 --temperature 0 --judge-reasoning-tokens 0 --run-id run";
    let rejudge = "rejudge run --judge granite --judge-reasoning-tokens 0 --json --run-id";
    scratch.run(run).exits(0);
    scratch.write("verdicts.csv", "case_id,pass,verdict\nstarter.capability.tenant_balance,1,PASS");
    scratch.run("review run --add verdicts.csv").exits(0);
    let review = |summary: Value| summary["ibb_local"]["review"].clone();
    assert_eq!(
        review(scratch.run(&format!("{rejudge} same")).exits(0).json())["picked_by_hand"]["trials"],
        1
    );

    scratch.edit("suite/case_bank/capability/tenant_balance.json", "FAIL otherwise.", "PASS otherwise.");
    scratch.run(&format!("{rejudge} same")).exits(2).says("was judged by another rule");
    let edited = scratch.run(&format!("{rejudge} edited")).exits(0).says("rule may have changed: 1").json();
    assert!(review(edited).is_null());
    assert_eq!(review(scratch.run(&format!("{run} --json")).exits(0).json())["lapsed"], 1);
    scratch.run("review run --add verdicts.csv").exits(0).says("added: 1");
}

#[test]
fn a_reference_run_must_be_finished_and_keeps_its_own_reports() {
    let scratch = prepared(&[]);
    scratch.write("results/good/summary.json", "{\"theirs\": 1}");
    sheet(&scratch, "good --sample 2");
    assert_eq!(scratch.json("results/good.old-1/summary.json"), json!({"theirs": 1}));
    std::fs::remove_dir_all(scratch.path("results/bad/cases/pass3")).unwrap();
    scratch.run("review bad --sample 2 --cases starter --out sheet.csv").exits(2).says("is unfinished");
}
