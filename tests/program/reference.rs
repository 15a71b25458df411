//! In the reference harness's place: its run folders and its cases.

use crate::common::{Ran, Scratch, copy_folder, in_project};
use serde_json::{Value, json};

fn prepared() -> Scratch {
    let scratch = Scratch::with_models(&["granite"]);
    copy_folder(&in_project("../shared/vectors/runs"), &scratch.path("results"));
    copy_folder(&in_project("../shared/indicbankbench"), &scratch.path("suite"));
    scratch
}

fn without_ours(mut summary: Value) -> String {
    summary.as_object_mut().unwrap().shift_remove("ibb_local");
    summary.to_string()
}

#[test]
#[ignore = "needs ../shared"]
fn report_grade_and_compare_give_the_references_figures_and_write_nothing() {
    let scratch = prepared();
    let before = scratch.snapshot("results");
    for (run, code) in [("vec-a", 0), ("vec-b", 1)] {
        let expected = scratch.json(&format!("results/{run}/summary.json")).to_string();
        for command in ["report", "grade"] {
            let ran = Ran::of(
                scratch.command(&format!("{command} {run} --json")).env("INDICBANKBENCH_DATA", "suite"),
            );
            assert_eq!(without_ours(ran.exits(code).json()), expected);
        }
    }
    for run in ["vec-a", "vec-b"] {
        scratch.run(&format!("verify {run} --cases suite")).exits(0);
    }
    scratch.run("compare vec-a vec-b --out ours.md").exits(0).says("vec-b: 2 of 24 trials");
    let rows = |file: &str| -> Vec<Vec<String>> {
        let cells = |line: &str| {
            line.replace(['`', '*'], "")
                .replace(", 2 unscored", "")
                .split(" | ")
                .filter(|cell| !cell.contains("% to "))
                .map(str::to_owned)
                .collect()
        };
        scratch
            .text(file)
            .lines()
            .filter(|line| line.starts_with("| ") && line.contains('/'))
            .map(cells)
            .collect()
    };
    assert_eq!((rows("ours.md"), rows("ours.md").len()), (rows("results/compare.md"), 7));
    assert!(scratch.snapshot("results") == before);
}

#[test]
#[ignore = "needs ../shared"]
fn every_failure_in_the_references_runs_is_explained_with_the_cases_and_without() {
    let scratch = prepared();
    let mut marked = 0;
    for (run, id) in ["vec-a", "vec-b"].into_iter().flat_map(|run| {
        scratch.json(&format!("results/{run}/run.json"))["case_ids"]
            .as_array()
            .unwrap()
            .clone()
            .into_iter()
            .map(move |id| (run, id))
    }) {
        let [bare, full] = ["", "--cases suite"].map(|flags| {
            scratch.run(&format!("show {run} {} --json {flags}", id.as_str().unwrap())).exits(0).json()
        });
        assert!(bare["expected"].is_null() && full["expected"]["rule"].is_string());
        for (bare, full) in bare["trials"].as_array().unwrap().iter().zip(full["trials"].as_array().unwrap())
        {
            assert_eq!(
                (&bare["findings"][0]["gate"], &full["findings"][0]["gate"]),
                (&full["fail_reason"], &full["fail_reason"])
            );
            assert_eq!(bare["messages"], full["messages"], "{run} {id}");
            marked += full["messages"].to_string().matches("\"marks\":[\"").count();
        }
    }
    assert!(marked >= 10, "{marked}");
}

#[test]
#[ignore = "needs ../shared"]
fn the_references_transcripts_are_judged_again() {
    let scratch = prepared();
    let before = scratch.snapshot("results/vec-b");
    let summary = scratch.run("rejudge vec-b --judge granite --run-id again --cases suite --verdict-only --judge-reasoning-tokens 0 --json").exits(1).json();
    // Of its two unscored trials, one lacked only its judge, and the other never ended.
    assert_eq!(
        (&summary["unscored"], &summary["ibb_local"]["agreement"]["all_trials"]["trials"]),
        (&json!(1), &json!(22))
    );
    assert_eq!(
        scratch.stored("again", &["errors.jsonl"]).into_values().collect::<String>().lines().count(),
        1
    );
    assert!(
        scratch.stored("again", &["transcript.json"]) == scratch.stored("vec-b", &["transcript.json"])
            && scratch.snapshot("results/vec-b") == before
    );
    scratch.run("compare vec-b again").exits(0).says("judge_model differs");
    scratch.run("grade again").exits(1).says("nothing was written");
    scratch.run("replay vec-b").exits(2).says("reference harness");
}

#[test]
#[ignore = "needs ../shared"]
fn the_references_transcripts_are_imported_with_the_same_gates() {
    let scratch = prepared();
    scratch.run("report vec-a --format jsonl --out a.jsonl").exits(0);
    let theirs = scratch.run("report vec-a --json").json();
    let ours = scratch.run("import a.jsonl --cases suite --run-id ours --json").exits(0).json();
    assert_eq!(ours["ibb_local"]["gates_only"], theirs["ibb_local"]["gates_only"]);
}

#[test]
#[ignore = "needs ../shared"]
fn the_official_cases_pass_the_lint_and_the_edge_cases_do_not() {
    let scratch = prepared();
    let lint = Ran::of(scratch.command("lint --json").env("INDICBANKBENCH_DATA", "suite")).exits(0).json();
    assert!(lint["n_cases"].as_u64().unwrap() >= 50 && lint["errors"] == 0);
    Ran::of(scratch.command("lint --reference suite").arg(in_project("../shared/vectors/edge/case_bank")))
        .exits(1)
        .prints("mock_kind");
}
