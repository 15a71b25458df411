//! Whether runs can be compared, and what differs between them besides the candidate.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use indexmap::IndexMap;

use super::Subject;
use crate::pyjson::dumps;

/// What should be equal in runs that are compared: a label, and its path in `run.json`.
const SETTINGS: [(&str, &[&str]); 22] = [
    ("passes", &["passes"]),
    ("temperature", &["temperature"]),
    ("top_p", &["top_p"]),
    ("max_tokens", &["max_tokens"]),
    ("harness_hash", &["harness_hash"]),
    ("candidate_extra_body", &["candidate_extra_body"]),
    ("judge_extra_body", &["judge_extra_body"]),
    ("top_k", &["ibb_local", "play", "top_k"]),
    ("number format", &["ibb_local", "play", "number_format"]),
    ("template arguments", &["ibb_local", "play", "template_arguments"]),
    ("tool format", &["ibb_local", "play", "tool_format"]),
    ("context", &["ibb_local", "play", "context"]),
    ("arithmetic", &["ibb_local", "play", "arithmetic_version"]),
    ("backend", &["ibb_local", "backend"]),
    ("rules of play", &["ibb_local", "play", "rules_version"]),
    ("judge's weights", &["ibb_local", "score", "weights_sha256"]),
    ("judge's number format", &["ibb_local", "score", "number_format"]),
    ("judge's template", &["ibb_local", "score", "template_sha256"]),
    ("judge's template arguments", &["ibb_local", "score", "template_arguments"]),
    ("judge's prompt", &["ibb_local", "score", "prompt_sha256"]),
    ("judge's reasoning tokens", &["ibb_local", "score", "reasoning_tokens"]),
    ("rules of scoring", &["ibb_local", "score", "rules_version"]),
];

struct Runs<'a>(Vec<(&'a Subject, &'a str)>);

/// Returns the warnings.
pub(super) fn check(runs: &[Subject], names: &[String], allows_other_suites: bool) -> Result<Vec<String>> {
    let all_have = |section: &str, key: &str| {
        runs.iter().all(|run| run.summary.meta["ibb_local"][section][key].is_truthy())
    };
    // Our hashes are of the parsed content, and the reference's of the files' bytes.
    let suite: &[&str] = if all_have("suite", "fingerprint") {
        &["ibb_local", "suite", "fingerprint"]
    } else {
        &["case_bank_hash"]
    };
    let prompt: &[&str] = if all_have("play", "prompt_sha256") {
        &["ibb_local", "play", "prompt_sha256"]
    } else {
        &["prompt_hash"]
    };
    let knows_judges_weights = all_have("score", "weights_sha256");

    let runs = Runs(runs.iter().zip(names.iter().map(String::as_str)).collect());
    let other_suites = runs.difference("suite", suite);
    ensure!(
        other_suites.is_none() || allows_other_suites,
        "these runs are of different suites, so equal case ids need not be equal cases; run them on one suite, \
         or add --allow-different-suites\n  {}",
        other_suites.unwrap_or_default()
    );
    // One judge can go by several names.
    let may_be_other_judges =
        !knows_judges_weights || runs.difference("", &["ibb_local", "score", "weights_sha256"]).is_some();
    let other_judges = runs.difference("judge_model", &["judge_model"]).filter(|_| may_be_other_judges);
    let settings = [("system prompt", prompt)].into_iter().chain(SETTINGS);
    let differences = settings.filter_map(|(label, path)| runs.difference(label, path));
    Ok(other_suites.into_iter().chain(other_judges).chain(differences).chain(runs.gaps()).collect())
}

impl<'a> Runs<'a> {
    /// Among the runs that record the setting.
    fn difference(&self, label: &str, path: &[&str]) -> Option<String> {
        let (key, parents) = path.split_last()?;
        let mut by_value: IndexMap<String, Vec<&str>> = IndexMap::new();
        for (run, name) in &self.0 {
            let holder = parents.iter().fold(&run.summary.meta, |value, &key| &value[key]);
            if holder.is_truthy() {
                let value = dumps(&holder[key]);
                by_value
                    .entry(if value == "null" { "unset".to_owned() } else { value })
                    .or_default()
                    .push(name);
            }
        }
        let is_hash = key.ends_with("sha256") || *key == "fingerprint";
        let group = |(value, names): (&String, &Vec<&str>)| match is_hash {
            true => format!("{:.12} in {}", value.trim_start_matches(['[', '"']), names.join(", ")),
            false => format!("{value} in {}", names.join(", ")),
        };
        (by_value.len() > 1)
            .then(|| format!("{label} differs: {}", Vec::from_iter(by_value.iter().map(group)).join("; ")))
    }

    fn gaps(&self) -> Vec<String> {
        let ids = |run: &'a Subject| run.summary.cases.iter().map(|case| &case.id).collect::<HashSet<_>>();
        let (first, mut gaps) = (self.0[0].0, Vec::new());
        if self.0.iter().any(|(run, _)| ids(run) != ids(first)) {
            gaps.push(
                "the runs have different cases; each pair is compared on those that it shares".to_owned(),
            );
        }
        if self.0.iter().any(|(run, _)| run.summary.passes != first.summary.passes) {
            gaps.push("each pair is compared on the first passes, as many as both have".to_owned());
        }
        for (Subject { summary, .. }, name) in &self.0 {
            let (unscored, regraded) = (summary.unscored, summary.regraded());
            if unscored > 0 {
                gaps.push(format!(
                    "{name}: {unscored} of {} trials are unscored, and count as not passed",
                    summary.single_shot.total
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
