//! Adapters, quantising and the list of models, through the real binary.

mod common;

use std::fs;

use common::{Scratch, copy_folder, in_project};
use serde_json::Value;

const RUN: &str =
    "run --cases starter --limit 1 --passes 1 --max-tokens 24 --judge-reasoning-tokens 0 --json";

fn with_adapter(model: &str) -> Scratch {
    let scratch = Scratch::with_models(&[model]);
    copy_folder(&in_project("tests/fixtures/adapters").join(model), &scratch.path("tuned"));
    scratch
}

fn notices(summary: &Value) -> String {
    summary["ibb_local"]["notices"].to_string()
}

#[test]
fn an_adapter_changes_the_candidate_and_is_named() {
    let scratch = with_adapter("qwen2");
    let base = scratch.run(&format!("{RUN} --model qwen2")).exits(0).json();
    let command = format!("{RUN} --model qwen2 --adapter tuned");
    let tuned = scratch.run(&command).exits(0).json();
    assert!(notices(&tuned).contains("The candidate has the adapter tuned, which was trained on qwen2."));
    let transcripts = |run_id| scratch.stored(run_id, &["transcript.json"]);
    assert_ne!(transcripts("qwen2+tuned"), transcripts("qwen2"));
    let ours = &tuned["meta"]["ibb_local"];
    assert!(ours["self_judged"] == true && ours["score"]["adapter_sha256"].is_array());

    let judged_by_base =
        scratch.run(&format!("{command} --judge qwen2")).exits(0).says("scored again").json();
    let ours = &judged_by_base["meta"]["ibb_local"];
    assert!(ours["self_judged"] == false && ours["score"] == base["meta"]["ibb_local"]["score"]);

    scratch.run(&format!("{command} --run-id qwen2")).exits(2).says("adapter_sha256: was null");
    scratch.edit("tuned/adapter_config.json", "\"lora_alpha\": 6", "\"lora_alpha\": 7");
    scratch.run(&command).exits(2).says("adapter_sha256: was [");
}

#[test]
fn each_model_has_its_own_number_format() {
    let scratch = Scratch::with_models(&["phi3"]);
    let formats = |flags: &str| {
        let summary = scratch.run(&format!("{RUN} --model phi3 {flags}")).exits(0).json();
        let ours = &summary["meta"]["ibb_local"];
        let [play, score] = ["play", "score"].map(|phase| ours[phase]["number_format"].as_str().unwrap());
        (
            format!("{} {play} {score} {}", summary["run_id"].as_str().unwrap(), ours["self_judged"]),
            notices(&summary),
        )
    };
    let (alone, said) = formats("--quantize q4_k");
    assert_eq!(alone, "phi3.q4_k q4_k q4_k true");
    // Its rows are too short for q4_k.
    assert!(said.contains("The candidate is quantised to q4_k (") && said.contains("% q8_0"), "{said}");
    assert!(said.contains("The candidate has its long rope factors") && !said.contains("The judge is"));
    assert_eq!(formats("--quantize q4_k --judge phi3").0, "phi3.q4_k q4_k bf16 false");
    assert_eq!(formats("--quantize q4_k --judge ./phi3 --judge-quantize q4_k").0, alone);

    let (narrow_judge, said) = formats("--judge phi3 --judge-quantize q8_0");
    assert_eq!(narrow_judge, "phi3 bf16 q8_0 false");
    assert!(said.contains("The judge is quantised to q8_0"), "{said}");
    let resumed = scratch.run(&format!("{RUN} --model phi3 --quantize q8_0 --run-id phi3"));
    resumed.exits(2).says(r#"number_format: was "bf16", now "q8_0""#);
}

#[test]
fn weights_that_cannot_be_read_are_refused_with_what_to_use() {
    let scratch = with_adapter("qwen2");
    copy_folder(&in_project("tests/fixtures/adapters/phi3"), &scratch.path("foreign"));
    fs::create_dir(scratch.path("packed")).unwrap();
    fs::write(scratch.path("packed/model-Q4_K_M.gguf"), "GGUF").unwrap();
    let refused = |flags: &str, cause: &str, remedy: &str| {
        scratch.run(&format!("{RUN} {flags}")).exits(2).says(cause).says(remedy);
        assert!(!scratch.path("results").exists());
    };
    refused("--model qwen2 --adapter nowhere", "nowhere/adapter_config.json", "PEFT LoRA folder");
    refused("--model qwen2 --adapter foreign", "the adapter foreign", "made for this model");
    refused("--model qwen2 --quantize q5_k", "--quantize", "q8_0, q4_k");
    refused("--model qwen2 --judge-quantize q8_0", "needs --judge", "the candidate takes --quantize");
    for model in ["packed", "packed/model-Q4_K_M.gguf", "someone/Model-GGUF:Q4_K_M"] {
        refused(&format!("--model {model}"), "GGUF", "--quantize");
    }
    scratch.edit(
        "qwen2/config.json",
        "\"model_type\"",
        r#""quantization_config": {"quant_method": "awq"}, "model_type""#,
    );
    refused("--model qwen2", "awq", "--quantize");
}

#[test]
fn the_listed_presets_name_hub_models() {
    let scratch = Scratch::with_models(&[]);
    let (listing, text) =
        (scratch.run("models --json").exits(0).json(), scratch.run("models").exits(0).stdout);
    let checked = |model_type: &str| {
        let mut families = listing["families"].as_array().unwrap().iter();
        families
            .find(|family| family["model_types"].as_array().unwrap().contains(&model_type.into()))
            .unwrap()["checked"]
            .clone()
    };
    assert_eq!([checked("smollm3"), checked("gpt_oss")], ["real", "tiny"]);
    let presets = listing["presets"].as_array().unwrap();
    assert_eq!(presets.len(), fs::read_dir(in_project("models")).unwrap().count());
    for preset in presets {
        let [name, model] = ["name", "model"].map(|key| preset[key].as_str().unwrap());
        assert!(text.contains(model));
        scratch.run(&format!("{RUN} --model {name}")).exits(2).says(&format!("the revision main of {model}"));
    }
}
