//! Plans and refusals that need no weights.

use std::fs;

use crate::common::hub::Hub;
use crate::common::{Scratch, in_project};
use serde_json::{Value, json};

/// Folders with nothing but the config of a dense model of 8 billion weights, and of one of 70 billion.
fn with_configs() -> Scratch {
    let scratch = Scratch::with_models(&["granite"]);
    for (name, layers, hidden, width) in [("small", 32, 4096, 14_336), ("large", 80, 8192, 28_672)] {
        let config = json!({
            "model_type": "llama", "num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": width,
            "num_attention_heads": hidden / 128, "num_key_value_heads": 8, "vocab_size": 128_256,
            "max_position_embeddings": 131_072,
        });
        scratch.write(&format!("{name}/config.json"), config.to_string());
    }
    scratch
}

fn seconds(plan: &Value) -> f64 {
    plan["estimate"]["seconds"].as_f64().unwrap()
}

#[test]
fn configs_alone_say_whether_a_run_fits_other_gpus_and_how_long_it_takes() {
    let scratch = with_configs();
    let plan = |flags: &str| scratch.run(&format!("run --model small --judge large --dry-run --for {flags}"));
    let ran =
        plan("4xL40S").exits(0).prints("Both models fit").prints("an estimated").prints("usual lengths");
    assert_eq!(ran.stderr, "");
    let four = plan("4xl40s --json").exits(0).json();
    assert_eq!((&four["fits"], &four["trials"]), (&json!(true), &json!(2397)));
    assert_eq!(four["placement"]["candidate"]["copies"], json!(["cuda:0", "cuda:1", "cuda:2", "cuda:3"]));
    assert_eq!(four["placement"]["judge"]["copies"], json!(["cuda:0+cuda:1+cuda:2+cuda:3"]));
    for faster in ["4xH100", "8xL40S", "4xL40S --limit 100", "4xL40S --shard 1/2", "4xL40S --cases starter"] {
        assert!(
            seconds(&plan(&format!("{faster} --json")).exits(0).json()) < 0.7 * seconds(&four),
            "{faster}"
        );
    }
    assert!(seconds(&plan("4xL40S --judge-thinking on --json").exits(0).json()) > 2.0 * seconds(&four));

    plan("2xL40S").exits(1).prints("does NOT fit").prints("too little memory for large");
    let two = plan("2x48GiB --json").exits(1).json();
    assert!(two["fits"] == false && two["estimate"].is_null() && two["placement"]["judge"].is_null());
    assert_eq!(two["placement"]["candidate"]["split"], 1);
    plan("2xL40S --judge-quantize q4_k").exits(0);
    plan("4xL40S --split 2").exits(1).prints("raise --split");
    assert!(!scratch.path("results").exists());
}

#[test]
fn a_plan_for_other_gpus_refuses_what_it_cannot_use() {
    let scratch = with_configs();
    let refused = |flags: &str| scratch.run(&format!("run --model small {flags}")).exits(2);
    refused("--dry-run --for 2xV100").says("L40S").says("8x80GiB");
    refused("--for H100").says("--dry-run");
    refused("--dry-run --for H100 --devices cpu").says("--devices");
    refused("--dry-run --for H100 --split 2").says("there are 1; lower it");
    refused("--dry-run --for H100 --exact --backend portable").says("drop one of them");
    refused("--dry-run --for H100 --cases absent").says("absent does not exist");
    refused("--dry-run --for H100 --context 999999").says("--context");
    scratch.edit("small/config.json", "14336", "4000000000");
    refused("--dry-run --for H100").says("config.json cannot be right");
}

#[test]
fn a_plan_for_other_gpus_renders_the_prompts_of_a_model_that_has_a_tokenizer_and_a_template() {
    let scratch = with_configs();
    let command = "run --model granite --judge large --cases starter --limit 1 --passes 1 --dry-run --json";
    let here = scratch.run(&command.replace("large", "granite")).exits(0).json();
    fs::remove_file(scratch.path("granite/model.safetensors")).unwrap();
    let elsewhere = scratch.run(&format!("{command} --for 2xH100")).exits(0).json();
    assert_eq!(elsewhere["measured_prompts"], json!({"candidate": true, "judge": false}));
    let prompt_tokens =
        |plan: &Value| plan["estimate"]["candidate"]["computed_prompt_tokens"].as_u64().unwrap();
    assert_eq!(prompt_tokens(&elsewhere), prompt_tokens(&here));
    let without_suite =
        scratch.run("run --model granite --dry-run --for H100 --json --offline").exits(0).json();
    assert_eq!(without_suite["measured_prompts"]["candidate"], false);
    assert_eq!(without_suite["estimate"]["candidate"]["assumes_reasoning"], true);
    assert!(prompt_tokens(&here) >= here["tokens"]["candidate"]["to_compute"].as_u64().unwrap());
}

