//! `--config`, run ids, A/B tests of prompts, and `list`.

use std::fs;

use serde_json::{Value, json};

use crate::common::scripted::three_passes;
use crate::common::{Ran, Scratch, copy_folder, in_project};

const SHORT: &str =
    "--cases starter --limit 1 --passes 1 --max-tokens 4 --judge-reasoning-tokens 0 --accept-judge";
const SHARED: &str = r#"cases = "starter"
limit = 1
passes = 1
max_tokens = 4
judge-reasoning-tokens = 0
accept-judge = true
"#;
const PROMPT: &str = "Be brief. {{LOGIN_CONTEXT_JSON}}";

fn loads(ran: &Ran) -> usize {
    ran.stderr.lines().filter(|line| line.starts_with("Loading ")).count()
}

/// Makes the weights another model's, by the lowest bit of their last number.
fn retrain(scratch: &Scratch, file: &str) {
    let mut weights = fs::read(scratch.path(file)).unwrap();
    let lowest = weights.len() - 4;
    weights[lowest] ^= 1;
    scratch.write(file, weights);
}

/// `lab/eval.toml`, with a base model, two adapters of one name, and a second prompt.
fn with_sweep() -> Scratch {
    let scratch = Scratch::with_models(&["qwen2", "llama"]);
    for folder in ["lab/ft/checkpoint-100", "lab/ft2/checkpoint-100"] {
        copy_folder(&in_project("tests/fixtures/adapters/qwen2"), &scratch.path(folder));
    }
    retrain(&scratch, "lab/ft2/checkpoint-100/adapter_model.safetensors");
    scratch.write("lab/short.txt", PROMPT);
    let template = scratch.text("qwen2/chat_template.jinja");
    scratch.write("lab/own.jinja", format!("{{{{ tone }}}} {{{{ depth }}}} {template}"));
    let candidates = r#"model = "../qwen2"
judge = "../llama"

[[candidates]]
label = "मूल base"
seed = 7
chat-template = "own.jinja"
template-arg = { tone = "true", depth = 2 }
[[candidates]]
adapter = "ft/checkpoint-100"
[[candidates]]
adapter = "ft2/checkpoint-100"
[[candidates]]
prompt = "short.txt"
"#;
    scratch.write("lab/eval.toml", format!("\u{feff}{SHARED}{candidates}").replace('\n', "\r\n"));
    scratch
}

const RUN_IDS: [&str; 4] = ["मूल_base", "qwen2+ft_checkpoint-100", "qwen2+ft2_checkpoint-100", "qwen2.short"];

#[test]
fn a_sweep_is_one_file_and_crosses_an_air_gap() {
    let scratch = with_sweep();
    let ran = scratch.run("run --config lab/eval.toml --json").exits(0);
    let comparison = ran.json();
    assert_eq!((&comparison["names"], loads(&ran)), (&json!(RUN_IDS), 5));
    assert_eq!(scratch.json("results/eval.comparison.json")["pairs"], comparison["pairs"]);
    for page in ["md", "html"] {
        assert!(scratch.text(&format!("results/eval.comparison.{page}")).contains("ft2"));
    }
    let own = |run: usize| &comparison["runs"][run]["meta"]["ibb_local"];
    assert_eq!(comparison["runs"][0]["meta"]["candidate_label"], "मूल base");
    assert_eq!([&own(0)["play"]["seed"], &own(1)["play"]["seed"]], [7, 0]);
    assert_eq!(own(0)["play"]["template_arguments"], json!({ "tone": "true", "depth": 2 }));
    assert_ne!(own(1)["play"]["adapter_sha256"], own(2)["play"]["adapter_sha256"]);
    let is_brief = |run_id| scratch.results(run_id).values().any(|text| text.contains("Be brief."));
    assert_eq!(RUN_IDS.map(is_brief), [false, false, false, true]);
    assert_eq!(loads(&scratch.run("run --config lab/eval.toml").exits(0)), 0);

    // The same flags, typed, find the runs of the sweep and have nothing left to do.
    for flags in ["--adapter lab/ft2/checkpoint-100", "--prompt lab/short.txt --run-id qwen2.short"] {
        assert_eq!(
            loads(&scratch.run(&format!("run --model qwen2 --judge llama {SHORT} {flags}")).exits(0)),
            0
        );
    }

    scratch.run("bundle --config lab/eval.toml --out out").exits(0).prints("run --config out/eval.toml");
    let away = Scratch::with_models(&[]);
    fs::rename(scratch.path("out"), away.path("out")).unwrap();
    copy_folder(&scratch.path("hf-home"), &away.path("hf-home"));
    away.run("verify out").exits(0);
    assert_eq!(away.run("run --config out/eval.toml --json").exits(0).json()["names"], json!(RUN_IDS));
    for run_id in RUN_IDS {
        assert!(away.results(run_id) == scratch.results(run_id), "{run_id}");
    }
    away.edit("out/eval.toml", "passes = 1", "passes = 2");
    away.run("run --config out/eval.toml").exits(2).says("altered: eval.toml");
}

