//! `--shard` and `merge`, on tiny random models.

use std::fs::{self, File};

use crate::common::{Ran, Scratch, copy_folder, files_under, in_project};
use serde_json::{Value, json};

/// With a fixed budget and concurrency, `run.json` does not depend on the free memory.
const RUN: &str =
    "run --model granite --accept-judge --judge-reasoning-tokens 8 --memory 256MiB --concurrency 8 --json";
const SMALL: &str = "--cases starter --limit 3 --passes 1 --max-tokens 4";

/// Plays the shards as `s1`, `s2` and so on.
fn play_shards(scratch: &Scratch, flags: &str, count: usize) -> Vec<Ran> {
    let play = |index| scratch.run(&format!("{RUN} {flags} --shard {index}/{count} --run-id s{index}"));
    (1..=count).map(play).collect()
}

fn two_small_shards() -> Scratch {
    let scratch = Scratch::with_models(&["granite", "llama"]);
    play_shards(&scratch, SMALL, 2).into_iter().for_each(|ran| drop(ran.exits(0)));
    scratch
}

/// A summary's text, so that the order of keys counts, without what differs between equal runs.
fn lasting(mut summary: Value) -> String {
    for pointer in
        ["/run_id", "/meta/run_id", "/meta/started_at", "/meta/ibb_local/throughput", "/ibb_local/throughput"]
    {
        summary.pointer_mut(pointer).expect(pointer).take();
    }
    format!("{summary:#}")
}

#[track_caller]
fn refused_merge(scratch: &Scratch, shards: &str) -> Ran {
    let ran = scratch.run(&format!("merge {shards} --run-id merged")).exits(2);
    assert!(!scratch.path("results/merged").exists() && ran.stdout.is_empty());
    ran
}

#[test]
fn the_merged_run_equals_the_unsharded_one() {
    let scratch = Scratch::with_models(&["granite"]);
    let command =
        format!("{RUN} --cases starter --limit 5 --passes 2 --max-tokens 60 --candidate-label Tiny");
    let whole = scratch.run(&command).exits(0).json();
    let shards = [1, 2, 3].map(|index| scratch.run(&format!("{command} --shard {index}/3")).exits(0).json());
    let ids = &whole["meta"]["case_ids"];
    assert_eq!(shards[1]["meta"]["case_ids"], json!([ids[1], ids[4]]));
    assert_eq!(shards[1]["run_id"], "granite.shard-2-of-3");
    assert!(shards[1]["ibb_local"]["notices"][0].as_str().unwrap().contains("shard 2/3"));

    // One shard comes from elsewhere, without its lock, and there is no model to be had.
    fs::rename(scratch.path("results/granite.shard-3-of-3"), scratch.path("copied")).unwrap();
    fs::remove_file(scratch.path("copied/.lock")).unwrap();
    fs::rename(scratch.path("granite"), scratch.path("hidden")).unwrap();
    let sources = || ["copied", "results/granite.shard-1-of-3"].map(|folder| scratch.snapshot(folder));
    let before = sources();
    let merge = "merge copied granite.shard-1-of-3 results/granite.shard-2-of-3/ --run-id merged";
    let merged = scratch.run(&format!("{merge} --json")).exits(0).json();
    assert!(sources() == before);
    scratch.run("verify merged").exits(0).prints("agree: 10");
    assert_eq!(merged, scratch.json("results/merged/summary.json"));
    assert_eq!(merged["meta"], scratch.json("results/merged/run.json"));
    assert_eq!(lasting(merged.clone()), lasting(whole.clone()));
    assert_eq!(
        (scratch.results("merged"), scratch.results("merged").len()),
        (scratch.results("granite"), 20)
    );
    let generated =
        |summary: &Value| summary["ibb_local"]["throughput"]["candidate"]["generated_tokens"].clone();
    assert_eq!(generated(&merged), generated(&whole));

    fs::rename(scratch.path("hidden"), scratch.path("granite")).unwrap();
    let resumed = scratch.run(&format!("{command} --run-id merged")).exits(0);
    assert_eq!(resumed.says("10 are played and 10 scored").json()["ibb_local"], merged["ibb_local"]);
    assert!(scratch.run(merge).exits(0).stdout.contains("Starter suite subset pass^2"));
    assert_eq!(scratch.json("results/merged/summary.json"), merged);
}

#[test]
fn shards_of_a_suite_are_subsets_and_their_merge_is_not() {
    let scratch = Scratch::with_models(&["granite"]);
    scratch.write_suite_of_799("suite");
    // No prompt fits, so that 799 trials cost nothing.
    for ran in play_shards(&scratch, "--cases suite --passes 1 --context 100", 2) {
        assert_eq!(ran.exits(1).json()["ibb_local"]["scope"], "subset");
    }
    fs::remove_dir_all(scratch.path("suite")).unwrap();
    let report = scratch.run("merge s1 s2 --run-id merged").exits(1).stdout;
    assert!(report.contains("Local suite \"suite\" pass^1: 0/799") && !report.contains("shard"), "{report}");
}

