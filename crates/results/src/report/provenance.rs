//! What a run was made from, as its `run.json` records it.

use super::headline::suite_name;
use super::paths::short;
use crate::record::RunRecord;

/// Whatever the run does not record is left out.
pub(super) fn facts(record: &RunRecord) -> Vec<(&'static str, String)> {
    let Some(local) = &record.ibb_local else {
        let hash = record.harness_hash.as_deref().unwrap_or("not recorded");
        return vec![("Program", format!("the reference harness, hash {hash}"))];
    };
    let of_judge = |key: &str| local.score.as_ref()?.digests(key);
    let revision = |commit: &Option<String>, weights: Option<String>| {
        commit.clone().or(weights.map(|_| "none: a local folder".to_owned()))
    };
    let source = local.rejudged_from.as_ref();
    let facts = [
        ("Candidate's revision", revision(&local.candidate_revision, local.play.digests("weights_sha256"))),
        ("Candidate's weights, SHA-256", local.play.digests("weights_sha256")),
        ("Adapter, SHA-256", local.play.digests("adapter_sha256")),
        ("Candidate's template, SHA-256", local.play.digests("template_sha256")),
        ("Judge's revision", revision(&local.judge_revision, of_judge("weights_sha256"))),
        ("Judge's weights, SHA-256", of_judge("weights_sha256")),
        ("Judge's adapter, SHA-256", of_judge("adapter_sha256")),
        ("Judge's template, SHA-256", of_judge("template_sha256")),
        ("Judge's prompt, SHA-256", of_judge("prompt_sha256")),
        ("Imported file, SHA-256", record.imported_from().map(|source| source.sha256.clone())),
        ("Suite's fingerprint", Some(local.suite.fingerprint.clone())),
        ("Suite's revision", local.suite.revision.clone()),
        ("Backend", local.machine.backend.clone()),
        ("Judge's backend", source.map(|source| source.backend.clone())),
        ("Program", Some(format!("ibb-local {}", local.version))),
        (
            "Transcripts from",
            source.map(|source| match &source.judge_model {
                Some(judge) => format!("{}, where {judge} judged them", source.path),
                None => source.path.clone(),
            }),
        ),
        ("Command", record.command(short)),
    ];
    facts.into_iter().filter_map(|(label, text)| Some((label, text?))).collect()
}

pub(super) fn judge(record: &RunRecord) -> String {
    record.judge_model.clone().unwrap_or_else(|| "none".to_owned())
}

pub(super) fn suite(record: &RunRecord) -> String {
    match &record.ibb_local {
        Some(local) => format!("{}, fingerprint {:.12}", suite_name(local), local.suite.fingerprint),
        None => {
            format!("not recorded, case bank hash {}", record.case_bank_hash.as_deref().unwrap_or("none"))
        }
    }
}
