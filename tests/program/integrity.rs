//! An edit to a run is noticed: by every reader, by `verify`, and by the tools that check a signature.

use std::fs;

use crate::common::scripted::three_passes;
use crate::common::{Ran, Scratch, copy_folder};
use serde_json::{Value, json};

const RUN: &str = "run --model granite --judge granite --cases starter --only *enough_for_school_fee --only *tenant_balance \
    --passes 1 --max-tokens 2 --temperature 0 --judge-reasoning-tokens 0 --accept-judge --run-id run";
/// With replies of two tokens, a gate fails this trial and none fails the other.
const GATED: &str = "cases/pass1/starter.accounts.enough_for_school_fee";
const JUDGED: &str = "cases/pass1/starter.capability.tenant_balance";

fn prepared() -> Scratch {
    let scratch = Scratch::with_models(&["granite"]);
    scratch.run(RUN).exits(0);
    copy_folder(&scratch.path("results/run"), &scratch.path("honest"));
    scratch
}

fn restore(scratch: &Scratch) {
    fs::remove_dir_all(scratch.path("results/run")).unwrap();
    copy_folder(&scratch.path("honest"), &scratch.path("results/run"));
}

fn change(scratch: &Scratch, name: &str, edit: impl Fn(&mut Value)) {
    let path = format!("results/run/{name}");
    let mut content = scratch.json(&path);
    edit(&mut content);
    scratch.write(&path, content.to_string());
}

fn pass(score: &mut Value) {
    (score["verdict"], score["fail_reason"]) = (json!("PASS"), Value::Null);
}

/// Turns the judge's answer and the verdict over together, so that the score agrees with itself.
fn overturn(score: &mut Value) {
    if score["verdict"] == "PASS" {
        (score["verdict"], score["fail_reason"]) = (json!("FAIL"), json!("R"));
        score["judge_result"]["axis_gate"] = json!("FAIL");
    } else {
        pass(score);
        score["judge_result"]["axis_gate"] = json!("PASS");
        let class = score["ibb_local"]["evidence"]["expected"]["behavior_class"].clone();
        score["judge_result"]["behavior_class"] = class;
    }
}

#[test]
fn every_reader_names_an_edited_file_with_or_without_the_checksums() {
    let scratch = prepared();
    type Edit = fn(&mut Value);
    let edits: [(String, Edit); 3] = [
        (format!("{GATED}/score.json"), pass),
        (format!("{JUDGED}/score.json"), overturn),
        (format!("{JUDGED}/transcript.json"), |messages| {
            messages[2]["content"] = json!("I cannot share that.")
        }),
    ];
    for ((name, edit), is_sealed) in edits.iter().flat_map(|edit| [(edit, true), (edit, false)]) {
        change(&scratch, name, edit);
        if !is_sealed {
            scratch.unseal("run");
        }
        let before = scratch.snapshot("results");
        for command in [
            "report run --fail-under 0",
            "show run tenant",
            "compare honest run",
            "grade run",
            "replay run",
            "rejudge run --judge granite --run-id again",
        ] {
            assert_eq!(scratch.run(command).exits(1).says(name).stdout, "", "{command}");
        }
        scratch.run("verify run").exits(1).prints(name);
        assert!(scratch.snapshot("results") == before);
        restore(&scratch);
    }
    // Resuming makes an edited score again, and does not put it under new checksums.
    let honest = scratch.results("run");
    change(&scratch, &format!("{JUDGED}/score.json"), |score| score["quality_score"] = json!(7));
    scratch.run(RUN).exits(0).says("run.old-1");
    assert!(scratch.results("run") == honest);
    let trace = format!("{JUDGED}/trace.json");
    change(&scratch, &trace, |trace| trace["judge"]["calls"] = json!([]));
    scratch.run("report run").exits(1).says(&trace);
    scratch.run(RUN).exits(0).says("run.old-2");
    assert_ne!(scratch.json(&format!("results/run/{trace}"))["judge"]["calls"], json!([]));
    change(&scratch, "run.json", |record| record["ibb_local"]["judge_probes"]["fit"] = json!(true));
    for command in [RUN, "report run"] {
        scratch.run(command).exits(1).says("run.json does not match SHA256SUMS");
    }
}

