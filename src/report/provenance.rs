//! What a run was made from, as its `run.json` records it.

use crate::pyjson::{Value, str_of};

/// Whatever the run does not record is left out.
pub(super) fn facts(meta: &Value) -> Vec<(&'static str, String)> {
    let ours = &meta["ibb_local"];
    let text = |value: &Value| value.is_truthy().then(|| str_of(value));
    let list = |value: &Value| {
        value.is_truthy().then(|| value.members().iter().map(str_of).collect::<Vec<_>>().join(" "))
    };
    let revision = |key: &str, role: &str| {
        text(&ours[key])
            .or_else(|| text(&ours[role]["weights_sha256"]).map(|_| "none: a local folder".to_owned()))
    };
    let source = &ours["rejudged_from"];
    let facts = [
        ("Candidate's revision", revision("candidate_revision", "play")),
        ("Candidate's weights, SHA-256", list(&ours["play"]["weights_sha256"])),
        ("Adapter, SHA-256", list(&ours["play"]["adapter_sha256"])),
        ("Candidate's template, SHA-256", text(&ours["play"]["template_sha256"])),
        ("Judge's revision", revision("judge_revision", "score")),
        ("Judge's weights, SHA-256", list(&ours["score"]["weights_sha256"])),
        ("Judge's template, SHA-256", text(&ours["score"]["template_sha256"])),
        ("Judge's prompt, SHA-256", text(&ours["score"]["prompt_sha256"])),
        ("Suite's fingerprint", text(&ours["suite"]["fingerprint"])),
        ("Suite's revision", text(&ours["suite"]["revision"])),
        ("Backend", text(&ours["backend"])),
        ("Judge's backend", text(&source["backend"])),
        (
            "Program",
            Some(text(&ours["version"]).map_or_else(
                || format!("the reference harness, hash {}", str_of(&meta["harness_hash"])),
                |version| format!("ibb-local {version}"),
            )),
        ),
        (
            "Transcripts from",
            text(&source["path"])
                .map(|path| format!("{path}, where {} judged them", str_of(&source["judge_model"]))),
        ),
        ("Command", text(&ours["command"])),
    ];
    facts.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
}

pub(super) fn suite(meta: &Value) -> String {
    let suite = &meta["ibb_local"]["suite"];
    match suite["fingerprint"].as_str() {
        Some(fingerprint) => format!("{}, fingerprint {fingerprint:.12}", str_of(&suite["name"])),
        None => format!("not recorded, case bank hash {}", str_of(&meta["case_bank_hash"])),
    }
}
