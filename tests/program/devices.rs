//! Several devices, with CPUs standing for them: the same code as for GPUs above the backend.

use std::fs;

use crate::common::{Ran, Scratch, copy_folder, in_project};
use serde_json::{Value, json};

const RUN: &str = "run --cases starter --limit 4 --max-tokens 60 --judge-reasoning-tokens 8 --json";

#[test]
fn replicas_and_layer_splits_give_one_devices_bytes() {
    for (candidate, judge) in
        [("gemma4-shared", "gemma4-experts"), ("smollm3", "smollm3"), ("qwen35", "qwen35")]
    {
        let scratch = Scratch::with_models(&[candidate, judge]);
        let run = |id: &str, flags: &str| {
            let command = format!("{RUN} --model {candidate} --judge {judge} --run-id {id} {flags}");
            (
                scratch.run(&command).exits(0).json()["meta"]["ibb_local"]["devices"].clone(),
                scratch.results(id),
            )
        };
        let (_, expected) = run("one", "--devices cpu");
        assert_eq!(expected.len(), 24);
        for (id, flags, copies) in [
            ("replicas", "--devices cpu,cpu", json!(["cpu", "cpu"])),
            ("split", "--devices cpu,cpu --split 2", json!(["cpu+cpu"])),
            ("three", "--devices cpu,cpu,cpu --split 3 --concurrency 5", json!(["cpu+cpu+cpu"])),
            ("both", "--devices cpu,cpu,cpu,cpu,cpu --split 2 --threads 3", json!(["cpu+cpu", "cpu+cpu"])),
        ] {
            let (devices, results) = run(id, flags);
            assert_eq!(devices, copies);
            assert!(results == expected, "{candidate} differs with {flags}");
        }
    }
}

#[test]
fn the_portable_backend_plays_a_run_and_is_recorded() {
    let scratch = Scratch::with_models(&["granite"]);
    let flags = "--limit 1 --passes 1 --max-tokens 8 --model granite --devices cpu --backend portable --json";
    let summary = scratch.run(&format!("run --cases starter --verdict-only {flags}")).exits(0).json();
    assert_eq!(summary["meta"]["ibb_local"]["backend"], "cpu portable");
    assert_eq!(summary["ibb_local"]["counts"]["backends"], json!({"cpu portable": 1}));
}

#[test]
fn devices_that_cannot_serve_are_refused_with_a_remedy() {
    let scratch = Scratch::with_models(&["granite"]);
    let refused = |flags: &str| scratch.run(&format!("{RUN} --model granite {flags}")).exits(2);
    refused("--devices gpu").says("cuda:0,cuda:1");
    refused("--devices cpu,cuda:0").says("give one kind");
    refused("--devices cpu --split 2").says("there are 1; lower it");
    refused("--devices cpu,cpu,cpu --split 3").says("over 2 devices at most; lower --split");
    refused("--backend portable --exact").says("drop one of them");
    refused("--devices cpu,cpu --memory 900TiB").says("lower --memory");
    if !cfg!(feature = "cuda") {
        refused("--devices cuda:1").says("cuda:1, but this build has no CUDA").says("--features cuda");
    }
    assert!(!scratch.path("results/granite").exists());
}

/// The tiny tokenizer's tokens for U+0001, which no starter case has, and for `e`.
const RARE_TOKEN: usize = 189;
const COMMON_TOKEN: usize = 68;
const SPOILT_CASE: &str = "starter.capability.pin_in_test_mode";

/// A copy of a model with an untied head, as `spoilt`, in which the token's embedding is NaN.
fn spoil(scratch: &Scratch, model: &str, token: usize) {
    copy_folder(&scratch.path(model), &scratch.path("spoilt"));
    let mut bytes = fs::read(scratch.path("spoilt/model.safetensors")).unwrap();
    let data_start = 8 + u64::from_le_bytes(bytes[..8].try_into().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&bytes[8..data_start]).unwrap();
    let (_, table) =
        header.as_object().unwrap().iter().find(|(name, _)| name.ends_with("embed_tokens.weight")).unwrap();
    let number = |key: &str, index: usize| table[key][index].as_u64().unwrap() as usize;
    let row_bytes = (number("data_offsets", 1) - number("data_offsets", 0)) / number("shape", 0);
    bytes[data_start + number("data_offsets", 0) + token * row_bytes..][..row_bytes].fill(0xff);
    scratch.write("spoilt/model.safetensors", bytes);
}

/// With the starter suite as `suite`, where one customer says the rare token.
fn with_rare_token(models: &[&str]) -> Scratch {
    let scratch = Scratch::with_models(models);
    copy_folder(&in_project("suites/starter"), &scratch.path("suite"));
    let path = "suite/case_bank/capability/pin_in_test_mode.json";
    let mut case = scratch.json(path);
    case["user_turns"][0]["content"] = "Hello \u{1} there, and then some more words to fill the page.".into();
    scratch.write(path, case.to_string());
    scratch.write("prompt.txt", "Be brief. {{LOGIN_CONTEXT_JSON}}");
    scratch
}

const SHORT_RUN: &str = "run --cases suite --prompt prompt.txt --judge-prompt prompt.txt --passes 2 --max-tokens 3 \
    --judge-reasoning-tokens 0 --json";

/// The case and the type of each error of a run's two passes.
fn not_finite_errors(scratch: &Scratch, run_id: &str) -> Vec<(String, String)> {
    let lines = scratch.stored(run_id, &["errors.jsonl"]).into_values().collect::<String>();
    let error = |line: &str| {
        assert!(line.contains("logits that are not finite"), "{line}");
        let error: Value = serde_json::from_str(line).unwrap();
        ["case_id", "error_type"].map(|key| error[key].as_str().unwrap().to_owned()).into()
    };
    lines.lines().map(error).collect()
}