#[test]
fn unscored_trials_are_merged_with_their_errors() {
    let scratch = Scratch::with_models(&["granite"]);
    let flags = "--cases starter --limit 3 --passes 2 --context 500";
    let whole = scratch.run(&format!("{RUN} {flags}")).exits(1).json();
    play_shards(&scratch, flags, 2).into_iter().for_each(|ran| drop(ran.exits(1)));
    let merged = scratch.run("merge s1 s2 --run-id merged --json").exits(1).says("unscored in s1, s2");
    assert_eq!(lasting(merged.json()), lasting(whole));
    assert_eq!(scratch.results("merged"), scratch.results("granite"));
    let errors = |run_id| {
        let logs = scratch.stored(run_id, &["errors.jsonl"]);
        let lines =
            logs.iter().flat_map(|(path, log)| log.lines().map(|line| (path.clone(), line.to_owned())));
        lines.collect::<std::collections::BTreeSet<_>>()
    };
    assert_eq!((errors("merged").len(), errors("merged")), (6, errors("granite")));
}

#[test]
fn a_bad_shard_is_refused_before_the_run() {
    let scratch = Scratch::with_models(&["granite"]);
    for shard in ["0/2", "3/2", "1/0", "1", "1/2/3", "a/b", "1/99999"] {
        scratch.run(&format!("{RUN} {SMALL} --shard {shard}")).exits(2).says("with I from 1 to N");
    }
    for shard in ["1/4", "4/4"] {
        scratch.run(&format!("{RUN} {SMALL} --shard {shard}")).exits(2).says("use at most 3 shards");
    }
    assert!(!scratch.path("results").exists());
}

#[test]
fn a_folder_keeps_to_its_shard() {
    let scratch = two_small_shards();
    scratch.run("merge s1 s2 --run-id merged").exits(0);
    let before = scratch.snapshot("results");
    for (flags, refusal) in [
        ("--run-id s1 --shard 2/2", "holds shard 1/2, and this is shard 2/2"),
        ("--run-id s1 --shard 1/3", "holds shard 1/2, and this is shard 1/3"),
        ("--run-id s1", "holds shard 1/2, and this is an unsharded run"),
        ("--run-id merged --shard 1/2", "holds an unsharded run, and this is shard 1/2"),
    ] {
        scratch.run(&format!("{RUN} {SMALL} {flags}")).exits(2).says(refusal).says("--run-id");
    }
    assert!(scratch.snapshot("results") == before);
}

#[test]
fn mismatched_shards_are_named_with_their_values() {
    let scratch = two_small_shards();
    for (from, to, line) in [
        ("--max-tokens 4", "--max-tokens 5", "max_tokens: 4 in s1; 5 in odd"),
        ("--json", "--seed 7", "seed: 0 in s1; 7 in odd"),
        ("granite", "llama", "model: \"granite\" in s1; \"llama\" in odd"),
        ("--json", "--judge llama", "judge: \"granite\" in s1; \"llama\" in odd"),
        ("reasoning-tokens 8", "reasoning-tokens 9", "judge's reasoning_tokens: 8 in s1; 9 in odd"),
        ("--passes 1", "--passes 2", "passes: 1 in s1; 2 in odd"),
        ("--limit 3", "--limit 2", "--limit: 3 in s1; 2 in odd"),
        ("--json", "--only *.cards.*", "--only: [] in s1; [\"*.cards.*\"] in odd"),
        ("--json", "--verdict-only", "--verdict-only: false in s1; true in odd"),
        ("2/2", "2/3", "number of shards: 2 in s1; 3 in odd"),
    ] {
        scratch.run(&format!("{RUN} {SMALL} --shard 2/2 --run-id odd --fresh").replace(from, to)).exits(0);
        refused_merge(&scratch, "s1 odd").says("not of one run").says(line);
    }
}

#[test]
fn a_suite_may_lie_elsewhere_but_not_differ() {
    let scratch = two_small_shards();
    copy_folder(&in_project("suites/starter"), &scratch.path("suite"));
    let play = || {
        let flags = SMALL.replace("starter", "suite");
        scratch.run(&format!("{RUN} {flags} --shard 2/2 --run-id other")).exits(0)
    };
    play();
    scratch.run("merge s1 other --run-id elsewhere").exits(0);

    let first_case = files_under(&scratch.path("suite/case_bank")).into_iter().min().unwrap();
    fs::rename(first_case, scratch.path("suite/case_bank/zz.json")).unwrap();
    play();
    refused_merge(&scratch, "s1 other").says("order of the case files").says("in other");
    fs::remove_file(scratch.path("suite/case_bank/zz.json")).unwrap();
    play();
    refused_merge(&scratch, "s1 other").says("suite fingerprint").says("in other");
}