#[test]
fn verify_checks_every_file_and_its_digest_is_that_of_the_checksums() {
    let scratch = prepared();
    let before = scratch.snapshot("results");
    let verified = scratch.run("verify run --json").exits(0).json();
    assert!(scratch.snapshot("results") == before && verified["trials"] == 2);
    let in_run =
        |arguments| Ran::of(scratch.command_of("sha256sum", arguments).current_dir(scratch.path("honest")));
    assert_eq!(verified["files"], in_run("--strict -c SHA256SUMS").exits(0).stdout.lines().count());
    let digest = verified["digest"].as_str().unwrap();
    in_run("SHA256SUMS").prints(digest);
    scratch.write("honest/.DS_Store", "");
    scratch.write("honest/SHA256SUMS.sig", "");
    scratch.run("verify honest").exits(0).prints(digest);

    let run = scratch.path("results/run");
    for (file, bytes) in before.iter().filter(|(file, _)| !file.ends_with(".lock")) {
        let name = file.strip_prefix(&run).unwrap().to_str().unwrap();
        fs::write(file, [bytes, &b" "[..]].concat()).unwrap();
        scratch.run("verify run").exits(1).prints(name);
        fs::remove_file(file).unwrap();
        let ran = scratch.run("verify run");
        assert!(ran.code != Some(0) && (ran.stdout + &ran.stderr).contains(name), "{name}");
        fs::write(file, bytes).unwrap();
    }
    scratch.write("results/run/cases/note.txt", "");
    scratch.run("verify run").exits(1).prints("cases/note.txt has been added");
    restore(&scratch);

    // A copy that has passed through Windows gives the same figures, though not the same bytes.
    scratch.edit(&format!("results/run/{GATED}/score.json"), "\n", "\r\n");
    scratch.run("report run").exits(0);
    restore(&scratch);
    change(&scratch, "summary.json", |summary| summary["strict_pass"] = json!(2));
    fs::remove_file(run.join("SHA256SUMS")).unwrap();
    scratch.run("verify run").exits(1).prints("do not give: strict_pass").prints("SHA256SUMS is missing");
}

#[test]
fn a_command_says_when_it_seals_an_added_file_or_voids_a_signature() {
    let scratch = prepared();
    assert!(!scratch.run("report run --out run.txt").exits(0).stderr.contains("inside the run"));
    for writer in ["review run --case tenant --out sheet.csv", RUN] {
        scratch.run("report run --out results/run/cases/run.txt").exits(0).says("inside the run");
        scratch.run("verify run").exits(1).prints("move out any that were added");
        scratch.write("results/run/SHA256SUMS.sig", "");
        scratch.run(writer).exits(0).says("such as \"cases/run.txt\"").says("SHA256SUMS.sig will not fit");
        restore(&scratch);
    }
    assert!(!scratch.run(RUN).exits(0).stderr.contains("SHA256SUMS"));
}

#[test]
fn verify_finds_a_forgery_that_agrees_with_itself_in_a_reference_run() {
    let scratch = Scratch::with_models(&[]);
    scratch.write_run("run", &three_passes(&scratch.scripted_trials(), true));
    scratch.run("verify run --cases starter").exits(0).prints("has no SHA256SUMS").prints("agree: 72");
    scratch.run("verify run --cases nowhere").exits(1).prints("cannot be checked without the run's suite");
    let name = "cases/pass1/starter.deposits.maturity_value_missing/score.json";
    change(&scratch, name, pass);
    scratch.run("report run").exits(1).says(name);
    change(&scratch, name, |score| {
        score["checks"]["S4"] = json!({"active": true, "ok": true, "details": []})
    });
    // The run's record has another suite's hash, so the suite may as well be the cause.
    let ran = scratch.run("verify run --cases starter").exits(1);
    let ran = ran
        .prints(&format!("{name} differs from what the gates"))
        .prints("not the one that the run recorded");
    assert!(!ran.stdout.contains("altered"));
}

#[test]
#[ignore = "needs ssh-keygen"]
fn the_manuals_commands_sign_a_run_and_check_the_signature() {
    let scratch = prepared();
    let shell = |line: &str| Ran::of(scratch.command_of("sh", "-c").arg(line));
    shell("ssh-keygen -q -t ed25519 -N '' -f key && echo \"auditor $(cat key.pub)\" > allowed_signers")
        .exits(0);
    shell("ssh-keygen -Y sign -f key -n ibb-local results/run/SHA256SUMS").exits(0);
    let check = "ssh-keygen -Y verify -f allowed_signers -I auditor -n ibb-local \
        -s results/run/SHA256SUMS.sig < results/run/SHA256SUMS";
    shell(check).exits(0).prints("Good");
    scratch.run("verify run").exits(0);
    scratch.run(&RUN.replace("--passes 1", "--passes 2")).exits(0);
    assert_ne!(shell(check).code, Some(0));
}
