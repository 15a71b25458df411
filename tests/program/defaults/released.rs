//! What released versions stored opens, whole.

use std::fs;

use serde_json::{Value, json};

use crate::common::{Ran, Scratch, in_project};

const FINISHED: [&str; 12] = [
    "self-judged",
    "judged",
    "flags",
    "verdict-only",
    "bundled",
    "unscored",
    "shard-1",
    "shard-2",
    "merged",
    "graded",
    "rejudged",
    "rejudged-reference",
];

/// With the paths in its records moved to the scratch folder.
fn format_1() -> Scratch {
    let scratch = Scratch::with_models(&[]);
    Ran::of(scratch.command_of("tar", "-xf").arg(in_project("tests/fixtures/released/format-1.tar.xz")))
        .exits(0);
    let here = scratch.path("").canonicalize().unwrap();
    for run in FINISHED.into_iter().chain(["interrupted"]) {
        scratch.edit(&format!("results/{run}/run.json"), "/srv/eval", here.to_str().unwrap());
    }
    scratch
}

fn exit_code(run: &str) -> i32 {
    i32::from(run == "unscored")
}

/// The recorded command, without its run id.
fn command(record: &Value) -> &str {
    record["ibb_local"]["command"].as_str().unwrap().rsplit_once(" --run-id").unwrap().0
}

#[test]
fn runs_of_format_1_give_their_figures_and_are_not_written_to() {
    let scratch = format_1();
    let before = scratch.snapshot("results");
    for run in FINISHED {
        let (then, record) = (
            scratch.json(&format!("results/{run}/summary.json")),
            scratch.json(&format!("results/{run}/run.json")),
        );
        let now = scratch.run(&format!("report {run} --json")).exits(exit_code(run)).json();
        for (key, value) in
            then.as_object().unwrap().iter().filter(|(key, _)| !["meta", "ibb_local"].contains(&key.as_str()))
        {
            assert_eq!(&now[key], value, "{key} of {run}");
        }
        for key in ["gates_only", "intervals", "unreliable_judge", "counts", "agreement", "throughput"] {
            assert_eq!(now["ibb_local"][key], then["ibb_local"][key], "{key} of {run}");
        }
        assert_eq!(
            now["ibb_local"]["notices"].as_array().unwrap().len(),
            then["ibb_local"]["notices"].as_array().unwrap().len()
        );
        for key in ["play", "score", "selection", "self_judged", "verdict_only", "backend", "rejudged_from"] {
            // A reference harness's run that was judged again records nothing of how it was played.
            if let Some(stored) = record["ibb_local"].get(key) {
                assert_eq!(&now["meta"]["ibb_local"][key], stored, "{key} of {run}");
            }
        }
        assert_eq!(command(&now["meta"]), command(&record), "{run}");
        assert_eq!(now["meta"]["ibb_local"]["warnings"]["models"], record["ibb_local"]["warnings"]["models"]);
        let first_case = record["case_ids"][0].as_str().unwrap();
        let axis = then["by_axis"][0]["axis"].as_str().unwrap();
        for format in ["text", "markdown", "html", "csv", "junit"] {
            scratch.run(&format!("report {run} --format {format}")).exits(exit_code(run)).prints(axis);
        }
        scratch.run(&format!("show {run} {first_case}")).exits(0).prints("Pass 1: ");
        scratch.run(&format!("verify {run}")).exits(0).prints("has no SHA256SUMS");
    }
    assert_eq!(scratch.run("report interrupted --json").exits(1).json()["unscored"], 4);
    scratch.run("verify interrupted").exits(0);
    scratch.run("compare judged merged rejudged self-judged").exits(0).says("different judges");
    scratch.run("report judged --fail-under 0").exits(1).prints("wrong on 2 of 6 probes");
    scratch.run("grade flags").exits(0).says("nothing was written");
    for run in ["judged", "flags", "bundled"] {
        scratch.run(&format!("replay {run}")).exits(0).prints("differing: 0");
    }
    assert!(scratch.snapshot("results") == before);

    scratch.edit("results/judged/run.json", "\"right\": 4", "\"right\": 6");
    scratch.edit("results/judged/run.json", "\"scope\": \"subset\"", "\"scope\": \"official\"");
    scratch
        .run("report judged --fail-under 0")
        .exits(1)
        .says("the judge is unchecked")
        .prints("Local suite \"suite\"")
        .prints("not the full check");

    scratch.edit(
        &format!("results/merged/{}", failed_score(&scratch)),
        "\"verdict\": \"FAIL\"",
        "\"verdict\": \"PASS\"",
    );
    scratch.run("report merged").exits(1).says("score.json has a verdict that does not follow");
}

