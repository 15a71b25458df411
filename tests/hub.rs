//! Downloads, from a loopback stand-in for the Hub and for the benchmark's repository.

mod common;

use std::fs;

use common::hub::{COMMIT, Hub, TOKEN, sha256};
use common::{Ran, Scratch, copy_folder, files_under, in_project};
use serde_json::{Value, json};

const SHORT_RUN: &str = "run --limit 1 --passes 1 --max-tokens 4 --judge-reasoning-tokens 0 --json";
const PULL: &str = "pull --model lab/tiny --cases starter";

#[test]
fn a_model_and_the_default_suite_are_downloaded_and_then_work_offline() {
    let hub = Hub::start();
    let command = format!("{SHORT_RUN} --model lab/tiny");
    let meta = &hub.run(&command).exits(0).says("Downloading model.safetensors").json()["meta"];
    assert_eq!(
        (&meta["run_id"], &meta["ibb_local"]["candidate_revision"]),
        (&"lab_tiny".into(), &COMMIT.into())
    );
    assert_eq!(
        (&meta["ibb_local"]["suite"]["name"], &meta["ibb_local"]["suite"]["scope"]),
        (&"official".into(), &"subset".into())
    );

    let offline = hub.scratch.run(&format!("{command}@{COMMIT} --run-id offline")).exits(0).json();
    assert_eq!(offline["meta"]["ibb_local"]["suite"], meta["ibb_local"]["suite"]);
    assert_eq!(hub.scratch.results("offline"), hub.scratch.results("lab_tiny"));
}

#[test]
fn a_preset_brings_its_settings_unless_a_flag_overrules_them() {
    let hub = Hub::start();
    let tool_format = |flags: &str| {
        let summary =
            hub.run(&format!("{SHORT_RUN} --cases starter --fresh --model {flags}")).exits(0).json();
        let is_named = summary["ibb_local"]["notices"].to_string().contains("described in the system prompt");
        (summary["meta"]["ibb_local"]["play"]["tool_format"].clone(), is_named)
    };
    assert_eq!(tool_format("phi-4"), (json!("prompt"), true));
    for flags in ["phi-4 --tool-format template", "phi-4 --chat-template granite/chat_template.jinja"] {
        assert_eq!(tool_format(flags), (Value::Null, false), "{flags}");
    }
}

#[test]
fn a_missing_or_gated_model_is_refused() {
    let hub = Hub::start();
    hub.run("run --cases starter --model lab/gated").exits(2).says("gated").says("HF_TOKEN");
    hub.run("run --cases starter --model lab/absent").exits(2).says("lab/absent").says("check the");
    hub.run("run --cases starter --model lab/tiny@v9").exits(2).says("revision");
}

#[test]
fn the_default_suite_is_the_environments_and_else_loudly_the_starter() {
    let scratch = Scratch::with_models(&["granite"]);
    let command = format!("{SHORT_RUN} --model granite");
    let summary = scratch.run(&command).exits(0).says("NOT an IndicBankBench score").json();
    assert_eq!(summary["ibb_local"]["scope"], "starter");

    copy_folder(&in_project("suites/starter"), &scratch.path("mine"));
    let ran = Ran::from(
        scratch.command(&format!("{command} --fresh")).env("INDICBANKBENCH_DATA", "mine").output().unwrap(),
    );
    assert_eq!(ran.exits(0).json()["meta"]["ibb_local"]["suite"]["name"], "mine/case_bank");
}

