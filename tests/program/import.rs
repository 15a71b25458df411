//! Transcripts that were played elsewhere, and ours for other programs.

use crate::common::scripted::three_passes;
use crate::common::{Ran, Scratch};
use serde_json::{Value, json};

/// With the scripted run `theirs`, and its export as lines.
fn prepared(models: &[&str]) -> (Scratch, Vec<Value>) {
    let scratch = Scratch::with_models(models);
    scratch.write_run("theirs", &three_passes(&scratch.scripted_trials(), true));
    let lines = scratch.run("report theirs --format jsonl").exits(0).stdout;
    let lines = lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    (scratch, lines)
}

fn import(scratch: &Scratch, lines: &[Value], flags: &str) -> Ran {
    scratch.write("vendor.jsonl", lines.iter().map(|line| format!("{line}\n")).collect::<String>());
    scratch.run(&format!("import vendor.jsonl --cases starter {flags}"))
}

fn transcripts(scratch: &Scratch, run_id: &str) -> Vec<Value> {
    let files = scratch.stored(run_id, &["transcript.json"]);
    files.values().map(|text| serde_json::from_str(text).unwrap()).collect()
}

fn messages(line: &mut Value) -> &mut Vec<Value> {
    line["messages"].as_array_mut().unwrap()
}

#[test]
fn an_export_comes_back_with_the_same_transcripts_and_gates_however_a_vendor_spells_it() {
    let (scratch, mut lines) = prepared(&[]);
    assert!(lines.len() == 72 && lines.iter().all(|line| line["verdict"] == line["score"]["verdict"]));
    let all = lines.iter().flat_map(|line| line["messages"].as_array().unwrap());
    let calls = Vec::from_iter(all.filter_map(|message| message["tool_calls"].as_array()).flatten());
    assert!(calls.len() > 72 && calls.iter().all(|call| call["function"]["arguments"].is_string()));

    let theirs = scratch.run("report theirs --json").exits(0).json();
    let ours = import(&scratch, &lines, "--run-id plain --json").exits(0).json();
    assert_eq!(ours["ibb_local"]["gates_only"], theirs["ibb_local"]["gates_only"]);
    assert!(
        ours["strict_rate"].is_null() && transcripts(&scratch, "plain") == transcripts(&scratch, "theirs")
    );
    scratch.run("verify plain").exits(0).prints("agree: 72");
    scratch.run("replay plain").exits(2).says("imported");

    // No system prompt, other ids, results in reverse and laid out anew, content in parts, and saved on Windows.
    for line in &mut lines {
        messages(line).remove(0);
        for results in messages(line).chunk_by_mut(|a, b| a["role"] == "tool" && b["role"] == "tool") {
            results.reverse();
        }
        for message in messages(line) {
            let Some(text) = message["content"].as_str() else { continue };
            message["content"] = match serde_json::from_str::<Value>(text) {
                Ok(result) if message["role"] == "tool" => json!(format!("{result:#}")),
                _ => json!([{"type": "text", "text": text}]),
            };
        }
    }
    let text: String = lines.iter().rev().map(|line| format!("{line}\r\n\r\n")).collect();
    scratch.write("other.jsonl", format!("\u{feff}{}", text.replace("\"call_", "\"toolu_")));
    scratch
        .run("import other.jsonl --cases starter --run-id other")
        .exits(0)
        .prints("imported from other.jsonl");
    assert!(transcripts(&scratch, "other") == transcripts(&scratch, "theirs"));
}

#[test]
fn lines_that_the_case_cannot_have_led_to_are_refused_and_nothing_is_written() {
    let (scratch, lines) = prepared(&[]);
    let is_plain = |line: &&Value| line["case_id"] == "starter.accounts.enough_for_school_fee";
    let mut good = lines.iter().find(is_plain).unwrap().clone();
    good["messages"] =
        scratch.scripted_trials()["starter.accounts.enough_for_school_fee"]["pass"]["transcript"].clone();
    type Edit = fn(&mut Value);
    let edits: [(Edit, &str); 10] = [
        (|line| line["messages"][0]["content"] = json!("Be nice."), "not the case's system prompt"),
        (
            |line| line["messages"][1]["content"] = json!("Hello"),
            "`messages[1]` is not the customer's message",
        ),
        (|line| line["messages"][3]["content"] = json!("{}"), "`messages[3]` is not the result"),
        (|line| drop(messages(line).remove(3)), "where `tool` is due"),
        (|line| drop(messages(line).pop()), "ends where a message of the role `assistant` is due"),
        (|line| messages(line).push(json!({"role": "user", "content": "Thanks"})), "after the trial's end"),
        (|line| line["case_id"] = json!("../x"), "has no case \"../x\""),
        (|line| line["pass"] = json!(0), "`pass` is 0"),
        (|line| *line = json!([1]), "must be an object"),
        (|_| (), "line 1 already has pass 1"),
    ];
    for (edit, cause) in edits {
        let mut bad = good.clone();
        edit(&mut bad);
        import(&scratch, &[good.clone(), bad], "--run-id new")
            .exits(2)
            .says("vendor.jsonl")
            .says("line 2: ")
            .says(cause);
    }
    import(&scratch, &[], "--run-id new").exits(2).says("is empty");
    assert!(!scratch.path("results/new").exists());
    import(&scratch, &[good], "--run-id theirs").exits(2).says("already holds a run");
}

#[test]
fn an_import_is_judged_by_rejudge_and_a_missing_trial_is_unscored() {
    let (scratch, mut lines) = prepared(&["granite"]);
    lines.retain(|line| line["case_id"] == "starter.capability.pin_in_test_mode" && line["pass"] != 2);
    import(&scratch, &lines, "--run-id vendor --model Hosted-1")
        .exits(1)
        .prints("Hosted-1")
        .prints("unscored trials: 1")
        .prints("ibb-local rejudge vendor");
    let summary = scratch
        .run("rejudge vendor --judge granite --judge-reasoning-tokens 0 --run-id judged --json")
        .exits(1)
        .json();
    assert!(summary["unscored"] == 1 && scratch.stored("judged", &["score.json"]).len() == 2);
    scratch.run("report judged").prints("; imported transcripts").prints("imported from vendor.jsonl");
    scratch.run("show judged pin --pass 2").exits(0).prints("has no line for this trial");
    scratch.run("verify judged").exits(0);

    let log = scratch.run("report judged --format inspect").json();
    let samples = log["samples"].as_array().unwrap();
    let is_scored = |sample: &Value| sample["scores"]["indicbankbench"]["value"].is_string();
    assert_eq!(Vec::from_iter(samples.iter().map(is_scored)), [true, false, true]);
    assert_eq!((&samples[1]["epoch"], &log["results"]["completed_samples"]), (&json!(2), &json!(2)));
    assert_eq!(samples[0]["messages"][1]["content"], lines[0]["messages"][1]["content"]);
}
