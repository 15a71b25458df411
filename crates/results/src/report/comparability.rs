//! Whether runs can be compared, and what differs between them besides the candidate.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use ibb_files::digest::sha256_hex;
use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use super::run_report::RunReport;
use crate::record::{Identity, RunRecord};

/// The keys of the play settings that should be equal in runs that are compared, with their labels.
const PLAY_SETTINGS: [(&str, &str); 7] = [
    ("top_k", "top_k"),
    ("number_format", "number format"),
    ("template_arguments", "template arguments"),
    ("tool_format", "tool format"),
    ("context", "context"),
    ("arithmetic_version", "arithmetic"),
    ("rules_version", "rules of play"),
];

struct NamedRuns<'a>(Vec<(&'a RunReport, &'a str)>);

/// Whether one judge scored all the runs, with one adapter, number format, prompt and set of settings.
pub(super) fn share_a_judge(runs: &[RunReport]) -> bool {
    runs.windows(2).all(|pair| pair[0].record.has_judge_of(&pair[1].record))
}

/// Refuses runs of different suites, and returns a warning for each other difference between the runs.
pub(super) fn check(runs: &[RunReport], names: &[String], allows_other_suites: bool) -> Result<Vec<String>> {
    let share_a_judge = share_a_judge(runs);
    let share_a_suite =
        runs.iter().all(|run| runs.iter().all(|other| run.record.has_suite_of(&other.record)));
    let runs = NamedRuns(runs.iter().zip(names.iter().map(String::as_str)).collect());
    // Our hashes are of the parsed content, and the reference's of the files' bytes.
    let other_suites = runs
        .hash_difference(
            "suite",
            |record| Some(record.ibb_local.as_ref()?.suite.fingerprint.clone()),
            |record| record.case_bank_hash.clone(),
        )
        .filter(|_| !share_a_suite);
    ensure!(
        other_suites.is_none() || allows_other_suites,
        "these runs are of different suites, so equal case ids need not be equal cases; run them on one suite, \
         or add --allow-different-suites\n  {}",
        other_suites.unwrap_or_default()
    );
    let mut warnings = vec![
        other_suites,
        // One judge can go by several names.
        runs.difference("judge_model", |record| Some(json!(record.judge_model))).filter(|_| !share_a_judge),
        runs.hash_difference(
            "system prompt",
            |record| record.ibb_local.as_ref()?.play.digests("prompt_sha256"),
            |record| record.prompt_hash.clone(),
        )
        .map(|difference| {
            difference
                + if share_a_suite { "; the cases are the same, so this tests the prompts too" } else { "" }
        }),
        runs.difference("passes", |record| Some(json!(record.passes))),
        runs.difference("temperature", |record| Some(json!(record.temperature))),
        runs.difference("top_p", |record| Some(json!(record.top_p))),
        runs.difference("max_tokens", |record| Some(json!(record.max_tokens))),
        runs.difference("harness_hash", |record| Some(json!(record.harness_hash))),
        runs.difference("candidate_extra_body", |record| Some(digest(&record.candidate_extra_body))),
        runs.difference("judge_extra_body", |record| Some(digest(&record.judge_extra_body))),
        runs.difference("backend", |record| Some(json!(record.ibb_local.as_ref()?.machine.backend))),
    ];
    for (key, label) in PLAY_SETTINGS {
        warnings
            .push(runs.difference(label, |record| Some(record.ibb_local.as_ref()?.play.get(key).clone())));
    }
    let judges = runs.0.iter().filter_map(|(run, _)| run.record.judge());
    for key in judges.flat_map(Identity::keys).collect::<IndexSet<_>>() {
        let label = format!("judge's {}", key.trim_end_matches("_sha256").replace('_', " "));
        warnings.push(runs.difference(&label, |record| Some(record.judge()?.get(key).clone())));
    }
    Ok(warnings.into_iter().flatten().chain(runs.gaps()).collect())
}

/// A request's extra body may hold a key, so only its digest is shown.
fn digest(body: &Value) -> Value {
    let mut body = body.clone();
    body.sort_all_objects();
    json!(sha256_hex(body.to_string().as_bytes()))
}

/// A SHA-256, or a list of them, is given by its start.
fn shown(value: &Value) -> String {
    let is_digest = |text: &&str| text.len() == 64 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    let digest = |value: &Value| value.as_str().filter(is_digest).map(|digest| digest[..12].to_owned());
    match value {
        Value::Null => "unset".to_owned(),
        Value::Array(digests) => match digests.iter().map(digest).collect::<Option<Vec<_>>>() {
            Some(digests) => digests.join(" "),
            None => value.to_string(),
        },
        _ => digest(value).unwrap_or_else(|| value.to_string()),
    }
}

impl<'a> NamedRuns<'a> {
    /// Says how a setting differs among the runs that record it, if it does.
    fn difference(&self, label: &str, setting: impl Fn(&RunRecord) -> Option<Value>) -> Option<String> {
        let mut by_value: IndexMap<Value, Vec<&str>> = IndexMap::new();
        for (run, name) in &self.0 {
            if let Some(value) = setting(&run.record) {
                by_value.entry(value).or_default().push(name);
            }
        }
        let groups =
            by_value.iter().map(|(value, names)| format!("{} in {}", shown(value), names.join(", ")));
        (by_value.len() > 1).then(|| format!("{label} differs: {}", Vec::from_iter(groups).join("; ")))
    }

    /// Compares by our hash if every run has it, and otherwise by the reference harness's.
    fn hash_difference(
        &self,
        label: &str,
        ours: fn(&RunRecord) -> Option<String>,
        theirs: fn(&RunRecord) -> Option<String>,
    ) -> Option<String> {
        let hash = if self.0.iter().all(|(run, _)| ours(&run.record).is_some()) { ours } else { theirs };
        self.difference(label, |record| Some(json!(hash(record))))
    }

    fn gaps(&self) -> Vec<String> {
        let ids = |run: &'a RunReport| run.summary.cases.iter().map(|case| &case.id).collect::<HashSet<_>>();
        let first = self.0[0].0;
        let mut gaps = Vec::new();
        if self.0.iter().any(|(run, _)| ids(run) != ids(first)) {
            gaps.push(
                "the runs have different cases; each pair is compared on those that it shares".to_owned(),
            );
        }
        if self.0.iter().any(|(run, _)| run.summary.passes != first.summary.passes) {
            gaps.push("each pair is compared on the first passes, as many as both have".to_owned());
        }
        for (RunReport { summary, record, .. }, name) in &self.0 {
            let (unscored, regraded) = (summary.unscored, summary.regraded());
            if unscored > 0 {
                gaps.push(format!(
                    "{name}: {unscored} of {} trials are unscored, and count as not passed",
                    summary.single_shot.total
                ));
            }
            if let Some(source) = record.ibb_local.as_ref().and_then(|own| own.selection.failed_in.as_ref()) {
                gaps.push(format!(
                    "{name} has only cases that failed in {source}, so against that run it can gain by chance and cannot lose"
                ));
            }
            if regraded > 0 {
                gaps.push(format!(
                    "{name}: `grade` has changed {regraded} scores, perhaps with another suite"
                ));
            }
        }
        gaps
    }
}