#[test]
fn pull_fetches_just_what_a_run_needs_into_the_standard_layout() {
    let hub = Hub::start();
    ["pytorch_model.bin", "onnx/model.onnx", "README.md"]
        .iter()
        .for_each(|name| hub.scratch.write(&format!("granite/{name}"), "not needed"));
    hub.scratch.write("granite/special_tokens_map.json", "{}");
    let pulled = hub
        .run(&format!("{PULL} --judge lab/judge --json"))
        .exits(0)
        .says("Downloading lab/tiny: 1/1 files")
        .json();
    assert_eq!(pulled["models"][1]["revision"], COMMIT);
    assert!(
        hub.state()
            .requests
            .iter()
            .all(|request| !request.path.contains("datasets") && !request.path.contains("reference"))
    );

    let mut names: Vec<_> = files_under(&hub.cached(""))
        .iter()
        .map(|file| file.file_name().unwrap().to_str().unwrap().to_owned())
        .collect();
    names.sort();
    assert_eq!(
        names.join(" "),
        "chat_template.jinja config.json generation_config.json model.safetensors special_tokens_map.json tokenizer.json tokenizer_config.json"
    );
    assert_eq!(hub.scratch.text("hf-home/hub/models--lab--tiny/refs/main"), COMMIT);
    let weights = sha256(&fs::read(hub.scratch.path("granite/model.safetensors")).unwrap());
    // The second is what `git hash-object` gives for `{}`.
    for (name, blob) in [
        ("model.safetensors", weights.as_str()),
        ("special_tokens_map.json", "9e26dfeeb6e641a33dae4961196235bdb965b21b"),
    ] {
        assert_eq!(fs::read_link(hub.cached(name)).unwrap().to_str().unwrap(), format!("../../blobs/{blob}"));
    }

    hub.state().requests.clear();
    hub.run(PULL).exits(0);
    assert_eq!(Vec::from_iter(hub.state().requests.iter().map(|request| request.method.clone())), ["HEAD"]);
    hub.run(&format!("{SHORT_RUN} --offline --cases starter --model lab/tiny --judge lab/judge")).exits(0);
    assert_eq!(hub.state().requests.len(), 1);
}

#[test]
fn the_official_suite_comes_through_paged_listings_and_rate_limits() {
    let hub = Hub::start();
    hub.scratch.write_suite_of_799("site");
    fs::rename(hub.scratch.path("site/case_bank/000.json"), hub.scratch.path("site/case_bank/0 0.JSON"))
        .unwrap();
    hub.state().rate_limit = Some(300);
    let suite =
        hub.run("pull --model lab/tiny --json").exits(0).says("fewer requests").json()["suite"].take();
    assert_eq!(
        (&suite["n_cases"], &suite["scope"], &suite["revision"]),
        (&json!(799), &json!("official"), &json!(COMMIT))
    );
    let count = |holds: fn(&common::hub::Request) -> bool| {
        hub.state().requests.iter().filter(|request| holds(request)).count()
    };
    assert_eq!(count(|request| request.status == 200 && request.path.contains("/case_bank/")), 799);
    // Each of two windows ends with at most one refusal for each connection.
    assert!((2..=2 * 8).contains(&count(|request| request.status == 429)));
    assert_eq!(
        hub.scratch.run("run --dry-run --json --limit 1 --model lab/tiny").exits(0).json()["suite"]["fingerprint"],
        suite["fingerprint"]
    );
}

#[test]
fn half_a_suite_is_never_taken_for_the_suite() {
    let hub = Hub::start();
    hub.state().listed = Some("case_bank/gone.json");
    hub.run("pull --model lab/tiny").exits(2).says("gone.json").says("--cases starter");
    hub.scratch.run("lint official").exits(2).says("not in the cache");
    hub.state().listed = Some("../../../../outside.json");
    hub.run("pull --model lab/tiny").exits(2).says("outside its folder");
    hub.state().listed = None;
    hub.run("pull --model lab/tiny").exits(0);

    let dataset = format!("hf-home/hub/datasets--NPCI--IndicBankBench/snapshots/{COMMIT}");
    fs::remove_file(hub.scratch.path(&format!("{dataset}/case_bank/cards/freeze_lost_card.json"))).unwrap();
    hub.scratch.run("lint official").exits(2).says("a whole copy");
    hub.state().refuses_once = Some("revision/main");
    assert_eq!(hub.run("pull --model lab/tiny --json").exits(0).json()["suite"]["n_cases"], 24);
    // Python's tools keep no listing, so only the official number of cases shows that theirs is whole.
    fs::remove_dir_all(hub.scratch.path("hf-home/hub/.ibb-local/listings-v1")).unwrap();
    hub.scratch.run("lint official").exits(2).says("a whole copy");
}

#[test]
fn a_small_file_is_checked_against_its_git_id() {
    for name in ["tokenizer_config.json", "freeze_lost_card.json"] {
        let hub = Hub::start();
        hub.state().corrupts = Some(name);
        hub.run("pull --model lab/tiny").exits(2).says(name).says("size and hash");
        hub.state().corrupts = None;
        hub.run("pull --model lab/tiny").exits(0);
    }
}