#[test]
fn overlapping_missing_and_unreadable_shards_are_named() {
    let scratch = two_small_shards();
    copy_folder(&scratch.path("results/s1"), &scratch.path("results/twin"));
    scratch.run(&format!("{RUN} {SMALL}")).exits(0);
    refused_merge(&scratch, "granite").says("granite is not a shard");
    refused_merge(&scratch, "s2").says("missing: shard 1/2");
    refused_merge(&scratch, "s1 s2 s2").says("s2, s2 overlap: each is shard 2/2");
    refused_merge(&scratch, "s1 twin").says("s1, twin overlap").says("missing: shard 2/2");
    refused_merge(&scratch, "s1 nowhere llama").says("nowhere is neither").says("llama has no run.json");

    let meta = scratch.json("results/s1/run.json");
    for (pointer, value, refusal) in [
        ("/ibb_local/shard/index", json!(0), "run.json of twin is damaged"),
        ("/passes", json!(u64::MAX), "twin/run.json cannot be read"),
        ("/case_ids", json!([]), "not those that were dealt out"),
        ("/ibb_local/format_version", json!(99), "upgrade ibb-local"),
    ] {
        let mut damaged = meta.clone();
        *damaged.pointer_mut(pointer).unwrap() = value;
        fs::write(scratch.path("results/twin/run.json"), damaged.to_string()).unwrap();
        refused_merge(&scratch, "twin s2").says(refusal);
    }
}

#[test]
fn a_running_or_unfinished_shard_is_refused_until_it_ends() {
    let scratch = two_small_shards();
    let owner = File::open(scratch.path("results/s2/.lock")).unwrap();
    owner.lock().unwrap();
    refused_merge(&scratch, "s1 s2").says("s2 is still running");
    owner.unlock().unwrap();

    let case = scratch.json("results/s1/run.json")["case_ids"][1].as_str().unwrap().to_owned();
    for file in ["score.json", "transcript.json"] {
        fs::write(scratch.path(&format!("results/s1/cases/pass1/{case}/{file}")), "[").unwrap();
        refused_merge(&scratch, "s1 s2").says("s1 (shard 1/2) is unfinished: 1 of 2 trials").says(&case);
        scratch.run(&format!("{RUN} {SMALL} --shard 1/2 --run-id s1")).exits(0).says("Resuming");
    }
    scratch.run("merge s1 s2 --run-id merged").exits(0);
    scratch.edit(&format!("results/s1/cases/pass1/{case}/score.json"), "\"tool\": \"", "\"tool\": \"x");
    scratch.run("merge s1 s2 --run-id other").exits(1).says("score.json does not match SHA256SUMS");
}

#[test]
fn shards_from_several_backends_are_merged_with_a_notice() {
    let scratch = two_small_shards();
    for file in scratch.stored("s2", &["trace.json"]).keys() {
        scratch.edit(&format!("results/s2/{}", file.display()), "\"backend\": \"cpu", "\"backend\": \"other");
    }
    scratch.unseal("s2");
    assert!(scratch.run("merge s1 s2 --run-id merged").exits(0).stdout.contains("several backends"));
}

#[test]
fn a_merge_replaces_only_an_untouched_merge() {
    let scratch = two_small_shards();
    let merge = |flags: &str| scratch.run(&format!("merge s1 s2 {flags}"));
    scratch.run(&format!("{RUN} {SMALL} --run-id whole")).exits(0);
    merge("--run-id merged").exits(0);
    scratch.run(&format!("{RUN} {SMALL} --run-id merged --judge llama")).exits(0);

    let (before, rejudged) = (scratch.snapshot("results"), scratch.results("merged"));
    merge("--run-id whole").exits(2).says("holds another run").says("--fresh");
    merge("--run-id merged").exits(2).says("have changed since").says("--fresh");
    merge("--run-id s2 --fresh").exits(2).says("would change the shard s2");
    merge("--run-id llama --results .").exits(2).says("holds other files");
    merge("--run-id ../up").exits(2).says("not a plain folder name");
    assert!(scratch.snapshot("results") == before);

    // The first copy was kept when the judge changed.
    merge("--run-id merged --fresh").exits(0);
    assert_eq!(
        (scratch.results("merged"), scratch.results("merged.old-2")),
        (scratch.results("whole"), rejudged)
    );
    play_shards(&scratch, &SMALL.replace("--limit 3", "--limit 2"), 2);
    assert_eq!(merge("--run-id merged --json").exits(0).says("merged.old-3").json()["n_cases"], 2);
    assert_eq!(scratch.results("merged.old-3"), scratch.results("whole"));
    assert_eq!(scratch.results("merged").len(), 4);
}

#[test]
fn a_merge_that_stopped_is_no_run_and_can_be_repeated() {
    let scratch = two_small_shards();
    let merge = || scratch.run("merge s1 s2 --run-id merged --json");
    let (summary, results) = (merge().exits(0).json(), scratch.results("merged"));

    // The copying stops at this file, which cannot be read, after the first case.
    let case = summary["meta"]["case_ids"][1].as_str().unwrap();
    let obstacle = scratch.path(&format!("results/s2/cases/pass1/{case}/awaiting_judge.json"));
    fs::create_dir(&obstacle).unwrap();
    merge().exits(1).says("the merge stopped").says("awaiting_judge.json");
    assert_eq!(scratch.stored("merged", &["run.json", "summary.json", "REPORT.md", "score.json"]).len(), 1);
    fs::remove_dir(obstacle).unwrap();
    assert_eq!((merge().exits(0).json(), scratch.results("merged")), (summary, results));
}