fn failed_score(scratch: &Scratch) -> String {
    let mut scores = scratch.stored("merged", &["score.json"]).into_iter();
    scores.find(|(_, text)| text.contains("\"verdict\": \"FAIL\"")).unwrap().0.display().to_string()
}

fn repeat(scratch: &Scratch, run: &str, flags: &str) -> Ran {
    let record = scratch.json(&format!("results/{run}/run.json"));
    let line = command(&record).replacen("ibb-local", env!("CARGO_BIN_EXE_ibb-local"), 1);
    Ran::of(scratch.command_of("sh", "-c").arg(format!("{line} --run-id {run} {flags}")))
        .exits(exit_code(run))
}

#[test]
fn runs_of_format_1_are_judged_again_under_todays_rubric_and_kept_as_they_were() {
    let scratch = format_1();
    for run in ["judged", "self-judged", "bundled", "rejudged", "interrupted"] {
        let (whole, played) = (scratch.whole_run(run), scratch.stored(run, &["transcript.json"]));
        let ran = repeat(&scratch, run, "");
        // An unfit candidate does not judge itself again.
        let is_judged = run != "self-judged";
        assert_eq!(ran.stderr.contains("Judging"), is_judged, "{run}");
        let ran = ran.says(if is_judged { "are scored again" } else { "keeps only its gates' results" });
        assert!(
            !ran.stderr.contains("Playing") && scratch.stored(run, &["transcript.json"]) == played,
            "{run}"
        );
        assert!(scratch.whole_run(&format!("{run}.old-1")) == whole, "{run}");
        scratch.run(&format!("verify {run}")).exits(0);
    }
}

#[test]
fn runs_of_format_1_resume_under_their_own_rubric_without_playing_or_judging_again() {
    let scratch = format_1();
    fs::copy(in_project("tests/fixtures/released/judge_rubric-0.1.0.txt"), scratch.path("old.txt")).unwrap();
    for run in FINISHED.into_iter().filter(|run| *run != "rejudged-reference").chain(["interrupted"]) {
        let (record, before) = (scratch.json(&format!("results/{run}/run.json")), scratch.results(run));
        let ran = repeat(&scratch, run, if run == "flags" { "" } else { "--judge-prompt old.txt" });
        let (worked, after) =
            (["Playing", "Judging"].map(|phase| ran.stderr.contains(phase)), scratch.results(run));
        assert_eq!(worked, [run == "unscored", run == "interrupted"], "{run}: {}", ran.stderr);
        assert!(before.iter().all(|(file, text)| after.get(file) == Some(text)), "{run}");
        let resumed = scratch.json(&format!("results/{run}/run.json"))["ibb_local"].take();
        assert_eq!(resumed["format_version"], 2);
        scratch.run(&format!("verify {run}")).exits(0).prints("match its SHA256SUMS");
        for key in ["agreement", "rejudged_from"] {
            assert_eq!(resumed[key], record["ibb_local"][key], "{key} of {run}");
        }
    }
    let again = "rejudge judged --judge granite --judge-reasoning-tokens 0 --run-id new";
    assert_eq!(scratch.run(&format!("{again} --json")).exits(0).json()["unscored"], 0);
    assert!(
        fs::read_dir(scratch.path("results")).unwrap().all(|run| !run
            .unwrap()
            .path()
            .to_str()
            .unwrap()
            .contains(".old-"))
    );
}

#[test]
fn shards_and_a_bundle_of_format_1_still_serve() {
    let scratch = format_1();
    let merged = scratch.results("merged");
    scratch.run("merge shard-1 shard-2 --run-id merged").exits(0);
    assert!(scratch.results("merged") == merged && !scratch.path("results/merged.old-1").exists());

    let faults = scratch.run("verify bundle --json").exits(1).json()["faults"].take();
    assert_eq!((faults.as_array().unwrap().len(), &faults[0]["path"]), (1, &json!("bin/ibb-local")));
    let summary = scratch
        .run(
            "run --bundle bundle --model granite --passes 1 --max-tokens 3 --judge-reasoning-tokens 0 --json",
        )
        .exits(0)
        .json();
    assert_eq!((&summary["n_cases"], &summary["meta"]["judge_model"]), (&json!(2), &json!("llama")));
}
