//! Whether shards are of one run, and each is there once.

use indexmap::{IndexMap, IndexSet};

use super::part::{Part, listed, names};
use crate::pyjson::{Value, dumps};
use crate::run::shard::Shard;

/// Labels, and the paths in `run.json` of what must be equal besides `play` and `score`.
const SHARED: [(&str, &[&str]); 6] = [
    ("number of shards", &["ibb_local", "shard", "count"]),
    ("passes", &["passes"]),
    ("suite fingerprint", &["ibb_local", "suite", "fingerprint"]),
    ("--only", &["ibb_local", "selection", "only"]),
    ("--limit", &["ibb_local", "selection", "limit"]),
    ("--verdict-only", &["ibb_local", "verdict_only"]),
];

/// A line for each setting that differs. Names and paths may: machines keep files in different places.
pub fn differences(parts: &[Part]) -> Vec<String> {
    let mut lines: Vec<_> =
        SHARED.iter().filter_map(|(label, path)| difference(parts, label, path)).collect();
    for (section, prefix, label, model) in
        [("play", "", "model", "candidate_model"), ("score", "judge's ", "judge", "judge_model")]
    {
        let entries = parts.iter().flat_map(|part| part.meta()["ibb_local"][section].entries());
        let keys: IndexSet<_> = entries.map(|(key, _)| key).collect();
        let differing: Vec<_> = keys
            .into_iter()
            .filter_map(|key| difference(parts, &format!("{prefix}{key}"), &["ibb_local", section, key]))
            .collect();
        if !differing.is_empty() {
            lines.extend(difference(parts, label, &[model]).into_iter().chain(differing));
        }
    }
    if lines.is_empty() {
        // Equal cases under other file names are found in another order, and so dealt differently.
        let label = "order of the case files";
        lines.extend(difference(parts, label, &["ibb_local", "shard", "case_ids_sha256"]));
    }
    lines
}

fn difference(parts: &[Part], label: &str, path: &[&str]) -> Option<String> {
    let mut by_value: IndexMap<String, Vec<&Part>> = IndexMap::new();
    for part in parts {
        let value: &Value = path.iter().fold(part.meta(), |value, &key| &value[key]);
        by_value.entry(dumps(value)).or_default().push(part);
    }
    let groups: Vec<_> =
        by_value.iter().map(|(value, parts)| format!("{value} in {}", names(parts))).collect();
    (groups.len() > 1).then(|| format!("{label}: {}", groups.join("; ")))
}

/// The parts must agree on the number of shards.
pub fn overlaps_and_gaps(parts: &[Part]) -> Vec<String> {
    let count = parts.first().map_or(0, |part| part.record.shard.count);
    let (mut lines, mut missing) = (Vec::new(), Vec::new());
    for shard in (1..=count).map(|index| Shard { index, count }) {
        let holders: Vec<_> = parts.iter().filter(|part| part.record.shard == shard).collect();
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
