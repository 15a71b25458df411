//! Whether shards are of one run, and each is there once.

use indexmap::{IndexMap, IndexSet};
use serde_json::{Value, json};

use super::part::{Part, listed, names};
use crate::record::{Identity, Shard};

/// A line for each setting that differs. Names and paths may: machines keep files in different places.
pub fn differences(parts: &[Part]) -> Vec<String> {
    let shared = [
        difference(parts, "number of shards", |part| json!(part.shard.shard.count)),
        difference(parts, "passes", |part| json!(part.record().passes)),
        difference(parts, "suite fingerprint", |part| json!(part.ibb_local.suite.fingerprint)),
        difference(parts, "--only", |part| json!(part.ibb_local.selection.only)),
        difference(parts, "--domain", |part| json!(part.ibb_local.selection.domains)),
        difference(parts, "--axis", |part| json!(part.ibb_local.selection.axes)),
        difference(parts, "--limit", |part| json!(part.ibb_local.selection.limit)),
        difference(parts, "--verdict-only", |part| json!(part.ibb_local.verdict_only)),
    ];
    let mut lines = Vec::from_iter(shared.into_iter().flatten());
    let of_play = of_identities(parts, "", |part| Some(&part.ibb_local.play));
    if !of_play.is_empty() {
        lines.extend(difference(parts, "model", |part| json!(part.record().candidate_model)));
        lines.extend(of_play);
    }
    let of_judge = of_identities(parts, "judge's ", |part| part.ibb_local.score.as_ref());
    if !of_judge.is_empty() {
        lines.extend(difference(parts, "judge", |part| json!(part.record().judge_model)));
        // Against a shard without a judge, every key differs.
        lines
            .extend(of_judge.into_iter().filter(|_| parts.iter().all(|part| part.ibb_local.score.is_some())));
    }
    if lines.is_empty() {
        // Equal cases under other file names are found in another order, and so go to other shards.
        lines.extend(difference(parts, "order of the case files", |part| json!(part.shard.case_ids_sha256)));
    }
    lines
}

fn of_identities(parts: &[Part], prefix: &str, identity: fn(&Part) -> Option<&Identity>) -> Vec<String> {
    let keys: IndexSet<_> = parts.iter().filter_map(identity).flat_map(Identity::keys).collect();
    let of_key = |key: &str| {
        let value =
            |part: &Part| identity(part).map(|identity| identity.get(key).clone()).unwrap_or_default();
        difference(parts, &format!("{prefix}{key}"), value)
    };
    keys.into_iter().filter_map(of_key).collect()
}

fn difference(parts: &[Part], label: &str, setting: impl Fn(&Part) -> Value) -> Option<String> {
    let mut by_value: IndexMap<String, Vec<&Part>> = IndexMap::new();
    for part in parts {
        by_value.entry(setting(part).to_string()).or_default().push(part);
    }
    let groups: Vec<_> =
        by_value.iter().map(|(value, parts)| format!("{value} in {}", names(parts))).collect();
    (groups.len() > 1).then(|| format!("{label}: {}", groups.join("; ")))
}

/// Names the shards that are given twice or not at all. The parts must agree on the number of shards.
pub fn overlaps_and_gaps(parts: &[Part]) -> Vec<String> {
    let count = parts.first().map_or(0, |part| part.shard.shard.count);
    let (mut lines, mut missing) = (Vec::new(), Vec::new());
    for shard in (1..=count).map(|index| Shard { index, count }) {
        let holders: Vec<_> = parts.iter().filter(|part| part.shard.shard == shard).collect();
        match holders.len() {
            0 => missing.push(shard.to_string()),
            1 => {}
            _ => lines.push(format!("{} overlap: each is shard {shard}; name only one", names(&holders))),
        }
    }
    if !missing.is_empty() {
        lines
            .push(format!("missing: shard {}; run each with --shard, and name all {count}", listed(missing)));
    }
    lines
}