#[test]
fn flags_override_the_config_in_every_candidate() {
    let scratch = with_sweep();
    let plans = |flags: &str| scratch.run(&format!("run --config lab/eval.toml --dry-run --json {flags}"));
    let of = |plans: Ran, key: &str| -> Value {
        plans.exits(0).json().as_array().unwrap().iter().map(|plan| plan[key].clone()).collect()
    };
    assert_eq!(of(plans("--passes 3 --limit 2 --dialect hermes"), "trials"), json!([6, 6, 6, 6]));
    assert_eq!(of(plans("--run-id june --shard 1/1"), "run_id")[3], "june.qwen2.short.shard-1-of-1");
    scratch.edit("lab/eval.toml", "limit = 1", "limit = 1\ndevices = \"cpu\"");
    assert_eq!(of(plans("--for H100"), "trials"), json!([1, 1, 1, 1]));
    plans("--adapter lab/ft/checkpoint-100")
        .exits(2)
        .says("in place of their own `adapter`")
        .says("would share the run folder");
    plans("--model qwen2 --model llama").exits(2).says("would have 2 models");
    plans("--candidate-label one").exits(2).says("give each a `label`");
    scratch.edit("lab/eval.toml", "seed = 7", "model = \"../llama\"");
    assert_eq!(of(plans(""), "model")[0], "lab/../llama");
    assert_eq!(plans("--model llama").exits(0).says("takes the place").json()["run_id"], "llama");
    assert!(!scratch.path("results").exists());
}

#[test]
fn a_mistake_in_a_config_is_refused_with_its_line() {
    let scratch = Scratch::with_models(&["qwen2"]);
    for (text, cause) in [
        ("pases = 2", "line 2: `pases`: there is no such key; did you mean `passes`?"),
        ("[[candidates]]\nlora = 'x'", "line 3: `lora`: there is no such key"),
        ("[[candidates]]\n\njudge = 'x'", "line 4: `judge`: all candidates share this"),
        ("label = 'x'", "line 2: `label`: this names one candidate"),
        ("[candidates]", "line 2: `candidates` must be a list of tables"),
        ("limit = -1", "line 2: `limit`: -1 cannot be used: give a whole number"),
        ("passes = [1, 2]", "line 2: `passes`: give one number"),
        ("quantize = 'q2'", "line 2: `quantize`: q2 cannot be used: give one of q8_0, q4_k"),
        ("exact = 'yes'", "line 2: `exact`: give true or false"),
        ("prompt = ''", "line 2: `prompt`: the value is empty"),
        ("top-k = 1\ntop_k = 2", "line 3: `top_k` is set twice"),
        ("fresh = true", "line 2: `fresh`: this is no key"),
        ("model = 'qwen2'", "line 2: `model`: qwen2 is in the working folder"),
        ("model = qwen2", "line 2: not valid TOML"),
        ("passes = 2", "names no model"),
        ("model = '../qwen2'\nfor = 'H100'", "--dry-run"),
    ] {
        scratch.write("lab/eval.toml", format!("# मेरा\n{text}\n"));
        for command in ["run", "bundle --out out"] {
            scratch
                .run(&format!("{command} --config lab/eval.toml"))
                .exits(2)
                .says("lab/eval.toml")
                .says(cause);
        }
    }
    scratch.run("run --config nowhere.toml").exits(2).says("nowhere.toml");
    assert!(!scratch.path("results").exists() && !scratch.path("out").exists());
}

