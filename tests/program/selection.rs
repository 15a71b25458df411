//! `--domain`, `--axis` and `--failed-in`.

use serde_json::{Value, json};

use crate::common::Scratch;
use crate::common::scripted::three_passes;

const RUN: &str =
    "run --model llama --cases starter --passes 1 --max-tokens 2 --judge-reasoning-tokens 0 --json";

#[test]
fn the_reports_names_choose_cases_that_compare_with_the_whole_run() {
    let scratch = Scratch::with_models(&["llama"]);
    let run = |flags: &str| scratch.run(&format!("{RUN} {flags}"));
    let whole = run("--run-id whole").exits(0).json();
    for label in ["domain", "axis"] {
        let rows = &whole[format!("by_{label}")];
        let labels = whole["meta"]["case_meta"].as_object().unwrap().values();
        let name = rows[0][label].as_str().or(labels.clone().next().unwrap()[label].as_str()).unwrap();
        let plan = run(&format!("--dry-run --{label} {name}")).exits(0).json();
        assert_eq!(plan["cases"], labels.filter(|case| case[label] == name).count());
    }
    let flags = "--domain cards --domain capability --axis 1_happy_path";
    let part = run(&format!("--run-id part {flags}")).exits(0).json();
    let cases = part["meta"]["case_meta"].as_object().unwrap();
    assert!(cases.values().all(|case| case["domain"] == "cards" && case["axis"] == "1_happy_path"));
    assert!(part["meta"]["ibb_local"]["command"].as_str().unwrap().contains(flags));
    assert_eq!(scratch.run("compare whole part --json").exits(0).json()["pairs"][0]["cases"], cases.len());

    run("--domain cards --domain card")
        .exits(2)
        .says("--domain card;")
        .says("calculators, capability, cards");
    run("--axis happy").exits(2).says("1_happy_path");
    run("--domain cards --only *tenant*").exits(2).says("--only and --domain together");

    run("--run-id again --failed-in whole --limit 2").exits(0);
    scratch
        .run("compare whole again")
        .exits(0)
        .says("only cases that failed in whole")
        .prints("run the whole suite to choose");
    run("--run-id whole --failed-in whole --fresh").exits(2).says("which --failed-in reads");
}

#[test]
fn failed_in_keeps_the_cases_that_failed_once_and_not_the_unscored() {
    let scratch = Scratch::with_models(&["llama"]);
    let trials = scratch.scripted_trials();
    let mut cases = three_passes(&trials, false);
    cases[0].1[0] = Value::Null;
    scratch.write_run("good", &cases);
    let failing = ["starter.capability.tenant_balance", "starter.cards.freeze_lost_card"];
    for (id, passes) in cases.iter_mut().filter(|(id, _)| failing.contains(&id.as_str())) {
        passes[1] = trials[id].values().next().unwrap().clone();
    }
    scratch.write_run("bad", &cases);
    let run = |flags: &str| scratch.run(&format!("{RUN} {flags}"));
    let summary = run("--failed-in bad").exits(0).says("1 trials without a verdict").json();
    assert_eq!(summary["meta"]["case_ids"], json!(failing));
    assert_eq!(summary["meta"]["ibb_local"]["selection"]["only"], json!(failing));
    assert_eq!(run("--failed-in results/bad --domain cards --dry-run").exits(0).json()["cases"], 1);

    run("--failed-in good").exits(2).says("no case failed in results/good");
    run("--failed-in nowhere").exits(2).says("--failed-in names no usable run");
    scratch.run("init mine").exits(0);
    scratch
        .run("run --model llama --cases mine --failed-in bad")
        .exits(2)
        .says("name that run's suite with --cases");
}