#[test]
fn a_token_whose_embedding_is_nan_costs_only_the_trials_that_have_it() {
    // Plain layers in the least memory, which reuses pages; windows and experts; recurrent states; and latents.
    for (model, flags) in [
        ("qwen3", "--concurrency 1"),
        ("gpt-oss", ""),
        ("qwen35-moe", "--devices cpu,cpu"),
        ("glm4-lite", "--concurrency 1"),
    ] {
        let scratch = with_rare_token(&[model, "granite"]);
        spoil(&scratch, model, RARE_TOKEN);
        let run = format!("{SHORT_RUN} --judge granite --verdict-only --only *share_tip* --only *tenant*");
        scratch.run(&format!("{run} --model spoilt --run-id without")).exits(0);
        // The second time, the trials that fail are all that is left to play.
        for _ in 0..2 {
            let ran =
                scratch.run(&format!("{run} --only {SPOILT_CASE} --model spoilt --run-id with {flags}"));
            assert_eq!(ran.exits(1).json()["unscored"], 2, "{model}");
            assert_eq!(
                not_finite_errors(&scratch, "with"),
                vec![(SPOILT_CASE.into(), "EngineError".into()); 2]
            );
            let mut others = scratch.results("with");
            others.retain(|path, _| !path.iter().any(|part| part == SPOILT_CASE));
            assert!(others.len() == 8 && others == scratch.results("without"), "{model}");
        }
    }
}

#[test]
fn a_run_whose_only_trials_left_are_not_finite_is_not_stopped() {
    let scratch = with_rare_token(&["qwen3", "granite"]);
    scratch.edit(
        "suite/case_bank/capability/tenant_balance.json",
        "\"content\": \"",
        "\"content\": \"\\u0001",
    );
    spoil(&scratch, "qwen3", RARE_TOKEN);
    for _ in 0..2 {
        let ran = scratch
            .run(&format!("{SHORT_RUN} --only *.capability.* --model spoilt --judge granite --verdict-only"));
        assert_eq!(ran.exits(1).json()["unscored"], 4);
    }
}

#[test]
fn a_judge_that_meets_nan_leaves_only_those_trials_unscored_and_stops_when_they_are_most() {
    let scratch = with_rare_token(&["qwen3", "granite"]);
    spoil(&scratch, "qwen3", RARE_TOKEN);
    let run = format!("{SHORT_RUN} --model granite --judge spoilt --only {SPOILT_CASE} --only *share_tip*");
    scratch.run(&format!("{run} --run-id one")).exits(1);
    // A trial that has failed a gate needs no judge.
    let (mut errors, scores) = (not_finite_errors(&scratch, "one"), scratch.stored("one", &["score.json"]));
    assert_eq!(errors.len() + scores.len(), 4);
    errors.dedup();
    assert_eq!(errors, [(SPOILT_CASE.into(), "JudgeError".into())]);

    scratch.write("prompt.txt", "\u{1} {{LOGIN_CONTEXT_JSON}}");
    let run = run.replace("--judge-prompt prompt.txt", "");
    scratch.run(&format!("{run} --run-id all")).exits(1).says("stopped early, since most trials");
}

#[test]
fn a_judge_that_cannot_take_its_check_leaves_the_transcripts_free_of_it() {
    let scratch = with_rare_token(&["qwen3", "granite"]);
    spoil(&scratch, "qwen3", COMMON_TOKEN);
    let run = format!("{SHORT_RUN} --model granite --limit 1 --run-id run");
    scratch.run(&format!("{run} --judge spoilt")).exits(1).says("could not answer");
    let summary = scratch.run(&run).exits(0).says("2 are played").json();
    assert_eq!(summary["ibb_local"]["judge"], "absent");
}

#[test]
fn a_model_that_is_nan_on_most_trials_stops_the_run_early() {
    let scratch = with_rare_token(&["qwen3", "granite"]);
    spoil(&scratch, "qwen3", COMMON_TOKEN);
    let flags = "--model spoilt --judge granite --run-id run --concurrency 2 --devices cpu,cpu";
    let ran = scratch.run(&format!("{SHORT_RUN} {flags}")).exits(1).says("stopped early, since most trials");
    assert!(!ran.stderr.contains("replica"), "{}", ran.stderr);
    assert!((8..24).contains(&not_finite_errors(&scratch, "run").len()));
    scratch.run("doctor --model spoilt").exits(1).prints("not finite");
}

#[test]
#[cfg(target_os = "linux")]
fn the_default_memory_respects_the_limits_of_the_process() {
    let scratch = Scratch::with_models(&["granite"]);
    for limit in ["-v", "-d"] {
        let run = |flags: &str| {
            let run = format!(
                "{RUN} --model granite --judge granite --limit 1 --passes 1 --verdict-only --threads 2 {flags}"
            );
            let script = format!("ulimit {limit} 2000000 && exec \"$0\" {}", run.replace("--limit 4", ""));
            let mut shell = scratch.command_of("sh", "-c");
            Ran::of(shell.arg(script).arg(env!("CARGO_BIN_EXE_ibb-local")).env("RAYON_NUM_THREADS", "2"))
        };
        run(&format!("--run-id under{limit}")).exits(0);
        run("--memory 2GiB").exits(2).says("lower --memory");
    }
}
