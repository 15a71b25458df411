//! The cases and the `run.json` of the whole run, from those of all its shards, in their order.

use anyhow::{Result, ensure};
use indexmap::IndexSet;

use super::part::{Part, names};
use crate::pyjson::{self, Value};
use crate::run::command::command;
use crate::run::manifest::{ProbeResult, Throughput};
use crate::run::shard;
use crate::run::warnings::Warnings;

/// Each case's id and its shard, in the order of the unsharded run.
pub fn cases(parts: &[Part]) -> Result<Vec<(&str, &Part)>> {
    let hands = parts.iter().map(|part| {
        part.meta()["case_ids"].members().iter().filter_map(Value::as_str).map(|id| (id, part)).collect()
    });
    let cases = shard::gather(hands.collect());
    let digest = shard::case_ids_digest(cases.iter().map(|&(id, _)| id));
    ensure!(
        parts.iter().all(|part| part.record.case_ids_sha256 == digest),
        "the case_ids in the run.json of {} are not those that were dealt out; repeat each shard's run to mend them",
        names(&Vec::from_iter(parts))
    );
    Ok(cases)
}

/// What may differ between shards and cannot be added up, such as paths and threads, is the first's.
pub fn meta(parts: &[Part], cases: &[(&str, &Part)], run_id: &str) -> Value {
    let mut meta = parts[0].meta().clone();
    let labels = |&(id, part): &(&str, &Part)| (id.to_owned(), part.meta()["case_meta"][id].clone());
    meta.set("run_id", run_id);
    meta.set("n_cases", cases.len());
    meta.set("case_ids", cases.iter().map(|&(id, _)| id).collect::<Value>());
    meta.set("case_meta", Value::Object(cases.iter().map(labels).collect()));
    meta.set("started_at", parts.iter().filter_map(|part| part.meta()["started_at"].as_str()).min());
    meta.set("ibb_local", own_keys(parts));
    meta
}

fn own_keys(parts: &[Part]) -> Value {
    let (first, metas) = (&parts[0], || parts.iter().map(Part::meta));
    let mut ours = first.meta()["ibb_local"].clone();
    let mut suite = ours["suite"].clone();
    suite.set("scope", &first.record.merged_scope);
    let mut warnings = Warnings::of_run(first.meta());
    warnings.oversized_cases = metas().map(|meta| Warnings::of_run(meta).oversized_cases).sum();
    warnings.fall_backs = metas()
        .flat_map(|meta| Warnings::of_run(meta).fall_backs)
        .collect::<IndexSet<_>>()
        .into_iter()
        .collect();
    // One judge may answer differently on another backend, and is only as reliable as on its worst.
    let probes = metas().filter_map(ProbeResult::of_run).min_by_key(|probes| probes.right);
    let throughput = metas().map(Throughput::of_run).fold(Throughput::default(), |sum, one| Throughput {
        candidate: sum.candidate + one.candidate,
        judge: sum.judge + one.judge,
    });
    ours.set("suite", suite);
    ours.set("shard", Value::Null);
    if ours.get("command").is_some() {
        ours.set("command", command(&ours));
    }
    ours.set("warnings", pyjson::to_value(&warnings));
    ours.set("judge_probes", pyjson::to_value(&probes));
    ours.set("throughput", pyjson::to_value(&throughput));
    ours
}