#[test]
#[ignore = "needs ../shared"]
fn every_released_config_gets_a_plan_or_is_refused_as_one_that_cannot_be_run() {
    let scratch = Scratch::with_models(&[]);
    let mut planned = 0;
    for entry in fs::read_dir(in_project("../shared/configs")).unwrap() {
        let folder = entry.unwrap().path();
        if !folder.is_dir() {
            continue;
        }
        // GLM-5.2 has 19 groups of layers that cannot be split, and in bf16 only one fits an H200.
        let ran = scratch.run(&format!("run --dry-run --json --for 24xH200 --model {}", folder.display()));
        if ran.code == Some(2) {
            ran.says("describes a model that cannot be run");
            continue;
        }
        let plan = ran.exits(0).json();
        assert!((1.0..1e5).contains(&seconds(&plan)), "{plan}");
        planned += 1;
    }
    assert!(planned >= 30, "only {planned} were planned");
}

const LOADING_COMMANDS: [&str; 3] = [
    "run --model lab/tiny --judge lab/judge --cases starter --limit 1",
    "run --model lab/judge --cases starter --limit 1",
    "judge-check --judge lab/judge",
];

#[test]
fn a_model_that_does_not_fit_in_memory_is_refused_before_any_weights_are_requested() {
    let hub = Hub::start();
    let mut config = hub.scratch.json("llama/config.json");
    (config["hidden_size"], config["intermediate_size"]) = (json!(1 << 16), json!(1 << 26));
    hub.scratch.write("llama/config.json", config.to_string());
    for command in LOADING_COMMANDS {
        hub.run(command).exits(2).says("too little memory for lab/judge");
    }
    hub.run("doctor --model lab/judge").exits(1).prints("too little memory for lab/judge");
    let plan = hub.run(&format!("{} --dry-run", LOADING_COMMANDS[0]));
    plan.exits(1).prints("too little memory for lab/judge").prints("1 copy");
    hub.run("run --model lab/tiny --dry-run --for L4 --cases starter --limit 1").exits(0);
    assert_eq!(hub.count(".safetensors"), hub.count(".safetensors.index.json"));
}

#[test]
fn weights_that_do_not_fit_on_the_disk_are_refused_before_any_are_requested() {
    let hub = Hub::start();
    hub.state().huge_weights = Some("llama");
    let transfers = ["pull", "bundle --out out"]
        .map(|command| format!("{command} --model lab/tiny --judge lab/judge --cases starter"));
    for command in LOADING_COMMANDS.into_iter().chain(transfers.iter().map(String::as_str)) {
        hub.run(command).exits(2).says("too little disk space").says("lab/judge").says("HF_HOME");
    }
    hub.run(&format!("{} --dry-run", LOADING_COMMANDS[0])).exits(1).prints("too little disk space");
    assert_eq!(hub.count(".safetensors"), hub.count(".safetensors.index.json"));
    hub.run("pull --model lab/tiny --cases starter").exits(0);
}

#[test]
fn a_dry_run_estimates_only_the_work_that_is_left() {
    let scratch = Scratch::with_models(&["granite"]);
    let run = "run --model granite --cases starter --limit 1 --max-tokens 4 --judge-reasoning-tokens 0 --threads 1 --json";
    let estimate = |flags: &str| {
        let plan = scratch.run(&format!("{run} {flags} --dry-run")).exits(0).json();
        let trials = ["judge_check", "candidate", "judge"]
            .map(|phase| plan["estimate"][phase]["trials"].as_u64().unwrap());
        (trials, seconds(&plan))
    };
    let (trials, whole) = estimate("--passes 3");
    assert!(trials[0] > 0 && trials[1..] == [3, 3]);
    // The model proves unfit to judge, and so the rest needs neither a check nor a judge.
    scratch.run(&format!("{run} --passes 1")).exits(0);
    let (trials, rest) = estimate("--passes 3");
    assert!(trials == [0, 2, 0] && 0.0 < rest && rest < whole, "{trials:?}");
    scratch.run(&format!("{run} --memory 64KiB --dry-run")).exits(1).prints("raise --memory");
}