#[test]
fn a_rate_limit_costs_a_bundle_no_file() {
    let hub = Hub::start();
    hub.scratch.write("granite/LICENSE", "Terms.");
    hub.run(PULL).exits(0);
    let bundle = "bundle --model lab/tiny --cases starter --out out";
    hub.scratch.run(bundle).exits(0).says("not asked for the licence files");
    for name in ["LICENSE", "generation_config.json"] {
        fs::remove_file(hub.cached("generation_config.json")).unwrap();
        hub.state().refuses_once = Some(name);
        hub.run(bundle).exits(0).says("fewer requests");
        assert!(hub.scratch.path("out/models/lab_tiny").join(name).is_file());
    }
}

#[test]
fn a_download_resumes_where_it_broke_and_a_wrong_one_is_not_kept() {
    for ignores_ranges in [false, true] {
        let hub = Hub::start();
        hub.state().storage_corrupts = true;
        hub.run(PULL).exits(2).says("model.safetensors").says("size and hash");
        let mut state = hub.state();
        (state.storage_corrupts, state.storage_breaks_at) = (false, Some(50_000));
        drop(state);
        let broken = hub.run(PULL).exits(2).says("repeat the command to resume");
        assert!(!hub.cached("model.safetensors").exists() && !broken.stderr.contains("secret"));
        hub.scratch
            .run(&format!("{SHORT_RUN} --cases starter --model lab/tiny"))
            .exits(2)
            .says("model.safetensors of lab/tiny is not in the cache");

        let mut state = hub.state();
        (state.storage_breaks_at, state.storage_ignores_ranges) = (None, ignores_ranges);
        drop(state);
        hub.run(PULL).exits(0);
        assert_eq!(hub.state().requests.last().unwrap().first_byte, 50_000);
        assert!(
            fs::read(hub.cached("model.safetensors")).unwrap()
                == fs::read(hub.scratch.path("granite/model.safetensors")).unwrap()
        );
    }
}

#[test]
fn the_token_goes_to_the_hub_and_nowhere_else() {
    let hub = Hub::start();
    let mut output = String::new();
    for (arguments, code) in [
        (&format!("{SHORT_RUN} --model lab/gated")[..], 0),
        ("bundle --model lab/gated --out out", 0),
        ("doctor --model lab/absent", 2),
    ] {
        let ran = Ran::of(hub.command(arguments).env("HF_TOKEN", format!("{TOKEN}\n"))).exits(code);
        output += &(ran.stdout + &ran.stderr);
    }
    output +=
        &Ran::of(hub.command(PULL).env("HF_TOKEN", format!("{TOKEN} x"))).exits(2).says("HF_TOKEN").stderr;
    // The program itself is in the bundle, and never held the token.
    fs::remove_dir_all(hub.scratch.path("out/bin")).unwrap();
    let stored =
        hub.scratch.snapshot("").into_values().map(|bytes| String::from_utf8_lossy(&bytes).into_owned());
    assert!(stored.chain([output]).all(|text| !text.contains(TOKEN)));
    for request in &hub.state().requests {
        assert_eq!(
            request.has_token,
            !request.path.starts_with("/storage") && !request.path.starts_with("/reference"),
            "{}",
            request.path
        );
    }
    hub.scratch.write("elsewhere/token", TOKEN);
    Ran::of(hub.command("pull --cases starter --model lab/gated").env("HF_HOME", "elsewhere")).exits(0);
}

#[test]
fn a_dry_run_counts_tokens_without_weights_and_knows_what_is_done() {
    let hub = Hub::start();
    let command = format!("{SHORT_RUN} --cases starter --model lab/tiny");
    let plan = hub.run(&format!("{command} --dry-run")).exits(0).json();
    assert!(
        plan["machine"].is_null()
            && !hub.cached("model.safetensors").exists()
            && !hub.scratch.path("results").exists()
    );
    let case = hub.run(&command).exits(0).json()["meta"]["case_ids"][0].as_str().unwrap().to_owned();
    let trace = hub.scratch.json(&format!("results/lab_tiny/cases/pass1/{case}/trace.json"));
    assert_eq!(plan["tokens"]["candidate"]["to_compute"], trace["candidate"]["calls"][0]["prompt_tokens"]);

    let (before, more) = (hub.scratch.snapshot("results"), command.replace("--passes 1", "--passes 3"));
    let plan = hub.run(&format!("{more} --dry-run")).exits(0).json();
    assert_eq!((&plan["trials"], &plan["machine"]["scored"]), (&json!(3), &json!(1)));
    hub.run(&format!("{more} --dry-run --seed 4")).exits(2).says("seed: was 0, now 4");
    assert!(hub.scratch.snapshot("results") == before);
}
