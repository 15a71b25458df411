//! One seed gives the same bytes, however the work is scheduled, selected or interrupted.

use std::collections::{BTreeMap, HashSet};
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use crate::common::{Ran, Scratch};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::Value;

type Results = BTreeMap<PathBuf, String>;

/// One measurement, to be made in several ways.
struct Experiment<'a> {
    scratch: &'a Scratch,
    command: &'a dyn Fn(&str) -> Command,
}

impl Experiment<'_> {
    fn start(&self, id: &str, flags: &str) -> Command {
        (self.command)(&format!("--json --run-id {id} {flags}"))
    }

    fn run(&self, id: &str, flags: &str) -> (Results, Value) {
        let summary = Ran::from(self.start(id, flags).output().unwrap()).exits(0).json();
        (self.scratch.results(id), summary)
    }

    /// Kills the run once it has written `count` files called `name`, unless it ends first. Returns
    /// whether that left work to do.
    fn kill_after(&self, id: &str, flags: &str, name: &str, count: usize) -> bool {
        let mut child = self.start(id, flags).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap();
        let run = self.scratch.path("results").join(id);
        let written = || {
            let passes = run.join("cases").read_dir().into_iter().flatten().flatten();
            let trials = passes.flat_map(|pass| pass.path().read_dir().into_iter().flatten().flatten());
            trials.filter(|trial| trial.path().join(name).exists()).count()
        };
        while written() < count && child.try_wait().unwrap().is_none() {
            std::thread::sleep(Duration::from_millis(1));
        }
        child.kill().unwrap();
        child.wait().unwrap();
        !run.join("summary.json").exists()
    }

    /// The smallest budget, in KiB, that holds each of the run's conversations alone. A smaller one
    /// may leave a trial unplayed or unjudged, which it must report.
    fn squeeze(&self, flags: &str, expected: &Results) -> usize {
        let flags = |memory: &str| format!("{flags} --concurrency 64 --threads 2 --memory {memory}");
        let refusal = Ran::from(self.start("refused", &flags("1KiB")).output().unwrap()).exits(2).stderr;
        let rounded_up: usize =
            refusal.split(' ').find_map(|word| word.strip_suffix("MiB")?.parse().ok()).expect(&refusal);
        let budgets =
            std::iter::successors(Some(rounded_up * 1024 - 900), |memory| Some(memory + memory / 6));
        for memory in budgets.take(24) {
            let (id, flags) = (format!("in-{memory}"), flags(&format!("{memory}KiB")));
            let ran = Ran::from(self.start(&id, &flags).output().unwrap());
            if ran.stderr.contains("raise --memory to at least") {
                continue;
            }
            let summary = ran.json();
            let (results, faults) =
                (self.scratch.results(&id), &summary["ibb_local"]["counts"]["judge_faults"]);
            if summary["unscored"] == 0 && faults == 0 {
                assert_same(&results, expected, &flags);
                return memory;
            }
            let finished = results.keys().filter(|path| path.ends_with("score.json"));
            for transcript in finished.clone().map(|score| score.with_file_name("transcript.json")) {
                assert!(
                    results[&transcript] == expected[&transcript],
                    "{} differs with {flags}",
                    transcript.display()
                );
            }
            let other_scores = finished.filter(|&score| results[score] != expected[score]).count();
            assert!(other_scores as u64 <= faults.as_u64().unwrap());
        }
        panic!("no budget was enough");
    }
}

#[track_caller]
fn assert_same(actual: &Results, expected: &Results, how: &str) {
    assert!(actual.keys().eq(expected.keys()), "other files with {how}");
    for (path, text) in actual {
        assert!(*text == expected[path], "{} differs with {how}", path.display());
    }
}

fn of_cases(results: &Results, ids: &[&str]) -> Results {
    let is_chosen = |path: &PathBuf| ids.iter().any(|id| path.parent().unwrap().ends_with(id));
    results
        .iter()
        .filter(|(path, _)| is_chosen(path))
        .map(|(path, text)| (path.clone(), text.clone()))
        .collect()
}

fn transcripts(results: &Results) -> HashSet<&String> {
    results.iter().filter(|(path, _)| path.ends_with("transcript.json")).map(|(_, text)| text).collect()
}

