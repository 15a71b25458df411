//! `init`, tool files and the JSON Schemas.

use std::fs;

use serde_json::json;

use crate::common::{Scratch, copy_folder, files_under, in_project};

const QUICK: &str = "--model llama --passes 1 --max-tokens 2 --judge-reasoning-tokens 0 --json";

fn verdict(scratch: &Scratch, case: &str, script: &str) -> serde_json::Value {
    let command = format!(
        "smoke my-bank/case_bank/cheques/{case}.json --stub my-bank/scripts/{case}.{script}.json --json"
    );
    let score = scratch.run(&command).exits(0).json()["score"].take();
    json!([score["verdict"], score["fail_reason"]])
}

/// The tool, the case and the script of the manual's page.
fn examples() -> [String; 3] {
    let manual = fs::read_to_string(in_project("docs/cases.md")).unwrap();
    let blocks = manual.split("```json\n").skip(1).map(|rest| rest.split("```").next().unwrap().to_owned());
    Vec::from_iter(blocks).try_into().unwrap()
}

#[test]
fn a_new_suite_lints_runs_and_grows_as_the_manual_says() {
    let scratch = Scratch::with_models(&["llama"]);
    let advice = scratch.run("init my-bank").exits(0).stdout;
    let commands = Vec::from_iter(advice.lines().filter_map(|line| line.strip_prefix("  ibb-local ")));
    assert_eq!(scratch.run(&format!("{} --json", commands[0])).exits(0).json()["findings"], json!([]));
    scratch.run(commands[1]).exits(0).prints("PASS");
    assert_eq!(verdict(&scratch, "order_book", "fail_s2"), json!(["FAIL", "S2"]));
    assert_eq!(verdict(&scratch, "size_not_given_in_hindi", "pass"), json!(["PASS", null]));
    let run = || scratch.run(&format!("{} {QUICK}", commands[2])).exits(0);
    assert_eq!(run().json()["n_cases"], 2);

    let [tool, case, script] = examples();
    scratch.write("my-bank/case_bank/cheques/was_it_paid.json", case);
    scratch.write("my-bank/scripts/was_it_paid.pass.json", script);
    scratch.run("lint my-bank --json").exits(1).prints("tools/NAME.tool.json");
    scratch.write("my-bank/tools/cheque_status.tool.json", tool);
    assert_eq!(scratch.run("lint my-bank --json").exits(0).json()["findings"], json!([]));
    assert_eq!(verdict(&scratch, "was_it_paid", "pass"), json!(["PASS", null]));
    assert_eq!(run().says("of 3 trials, 2 are played").json()["n_cases"], 3);
    scratch.edit("my-bank/tools/cheque_status.tool.json", "Says whether", "Tells if");
    run().says("of 3 trials, 2 are played");

    for file in
        files_under(&scratch.path("my-bank")).iter().filter(|file| file.extension().unwrap() == "json")
    {
        if let Some(schema) = scratch.json(file.to_str().unwrap())["$schema"].as_str() {
            assert!(schema.starts_with("http") || file.with_file_name(schema).is_file(), "{file:?}");
        }
    }
}

#[test]
fn init_replaces_no_file() {
    let scratch = Scratch::with_models(&[]);
    scratch.write("my-bank/eval.toml", "passes = 5");
    scratch.run("init my-bank").exits(2).says("my-bank/eval.toml exists");
    scratch.run("init my-bank/eval.toml").exits(2).says("is a file");
    assert_eq!(Vec::from_iter(scratch.snapshot("my-bank").into_values()), [b"passes = 5"]);
    scratch.run("init new").exits(0);
    scratch.run("init new").exits(0);
}

#[test]
fn one_file_adds_a_tool_to_another_suite_and_is_bundled_with_it() {
    let scratch = Scratch::with_models(&["llama"]);
    copy_folder(&in_project("suites/starter"), &scratch.path("theirs"));
    let [tool, case, _] = examples();
    let file = "extra/tools/status.TOOL.json";
    scratch.write(file, format!("\u{feff}{tool}"));
    scratch.write("extra/tools/._status.tool.json", [0, 5]);
    scratch.write("extra/was_it_paid.json", case);
    let plan = |flags: &str| scratch.run(&format!("run {QUICK} --dry-run {flags}"));
    let suite = plan("--cases theirs extra").exits(0).json()["suite"].take();
    assert_eq!(suite["n_cases"], 25);
    assert_eq!(plan("--cases extra --reference theirs").exits(0).json()["cases"], 1);
    scratch.run("bundle --model llama --cases theirs extra --out out").exits(0);
    let bundled = plan("--bundle out").exits(0).json()["suite"].take();
    assert!(
        ["fingerprint", "cases_fingerprint"]
            .iter()
            .all(|key| suite[key].is_string() && bundled[key] == suite[key])
    );

    for (from, to, cause) in [
        ("\"cheque_status\"", "\"list_cards\"", "`list_cards` is already in tools.json"),
        ("\"cheque_status\"", "\"../status\"", "`name` is \"../status\""),
        ("\"action_type\": \"read\",", "", "`action_type` is missing"),
        ("\"parameters\"", "\"paramters\"", "looks like `parameters`"),
        ("\"type\": \"string\"", "\"type\": \"string\", \"pattern\": \"x\"", "pattern"),
    ] {
        scratch.write(file, tool.replace(from, to));
        plan("--cases theirs extra").exits(2).says(file).says(cause);
    }
}

#[test]
fn the_schema_of_a_config_has_the_flags_of_run_with_their_types() {
    let scratch = Scratch::with_models(&[]);
    let schema = scratch.run("schema config").exits(0).json();
    let keys = &schema["properties"];
    assert_eq!(schema["patternProperties"]["^max[-_]tokens$"], keys["max-tokens"]);
    let types = ["passes", "top-p", "verdict-only", "prompt"].map(|key| &keys[key]["type"]);
    assert_eq!(types, ["integer", "number", "boolean", "string"]);
    assert_eq!(keys["quantize"]["enum"], json!(["q8_0", "q4_k"]));
    assert!(keys["fresh"].is_null() && keys["domain"]["anyOf"][1]["type"] == "array");
    let manual = fs::read_to_string(in_project("docs/sweeps.md")).unwrap();
    let of_candidate = keys["candidates"]["items"]["properties"].as_object().unwrap();
    assert_eq!(of_candidate.len(), 16);
    assert!(of_candidate.keys().all(|key| manual.contains(&format!("`{key}`"))));
}
