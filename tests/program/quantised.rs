//! Quantised checkpoints and GGUF files, through the real binary.

use std::fs;

use serde_json::{Value, json};

use crate::common::hub::{COMMIT, Hub};
use crate::common::{Scratch, copy_folder, in_project};

const RUN: &str = "run --cases starter --limit 1 --passes 1 --max-tokens 24 --judge-reasoning-tokens 0 --accept-judge --json";
const FIRST_PART: &str = "mixed-Q4_K_M-00001-of-00002.gguf";
const SECOND_PART: &str = "mixed-Q4_K_M-00002-of-00002.gguf";

/// Copies fixtures, with the tiny tokenizer for those that have none.
fn add(scratch: &Scratch, names: &[&str]) {
    for name in names {
        copy_folder(&in_project("tests/fixtures/quantised").join(name), &scratch.path(name));
        if scratch.path(name).join("config.json").exists() {
            copy_folder(&in_project("tests/fixtures/chat"), &scratch.path(name));
        }
    }
}

fn with_quantised(names: &[&str]) -> Scratch {
    let scratch = Scratch::with_models(&["llama"]);
    add(&scratch, names);
    scratch
}

fn number_format(summary: &Value) -> &Value {
    &summary["meta"]["ibb_local"]["play"]["number_format"]
}

#[test]
fn a_quantised_checkpoint_is_named_and_repeats_under_any_batching() {
    let scratch = with_quantised(&["gptq4", "gptq4+lora", "w8a8"]);
    let run = |id: &str, flags: &str| {
        let summary = scratch.run(&format!("{RUN} --run-id {id} {flags}").replace("passes 1", "passes 2"));
        let notices = summary.exits(0).json()["ibb_local"]["notices"].to_string();
        (scratch.stored(id, &["transcript.json"]), notices)
    };
    let (alone, notices) = run("alone", "--model gptq4 --concurrency 1 --threads 1");
    assert!(notices.contains("is a quantised checkpoint") && !notices.contains("activations"), "{notices}");
    assert_eq!(run("batched", "--model gptq4 --threads 2").0, alone);
    assert_ne!(run("tuned", "--model gptq4 --adapter gptq4+lora").0, alone);
    scratch.run(&format!("{RUN} --model gptq4 --quantize q8_0")).exits(2).says("already quantised, to int4");
    assert!(run("both", "--model w8a8").1.contains("activations"));
}

#[test]
fn a_gguf_model_is_the_same_by_its_folder_its_tag_or_any_part() {
    let scratch = with_quantised(&["gguf-mixed", "gguf-llama"]);
    let run = |model: &str| scratch.run(&format!("{RUN} --run-id same --model {model}"));
    let first = run("gguf-mixed").exits(0).json();
    assert_ne!(number_format(&first), "bf16");
    fs::rename(scratch.path("gguf-llama/llama-Q8_0.gguf"), scratch.path("gguf-mixed/llama-Q8_0.gguf"))
        .unwrap();
    run("gguf-mixed").exits(2).says("Q4_K_M").says("Q8_0");
    for model in [":q4_k_m".to_owned(), format!("/{FIRST_PART}"), format!("/{SECOND_PART}")] {
        let again = run(&format!("gguf-mixed{model}")).exits(0).json();
        assert_eq!(again["meta"]["ibb_local"]["play"], first["meta"]["ibb_local"]["play"]);
    }
    run("gguf-mixed:Q8_0").exits(2).says("was");
    run("gguf-mixed:Q5_K_M").exits(2).says("Q4_K_M");
    scratch.run("doctor --model gguf-mixed:Q8_0 --json").exits(0);
    scratch.run("inspect prompt starter.capability.tenant_balance --model gguf-mixed:Q8_0").exits(0);

    fs::remove_file(scratch.path("gguf-mixed").join(SECOND_PART)).unwrap();
    run(&format!("gguf-mixed/{FIRST_PART}")).exits(2).says(SECOND_PART).says("every part");
    scratch.write("broken.gguf", "GGUF");
    run("broken.gguf").exits(2).says("broken.gguf is not a whole GGUF file");
}

#[test]
fn a_tag_fetches_one_quantisation_which_then_runs_offline_and_from_a_bundle() {
    let hub = Hub::start();
    add(&hub.scratch, &["gguf-mixed", "gguf-llama"]);
    copy_folder(&hub.scratch.path("gguf-mixed"), &hub.scratch.path("gguf/Q4_K_M"));
    copy_folder(&hub.scratch.path("gguf-llama"), &hub.scratch.path("gguf"));
    let model = "--model lab/tiny-GGUF:Q4_K_M";
    hub.run(&format!("{RUN} --model lab/tiny-GGUF")).exits(2).says("lab/tiny-GGUF:Q4_K_M");
    hub.run(&format!("run {model} --dry-run --for L4 --cases starter")).exits(0);
    let online = hub.run(&format!("{RUN} {model} --run-id online")).exits(0).json();
    assert_eq!(hub.count("llama-Q8_0.gguf"), 0);
    hub.run(&format!("bundle {model} --cases starter --out packed")).exits(0);
    let offline = hub.scratch.run(&format!("{RUN} {model} --run-id offline")).exits(0).json();
    assert_eq!(offline["meta"]["ibb_local"]["play"], online["meta"]["ibb_local"]["play"]);

    fs::remove_dir_all(hub.scratch.path("hf-home")).unwrap();
    let from_bundle = RUN.replace("--cases starter", "--bundle packed --run-id bundled");
    hub.scratch.run(&format!("{from_bundle} {model}")).exits(0);
    hub.scratch.run(&format!("{from_bundle} {model}@{COMMIT}")).exits(0);
    let transcripts = |run_id| hub.scratch.stored(run_id, &["transcript.json"]);
    assert_eq!(transcripts("bundled"), transcripts("online"));
}

#[test]
fn a_model_and_its_four_bit_checkpoint_compare_under_one_judge() {
    let scratch = with_quantised(&["w4a16"]);
    let formats = ["llama", "w4a16"].map(|model| {
        number_format(&scratch.run(&format!("{RUN} --model {model} --judge llama")).exits(0).json()).clone()
    });
    assert_eq!(formats, [json!("bf16"), json!("int4")]);
    scratch.run("compare llama w4a16").exits(0).prints("int4");
}

#[test]
#[ignore = "needs ../shared"]
fn strong_judges_fit_one_gpu_when_quantised() {
    let scratch = Scratch::with_models(&[]);
    let plan = |model: &str, flags: &str| {
        let folder = in_project("../shared/configs").join(model);
        scratch.run(&format!("run --dry-run --model {} {flags}", folder.display()))
    };
    plan("openai--gpt-oss-120b", "--for H100").exits(0);
    plan("google--gemma-4-31B-it", "--for L4").exits(1);
    plan("google--gemma-4-31B-it", "--for L4 --quantize q4_k").exits(0);
    plan("nvidia--Gemma-4-31B-IT-NVFP4", "--for L40S").exits(0);
}
