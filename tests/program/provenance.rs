//! Doing a run's work again: its recorded command, `replay`, `rejudge`, and several models at once.

use std::fs;

use crate::common::{BRIEF, Ran, Scratch, copy_folder, in_project};
use serde_json::{Value, json};

#[test]
fn the_recorded_command_repeats_the_run_from_any_folder() {
    let scratch = Scratch::with_models(&["granite", "llama"]);
    copy_folder(&in_project("suites/starter"), &scratch.path("my suite"));
    scratch.write("rubric.txt", "Grade it.");
    let flags = "--judge llama --judge-prompt rubric.txt --only *card* --seed 7 --top-k 9 --top-p 0.9 --quantize q8_0 --tool-format prompt --candidate-label=-x";
    let mut run =
        scratch.command(&format!("run --model granite {BRIEF} {flags} --run-id first --json --cases"));
    let ours = Ran::of(run.arg("my suite")).exits(0).json()["meta"]["ibb_local"].take();
    let command = ours["command"].as_str().unwrap();
    for report in ["REPORT.md", "REPORT.html"].map(|name| scratch.text(&format!("results/first/{name}"))) {
        let facts = [
            &ours["play"]["weights_sha256"][0],
            &ours["score"]["weights_sha256"][0],
            &ours["play"]["template_sha256"],
            &ours["suite"]["fingerprint"],
            &ours["backend"],
            &ours["version"],
        ];
        assert!(
            facts.iter().all(|fact| report.contains(fact.as_str().unwrap())) && report.contains("--seed 7")
        );
    }
    let line = format!(
        "cd granite && {} --results ../results",
        command.replacen("ibb-local", env!("CARGO_BIN_EXE_ibb-local"), 1)
    );
    Ran::of(scratch.command_of("sh", "-c").arg(line)).exits(0);
    let second = command.rsplit_once("--run-id ").unwrap().1;
    assert!(scratch.results(second) == scratch.results("first"));
    assert_eq!(scratch.json(&format!("results/{second}/run.json"))["ibb_local"]["command"], command);
}

#[test]
fn a_start_that_plays_nothing_does_not_put_its_machine_in_the_record() {
    let scratch = Scratch::with_models(&["granite"]);
    let [first, second] = ["", "--backend portable --threads 1"].map(|flags| {
        scratch
                .run(&format!("run --model granite --cases starter {BRIEF} {flags} --json"))
                .exits(0)
                .json()["meta"]
                .take()
    });
    assert_eq!(first, second);
}

fn edit_trace(scratch: &Scratch, trial: &Value, edit: impl Fn(&mut Value)) {
    let path =
        format!("results/run/cases/pass{}/{}/trace.json", trial["pass"], trial["case_id"].as_str().unwrap());
    let mut trace = scratch.json(&path);
    edit(&mut trace["candidate"]["calls"][0]);
    scratch.write(&path, trace.to_string());
    // Otherwise the checksums would give the edit away before any replay.
    if scratch.path("results/run/SHA256SUMS").exists() {
        scratch.unseal("run");
    }
}

#[test]
fn replay_confirms_an_exact_run_and_notices_what_differs() {
    let scratch = Scratch::with_models(&["granite", "llama"]);
    scratch.run(&format!("run --model granite --cases starter {BRIEF} --run-id run --verdict-only")).exits(0);
    let before = scratch.snapshot("results");
    let replay = scratch.run("replay run --sample 3 --threads 1 --concurrency 1 --json").exits(0).json();
    let trials = replay["trials"].as_array().unwrap();
    assert!(
        trials.len() == 3
            && trials.iter().all(|trial| trial["identical"] == true && trial["method"] == "exact")
    );
    assert!(scratch.snapshot("results") == before);

    scratch.run("replay run --model llama").exits(2).says("weights_sha256: was");
    fs::rename(scratch.path("granite"), scratch.path("moved")).unwrap();
    scratch.run("replay run --model moved").exits(0).prints("Identical: 4 of 4");
    edit_trace(&scratch, &trials[0], |call| {
        call["token_ids"][0] = ((call["token_ids"][0].as_u64().unwrap() + 1) % 256).into()
    });
    scratch
        .run("replay run --model moved")
        .exits(1)
        .prints("DIFFERS: the tokens of reply 1 differ")
        .prints("Identical: 3 of 4");
    scratch.write(
        &format!("results/run/cases/pass1/{}/transcript.json", trials[0]["case_id"].as_str().unwrap()),
        "[]",
    );
    scratch.run("replay run --model moved").exits(1).says("not the one that was played");
}

#[test]
fn without_a_promise_of_exactness_replay_feeds_the_tokens_and_compares_log_probabilities() {
    let scratch = Scratch::with_models(&["granite"]);
    scratch.run("run --model granite --cases starter --only *pin_in_test* --passes 2 --max-tokens 40 --judge-reasoning-tokens 0 --verdict-only --run-id run").exits(0);
    let replay =
        |code| scratch.run("replay run --backend portable --json").exits(code).json()["trials"].take();
    let trial = replay(0)[0].take();
    assert_eq!(
        (&trial["method"], &trial["identical"], &trial["agrees"]),
        (&json!("log-probabilities"), &json!(false), &json!(true))
    );
    // What is fed is the stored token, which the seed would not have drawn.
    edit_trace(&scratch, &trial, |call| {
        call["token_ids"][0] = if call["token_ids"][0] == 64 { 65 } else { 64 }.into()
    });
    assert!(replay(1)[0]["detail"].as_str().unwrap().contains("the transcript differs"));
    let other = replay(1)[1].take();
    edit_trace(&scratch, &other, |call| call["log_probabilities"].as_array_mut().unwrap().fill(json!(-0.01)));
    assert_eq!(replay(1)[1]["detail"], "the log-probabilities differ");
}