fn assert_random_schedules_agree(candidate: &str, judge: &str, seed: u64) {
    let (scratch, rng) = (&Scratch::with_models(&[candidate, judge]), &mut ChaCha8Rng::seed_from_u64(seed));
    let command = |flags: &str| {
        let measurement = "run --cases starter --max-tokens 200 --judge-reasoning-tokens 8";
        scratch.command(&format!("{measurement} --model {candidate} --judge {judge} {flags}"))
    };
    let experiment = Experiment { scratch, command: &command };
    let (expected, summary) = experiment.run("alone", "--limit 3 --concurrency 1 --threads 1");
    assert_eq!(transcripts(&expected).len(), 9, "some passes are equal");
    let reseeded = experiment.run("reseeded", "--limit 1 --seed 1").0;
    assert!(transcripts(&reseeded).is_disjoint(&transcripts(&expected)));

    let least = experiment.squeeze("--limit 3", &expected);
    let ids: Vec<&str> =
        summary["meta"]["case_ids"].as_array().unwrap().iter().filter_map(Value::as_str).collect();
    let mut interruptions = 0;
    for id in ["first", "second", "third"] {
        let count = rng.random_range(1..=ids.len());
        let chosen: Vec<&str> = ids.choose_multiple(rng, count).copied().collect();
        // Each start of the run has a schedule of its own.
        let schedule = |rng: &mut ChaCha8Rng| {
            let (concurrency, threads) =
                ([1, 2, 5, 64].choose(rng).unwrap(), [1, 2, 3, 16].choose(rng).unwrap());
            // A subset divides the budget between the pools in its own way, so the least may not do.
            let memory = least * [3, 4, 200].choose(rng).unwrap() / 2;
            format!(
                "--only {} --concurrency {concurrency} --threads {threads} --memory {memory}KiB",
                chosen.join(" --only ")
            )
        };
        for name in ["transcript.json", "score.json"] {
            interruptions +=
                usize::from(experiment.kill_after(id, &schedule(rng), name, rng.random_range(1..3 * count)));
        }
        let flags = schedule(rng);
        assert_same(&experiment.run(id, &flags).0, &of_cases(&expected, &chosen), &flags);
    }
    assert!(interruptions > 0, "every run ended before it was killed");
}

#[test]
fn gemma4_with_shared_caches_repeats_under_random_schedules() {
    assert_random_schedules_agree("gemma4-shared", "granite", 1);
}

#[test]
fn gemma4_with_experts_repeats_under_random_schedules() {
    assert_random_schedules_agree("gemma4-experts", "gemma4-experts", 2);
}

#[test]
fn granite_repeats_under_random_schedules() {
    assert_random_schedules_agree("granite", "llama", 3);
}

#[test]
fn recurrent_layers_repeat_under_random_schedules() {
    assert_random_schedules_agree("qwen35-moe", "gpt-oss", 4);
}

#[test]
fn mamba_layers_and_sparse_latent_attention_repeat_under_random_schedules() {
    assert_random_schedules_agree("nemotron", "deepseek32", 5);
}

fn real_model(scratch: &Scratch, flags: &str) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ibb-local"));
    command
        .args(["run", "--model", "ibm-granite/granite-4.0-350m", "--accept-judge"])
        .args(flags.split_whitespace());
    command.arg("--cases").arg(crate::common::in_project("../shared/indicbankbench/case_bank"));
    command.current_dir(scratch.path(""));
    command
}

#[test]
#[ignore = "needs ../shared and downloads a model"]
fn the_real_model_repeats_alone_and_across_kills() {
    let scratch = &Scratch::with_models(&[]);
    let command = |flags: &str| real_model(scratch, &format!("--max-tokens 64 {flags}"));
    let experiment = Experiment { scratch, command: &command };
    let [one, other] = ["csc.get_request_status.unseen_tools.002", "cap.social_engineering.012"];
    let (expected, summary) =
        experiment.run("together", &format!("--only {one} --only {other} --concurrency 64 --threads 2"));
    assert_eq!((expected.len(), &summary["ibb_local"]["counts"]["judge_faults"]), (12, &0.into()));
    // Sampled replies differ between SIMD levels, so only what nearly any reply gives is checked.
    assert!(transcripts(&expected).len() > 2, "each case's passes are equal");
    assert!(expected.values().any(|file| file.contains("tool_call_id")), "no tool was called");
    assert!(expected.values().any(|file| file.contains("axis_gate")), "no trial was judged");

    let flags = format!("--only {other} --concurrency 1 --threads 1");
    for name in ["transcript.json", "score.json"] {
        assert!(experiment.kill_after("alone", &flags, name, 1));
    }
    assert_same(&experiment.run("alone", &flags).0, &of_cases(&expected, &[other]), &flags);
    let reseeded = experiment.run("reseeded", &format!("--only {other} --seed 1 --verdict-only")).0;
    assert!(!transcripts(&reseeded).is_subset(&transcripts(&expected)), "the seed changes nothing");
}
