//! What is made to be passed around holds no absolute path and no password.

use std::fs;

use serde_json::json;

use super::{RUN, TWO_CASES};
use crate::common::scripted::three_passes;
use crate::common::{Ran, Scratch, copy_folder, in_project};

const FORMATS: [&str; 5] = ["text", "markdown", "html", "csv", "junit"];

#[test]
fn reports_give_files_by_name_alone() {
    let scratch = Scratch::with_quick_models(&["qwen2", "llama"]);
    let home = scratch.path("private home/गुप्त project");
    for model in ["qwen2", "llama"] {
        copy_folder(&scratch.path(model), &home.join(model));
    }
    copy_folder(&in_project("suites/starter"), &home.join("suite"));
    copy_folder(&in_project("tests/fixtures/adapters/qwen2"), &home.join("my lora"));
    fs::write(home.join("rubric.txt"), "Grade it.").unwrap();
    let mut run =
        scratch.command(&format!("{} {TWO_CASES} --run-id first", RUN.replace("--cases starter", "")));
    for (flag, path) in [
        ("--model", "qwen2/"),
        ("--adapter", "my lora"),
        ("--judge", "llama"),
        ("--cases", "suite/prompts/.."),
        ("--reference", "suite"),
        ("--prompt", "suite/prompts/base_system_prompt.txt"),
        ("--judge-prompt", "rubric.txt"),
        ("--chat-template", "qwen2/chat_template.jinja"),
        ("--judge-chat-template", "llama/chat_template.jinja"),
    ] {
        run.arg(flag).arg(home.join(path));
    }
    let mut outputs = vec![Ran::of(&mut run).exits(0).prints("--adapter 'my lora'").stdout];
    Ran::of(scratch.command("rejudge first --run-id second --judge").arg(home.join("qwen2"))).exits(0);
    let error = json!({"case_id": "starter.capability.tenant_balance", "error": format!("cannot read {}", scratch.path("a/b.json").display())});
    scratch.unseal("second");
    scratch.write("results/second/cases/pass1/errors.jsonl", error.to_string());
    fs::remove_file(scratch.path("results/second/cases/pass1/starter.capability.tenant_balance/score.json"))
        .unwrap();

    copy_folder(&scratch.path("results/first"), &home.join("first"));
    let mut compare = scratch.command("compare --out both.md --html both.html first second");
    Ran::of(compare.arg(home.join("first"))).exits(0);
    for run in ["first", "second"] {
        outputs.extend(FORMATS.map(|format| scratch.run(&format!("report {run} --format {format}")).stdout));
        outputs
            .extend(["REPORT.md", "REPORT.html"].map(|name| scratch.text(&format!("results/{run}/{name}"))));
    }
    outputs.extend(["both.md", "both.html"].map(|name| scratch.text(name)));
    let scratch_name = scratch.path("").file_name().unwrap().to_str().unwrap().to_owned();
    for output in outputs {
        assert!(output.len() > 200, "{output}");
        for secret in [&scratch_name[4..], "private home", "home/", "गुप्त", " project"] {
            let found = output.find(secret).map(|at| output[at..].chars().take(80).collect::<String>());
            assert_eq!(found, None);
        }
    }
    scratch.run("report second --format junit").prints("cannot read b.json");
}

#[test]
fn a_reference_runs_password_reaches_no_output() {
    let scratch = Scratch::with_quick_models(&["granite"]);
    scratch.write_run("theirs", &three_passes(&scratch.scripted_trials(), true)[..2]);
    let mut record = scratch.json("results/theirs/run.json");
    record["candidate_base_url"] = json!("https://user:hunter2@llm.example/v1");
    record["judge_base_url"] = json!("https://llm.example/v1?key=hunter2");
    scratch.write("results/theirs/run.json", record.to_string());
    let case_id = record["case_ids"][0].as_str().unwrap();
    fs::remove_dir_all(scratch.path(&format!("results/theirs/cases/pass1/{case_id}"))).unwrap();
    let error =
        json!({"case_id": case_id, "error": "503 for url 'https://user:hunter2@llm.example/v1/chat'"});
    scratch.write("results/theirs/cases/pass1/errors.jsonl", error.to_string());
    scratch.run("report theirs --format csv").exits(1).prints("'https://llm.example/v1/chat'");
    scratch.run("report theirs").exits(1).prints("https://llm.example/v1");

    scratch.run("rejudge theirs --cases starter --judge granite --run-id ours").exits(1);
    let reports =
        FORMATS.into_iter().chain(["json"]).map(|format| format!("report theirs --format {format}"));
    let printed = reports.chain(["compare theirs ours --json --allow-different-suites".to_owned()]);
    let printed = printed.map(|command| scratch.run(&command).prints("pass").stdout.into_bytes());
    for output in printed.chain(scratch.snapshot("results/ours").into_values()) {
        assert!(!String::from_utf8(output).unwrap().contains("hunter2"));
    }
}
