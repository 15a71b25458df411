//! A run's summary and reports, from its folder alone: they need neither a model nor the suite.

use std::path::Path;

use anyhow::{Context, Result};

use super::manifest::{ProbeResult, Throughput};
use super::now;
use super::play::CONTEXT_ERROR;
use super::shard::Shard;
use super::trace::Tally;
use super::warnings::Warnings;
use crate::engine::Usage;
use crate::metrics;
use crate::pyjson::{self, Value, object, str_of};
use crate::report::{self, Scope, Subject};
use crate::status_line::duration_text;
use crate::store::{self, RunFolder};

pub struct Outcome {
    pub subject: Subject,
    /// `summary.json`.
    pub summary: Value,
}

/// Writes the summary and the reports, from what is in the folder.
pub fn conclude(folder: &RunFolder) -> Result<Outcome> {
    let meta =
        folder.read_meta()?.with_context(|| format!("{} has lost its run.json", folder.path().display()))?;
    let outcome = Outcome::read(folder.path(), &meta);
    folder.write_reports(&outcome.subject.outline().markdown(), &outcome.subject.html(), &outcome.summary)?;
    Ok(outcome)
}

impl Outcome {
    /// Of the folder `run`, whose `run.json` is `meta`. Changes nothing.
    pub fn read(run: &Path, meta: &Value) -> Self {
        let trials = store::trial_keys(meta).filter_map(|key| store::read_played(run, key));
        let overflows =
            store::read_errors(run, meta).iter().filter(|error| error.kind == CONTEXT_ERROR).count();
        let tally = Tally::count(trials, meta["max_tokens"].as_usize().unwrap_or(usize::MAX), overflows);
        let (context, probes) = (context(meta, &tally), ProbeResult::of_run(meta));
        let figures = metrics::summarize(run, meta);
        let mut summary = figures.to_value();
        summary.set(
            "ibb_local",
            object! {
                "format_version" => store::FORMAT_VERSION,
                "scope" => context.scope.name(),
                "gates_only" => pyjson::to_value(&figures.gates_only),
                "intervals" => pyjson::to_value(&figures.intervals),
                "judge_probes" => pyjson::to_value(&probes),
                "unreliable_judge" => probes.is_some_and(|probes| probes.right < probes.total),
                "counts" => pyjson::to_value(&tally),
                "agreement" => pyjson::to_value(&context.agreement),
                "notices" => context.notices.clone(),
                "throughput" => pyjson::to_value(&Throughput::of_run(meta)),
            },
        );
        Self { subject: Subject { folder: run.to_owned(), summary: figures, context, suite: None }, summary }
    }
}

fn context(meta: &Value, tally: &Tally) -> report::Context {
    let (suite, throughput) = (&meta["ibb_local"]["suite"], Throughput::of_run(meta));
    let shard = Shard::of_run(meta).map(|shard| {
        format!("This is shard {shard}. `ibb-local merge` joins the shards into the whole run.")
    });
    let phases = [("Candidate", throughput.candidate), ("Judge", throughput.judge)].into_iter();
    report::Context {
        scope: Scope::named(&str_of(&suite["scope"]), suite["n_cases"].as_usize().unwrap_or(0)),
        self_judged: meta["ibb_local"]["self_judged"].is_truthy(),
        judge_probes: ProbeResult::of_run(meta).map(|probes| (probes.right, probes.total)),
        notices: shard.into_iter().chain(Warnings::of_run(meta).sentences()).chain(tally.notices()).collect(),
        throughput: phases
            .filter(|(_, usage)| usage.prompt_tokens > 0)
            .map(|(label, usage)| (label, usage_text(usage)))
            .collect(),
        agreement: pyjson::from_value(&meta["ibb_local"]["agreement"]).ok(),
        generated_at: now(),
    }
}

fn usage_text(usage: Usage) -> String {
    format!(
        "{}; {} prompt tokens, {:.0}% from cache; {} generated; {:.0} tokens/s",
        duration_text(usage.seconds),
        usage.prompt_tokens,
        100.0 * usage.cache_share(),
        usage.generated_tokens,
        usage.tokens_per_second()
    )
}