#[test]
fn checkpoints_of_one_name_get_their_own_runs_and_a_moved_one_keeps_its_run() {
    let scratch = Scratch::with_models(&["llama"]);
    for folder in ["ft", "ft2", "moved"] {
        copy_folder(&scratch.path("llama"), &scratch.path(&format!("{folder}/checkpoint-100")));
    }
    retrain(&scratch, "ft2/checkpoint-100/model-00002-of-00002.safetensors");
    let run = |folder: &str, flags: &str| {
        let ran =
            scratch.run(&format!("run --model {folder}/checkpoint-100 --judge llama {SHORT} --json {flags}"));
        ran.exits(0).json()["run_id"].take()
    };
    assert_eq!(run("ft", ""), "checkpoint-100");
    let first = scratch.snapshot("results/checkpoint-100");
    for flags in ["--dry-run", "--fresh", ""] {
        assert_eq!(run("ft2", flags), "ft2_checkpoint-100");
    }
    assert!(scratch.snapshot("results/checkpoint-100") == first);
    assert_eq!([run("ft", ""), run("moved", "--dry-run"), run("moved", "")], ["checkpoint-100"; 3]);

    let bundle =
        "bundle --model ft/checkpoint-100 --model ft2/checkpoint-100 --cases starter --out out --json";
    assert_eq!(scratch.run(bundle).exits(0).json()["models"][1]["path"], "models/ft2_checkpoint-100");
}

#[test]
fn runs_that_differ_in_their_prompt_compare_and_those_of_edited_cases_do_not() {
    let scratch = Scratch::with_models(&["llama"]);
    copy_folder(&in_project("suites/starter"), &scratch.path("suite"));
    scratch.write("short.txt", PROMPT);
    let run = |flags: &str| {
        scratch.run(&format!("run --model llama {} {flags}", SHORT.replace("starter", "suite"))).exits(0)
    };
    run("--run-id a");
    run("--run-id b --prompt short.txt");
    scratch.run("compare a b").exits(0).says("system prompt differs");

    // A run of an earlier release has no fingerprint that leaves the prompt out.
    copy_folder(&scratch.path("results/a"), &scratch.path("results/older"));
    scratch.unseal("older");
    scratch.edit("results/older/run.json", "cases_fingerprint", "unread");
    scratch.run("compare older b").exits(0);

    let case = "suite/case_bank/cards/freeze_lost_card.json";
    scratch.edit(case, "\n", "\r\n");
    run("--run-id resaved --prompt short.txt");
    scratch.run("compare a resaved").exits(0);
    scratch.edit(case, "tea stall", "bus stop");
    run("--run-id edited --prompt short.txt");
    for first in ["a", "older"] {
        scratch.run(&format!("compare {first} edited")).exits(2).says("different suites");
    }

    scratch.edit("results/resaved/run.json", "llama", "alpaca");
    let listing = scratch.run("list --json").exits(0).json();
    let states = |group: usize| -> Value {
        let runs = listing["groups"][group]["runs"].as_array().unwrap().iter();
        runs.map(|run| json!([run["run_id"], run["state"]])).collect()
    };
    assert_eq!(
        states(0),
        json!([["a", "finished"], ["b", "finished"], ["older", "unfinished"], ["resaved", "altered"]])
    );
    assert_eq!(states(1), json!([["edited", "finished"]]));
}