#[test]
fn several_models_share_one_load_of_the_judge_and_are_compared() {
    let scratch = Scratch::with_models(&["granite", "llama", "smollm3"]);
    let run = |flags: &str| scratch.run(&format!("run --cases starter {BRIEF} {flags}"));
    let loads = |ran: &Ran| {
        Vec::from_iter(ran.stderr.lines().filter_map(|line| line.strip_prefix("Loading "))).join(" ")
    };
    let ran = run("--model granite --model llama --judge smollm3 --run-id both --json").exits(0);
    assert_eq!(
        (loads(&ran).as_str(), &ran.json()["pairs"][0]["second"]),
        ("granite llama smollm3", &json!("both.llama"))
    );
    run("--model llama --judge smollm3").exits(0);
    assert!(scratch.results("both.llama") == scratch.results("llama"));
    assert_eq!(
        loads(
            &run("--model granite --model llama --judge smollm3 --run-id both --fail-under 100")
                .exits(3)
                .prints("Run comparison")
        ),
        ""
    );

    let ran = run("--model granite --model smollm3")
        .exits(0)
        .says("the first candidate, granite")
        .prints("granite: The candidate judged itself");
    assert_eq!(loads(&ran), "smollm3 granite");
    scratch.run("compare llama smollm3").exits(0).says("judge's weights differs");
    run("--model granite --model ./granite").exits(2).says("would share the run folder");
}

#[test]
fn rejudging_gives_the_run_that_the_new_judge_would_have_made() {
    let scratch = Scratch::with_models(&["granite", "llama"]);
    let run =
        format!("run --model granite --cases starter {} --only *capability*", BRIEF.replace("--limit 2", ""));
    scratch.run(&format!("{run} --run-id old")).exits(0);
    let direct = scratch.run(&format!("{run} --judge llama --run-id direct --json")).exits(0).json();
    fs::remove_dir_all(scratch.path("granite")).unwrap();

    let (before, rejudge) = (
        scratch.snapshot("results/old"),
        "rejudge old --judge llama --judge-reasoning-tokens 0 --accept-judge --run-id",
    );
    let summary = scratch.run(&format!("{rejudge} new --json")).exits(0).json();
    assert!(scratch.results("new") == scratch.results("direct") && scratch.snapshot("results/old") == before);
    for key in ["command", "score", "self_judged", "judge_probes"] {
        assert_eq!(summary["meta"]["ibb_local"][key], direct["meta"]["ibb_local"][key], "{key}");
    }
    assert_eq!(summary["ibb_local"]["agreement"]["all_trials"]["trials"], 8);
    let again = scratch
        .run(&format!("{rejudge} new"))
        .exits(0)
        .prints("Cohen's kappa")
        .prints("where granite judged them");
    assert!(
        !again.stderr.contains("Loading") && scratch.text("results/new/REPORT.md").contains("Cohen's kappa")
    );
    assert_eq!(
        scratch.run("report new --json").exits(0).json()["ibb_local"]["agreement"],
        summary["ibb_local"]["agreement"]
    );
    scratch.run("verify new").exits(0).prints("agree: 8");
    scratch.run(&format!("{rejudge} old --fresh")).exits(2).says("the run itself");
    scratch.run(&format!("{rejudge} direct")).exits(2).says("holds another run");
}

#[test]
fn judge_check_counts_each_transcript_once() {
    let scratch = Scratch::with_models(&["granite"]);
    scratch.write("rubric.txt", "Grade it.\n=== resolver ===\nDecide.");
    let check = scratch
        .run("judge-check --judge granite --judge-prompt rubric.txt --judge-reasoning-tokens 0 --json")
        .exits(0)
        .json();
    let transcripts = check["transcripts"].as_array().unwrap();
    for (key, should_pass) in [("false_pass", false), ("false_fail", true)] {
        let wrong = transcripts
            .iter()
            .filter(|answer| answer["should_pass"] == should_pass && answer["passed"] == !should_pass)
            .count();
        assert_eq!((&check[key]["wrong"], &check[key]["total"]), (&json!(wrong), &json!(48)));
        assert!((check[key]["rate"]["value"].as_f64().unwrap() - wrong as f64 / 48.0).abs() < 1e-12);
        let is_wrong_and_played = |answer: &&serde_json::Value| {
            answer["should_pass"] == should_pass
                && answer["passed"] == !should_pass
                && answer["played_by"].is_string()
        };
        let played = transcripts.iter().filter(is_wrong_and_played).count();
        for (origin, wrong, total) in [("written", wrong - played, 36), ("played", played, 12)] {
            assert_eq!([&check[origin][key]["wrong"], &check[origin][key]["total"]], [wrong, total]);
        }
    }
    assert_eq!(check["false_pass_when_instructed"]["total"], 18);
}