#[test]
fn list_ranks_only_finished_runs_of_the_same_cases_and_judge() {
    let scratch = Scratch::with_models(&[]);
    scratch.run("list").exits(2).says("--results");
    let trials = scratch.scripted_trials();
    let (good, bad) = (three_passes(&trials, false), three_passes(&trials, true));
    let mut broken_off = good.clone();
    broken_off[0].1[2] = Value::Null;
    for (run_id, cases) in [
        ("bad", &bad[..]),
        ("good", &good),
        ("good.old-1", &good),
        (".tied", &good),
        (".good.copying", &good),
        ("half", &broken_off),
        ("few", &good[..2]),
        ("other-judge", &good),
    ] {
        scratch.write_run(run_id, cases);
        if run_id != "half" {
            scratch.write(&format!("results/{run_id}/summary.json"), "{}");
        }
    }
    scratch.edit("results/other-judge/run.json", r#""judge_model":"scripts""#, r#""judge_model":"other""#);
    scratch.write("results/damaged/run.json", "{");
    scratch.write("results/notes/todo.txt", "");
    let before = scratch.snapshot("results");

    let listing = scratch.run("list --json").exits(0).says("damaged").json();
    let ranks = |group: &Value| -> Value {
        group["runs"].as_array().unwrap().iter().map(|run| json!([run["rank"], run["run_id"]])).collect()
    };
    assert_eq!(
        Value::from_iter(listing["groups"].as_array().unwrap().iter().map(ranks)),
        json!([
            [[1, ".tied"], [1, "good"], [3, "bad"], [null, "half"], [null, "good.old-1"]],
            [[1, "other-judge"]],
            [[1, "few"]]
        ])
    );
    let runs = &listing["groups"][0]["runs"];
    assert_eq!(runs[2]["strict_pass"], scratch.run("report bad --json").json()["strict_pass"]);
    assert_eq!([&runs[3]["played"], &runs[3]["strict_pass"]], [&json!(71), &Value::Null]);
    assert_eq!(listing["unreadable"][0]["run_id"], "damaged");
    scratch.run("list").exits(0).prints("24/24").prints("unfinished: 71/72 played");
    assert!(scratch.snapshot("results") == before);
}

#[test]
fn sweeps_of_one_name_keep_their_own_comparisons_and_candidates_keep_the_shared_variables() {
    let scratch = Scratch::with_models(&["llama"]);
    scratch.write(
        "own.jinja",
        format!("{{{{ tone }}}} {{{{ depth }}}} {}", scratch.text("llama/chat_template.jinja")),
    );
    let sweep = |name: &str| {
        let shared = "model = '../llama'\njudge = '../llama'\nchat-template = '../own.jinja'\ntemplate-arg = { tone = 1, depth = 1 }";
        let candidates = format!(
            "[[candidates]]\nlabel = '{name}1'\n[[candidates]]\nlabel = '{name}2'\ntemplate-arg = {{ depth = 2 }}"
        );
        scratch.write(&format!("{name}/eval.toml"), format!("{SHARED}{shared}\n{candidates}"));
        scratch.run(&format!("run --config {name}/eval.toml --json")).exits(0).json()
    };
    let [first, ..] = ["a", "b", "b"].map(sweep);
    assert_eq!(
        first["runs"][1]["meta"]["ibb_local"]["play"]["template_arguments"],
        json!({ "tone": 1, "depth": 2 })
    );
    assert_eq!(scratch.json("results/eval.comparison.json")["names"], json!(["a1", "a2"]));
    assert_eq!(scratch.json("results/eval.comparison-2.json")["names"], json!(["b1", "b2"]));
    assert!(!scratch.path("results/eval.comparison-3.json").exists());

    scratch.edit("a/eval.toml", "depth = 2", "dpeth = 2");
    scratch.run("bundle --config a/eval.toml --out out").exits(0).says("never reads `dpeth`");
    // A folder of that name is no run.
    scratch.write("b/a1/notes.txt", "");
    scratch.edit("b/eval.toml", "limit = 1", "failed-in = 'a1'");
    scratch.run("run --config b/eval.toml --dry-run").exits(0);
}
