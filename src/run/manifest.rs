//! `run.json`: what was run and how, and what an earlier start of the run still contributes.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use super::command::command;
use super::play::Assignment;
use super::shard::Shard;
use crate::digest::sha256_hex;
use crate::engine::Usage;
use crate::metrics::Agreement;
use crate::pyjson::{self, Value, dumps, str_of};
use crate::store;
use crate::suite::Entry;

/// Summed over every start of the run; the judge's, over those with the present judge.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Throughput {
    pub candidate: Usage,
    pub judge: Usage,
}

impl Throughput {
    pub fn of_run(meta: &Value) -> Self {
        pyjson::from_value(&meta["ibb_local"]["throughput"]).unwrap_or_default()
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ProbeResult {
    pub right: usize,
    pub total: usize,
}

impl ProbeResult {
    pub fn of_run(meta: &Value) -> Option<Self> {
        pyjson::from_value(&meta["ibb_local"]["judge_probes"]).ok()
    }
}

fn chain(earlier: &str, settings: &Value) -> String {
    sha256_hex(format!("{earlier}|{}", dumps(settings)).as_bytes())[..16].to_owned()
}

/// It does not depend on the other cases of the run.
pub fn play_fingerprint(case: &Entry, play_settings: &Value) -> String {
    chain(&case.fingerprint, play_settings)
}

fn change(key: &str, old: &Value, new: &Value) -> String {
    format!("\n  {key}: was {}, now {}", dumps(old), dumps(new))
}

/// A line for each setting that differs. Some are recorded only when they are used.
pub fn changes(old: &Value, new: &Value) -> String {
    let keys = new.entries().chain(old.entries().filter(|(key, _)| new.get(key).is_none()));
    let changed = keys.map(|(key, _)| key.as_str()).filter(|&key| old[key] != new[key]);
    changed.map(|key| change(key, &old[key], &new[key])).collect()
}

/// `ours` is what `run.json` has under `ibb_local`.
pub fn score_fingerprint(play_fingerprint: &str, ours: &Value) -> String {
    chain(play_fingerprint, &ours["score"])
}

fn names_judge(ours: &Value) -> bool {
    ours["arguments"]["judge"].members().iter().any(|word| *word == "--judge")
}

pub struct Manifest {
    /// The reference harness's keys.
    common: Value,
    /// What goes under `ibb_local`, with the settings that decide transcripts under `play` and
    /// those that decide scores under `score`.
    ours: Value,
    pub throughput: Throughput,
    pub judge_probes: Option<ProbeResult>,
    /// With the scores of the run that this one rejudges.
    pub agreement: Option<Agreement>,
}

impl Manifest {
    pub fn new(common: Value, ours: Value) -> Self {
        Self { common, ours, throughput: Throughput::default(), judge_probes: None, agreement: None }
    }

    /// A case's passes are neighbours, so they are played together and share its prompt.
    pub fn assignments(&self, cases: &[Arc<Entry>]) -> Vec<Assignment> {
        let passes_of = |case: &Arc<Entry>| {
            let (case, play) = (case.clone(), play_fingerprint(case, &self.ours["play"]));
            (1..=self.passes()).map(move |pass| self.assignment(case.clone(), pass, play.clone()))
        };
        cases.iter().flat_map(passes_of).collect()
    }

    pub fn assignment(&self, case: Arc<Entry>, pass: usize, play_fingerprint: String) -> Assignment {
        Assignment {
            case,
            pass,
            score_fingerprint: score_fingerprint(&play_fingerprint, &self.ours),
            play_fingerprint,
        }
    }

    pub fn passes(&self) -> usize {
        store::passes(&self.common)
    }

    pub fn is_verdict_only(&self) -> bool {
        self.ours["verdict_only"].is_truthy()
    }

    /// Takes over from an earlier start in `run`, unless it was another shard or was played another way.
    pub fn resume(&mut self, run: &Path) -> Result<()> {
        let Some(earlier) = store::read_meta(run)? else { return Ok(()) };
        let (path, theirs) = (run.display(), &earlier["ibb_local"]);
        let remedy = "choose another --run-id, or add --fresh to move the old run aside";
        ensure!(theirs["play"].is_truthy(), "{path} holds a run of another program; {remedy}");

        // The cases of the earlier shard would drop out of run.json, and so out of every figure.
        let [old_shard, new_shard] = [&earlier, &self.to_value()].map(|meta| {
            Shard::of_run(meta).map_or("an unsharded run".to_owned(), |shard| format!("shard {shard}"))
        });
        ensure!(
            old_shard == new_shard,
            "{path} holds {old_shard}, and this is {new_shard}; each needs its own folder, so {remedy}"
        );

        let mut changes = changes(&theirs["play"], &self.ours["play"]);
        let (old_model, new_model) = (&earlier["candidate_model"], &self.common["candidate_model"]);
        if !changes.is_empty() && old_model != new_model {
            changes.insert_str(0, &change("model", old_model, new_model));
        }
        let revision = &theirs["candidate_revision"];
        if !changes.is_empty() && old_model == new_model && *revision != self.ours["candidate_revision"] {
            changes += &format!(
                "\nThe model has changed on the Hub. For the revision that was played, give: --model {} --run-id {}",
                str_of(&theirs["arguments"]["play"].members().get(1).cloned().unwrap_or_default()),
                str_of(&earlier["run_id"])
            );
        }
        ensure!(
            changes.is_empty(),
            "{path} was played with other settings; repeat those, {remedy}:{changes}"
        );

        self.throughput = Throughput::of_run(&earlier);
        if theirs["score"] == self.ours["score"] {
            self.judge_probes = ProbeResult::of_run(&earlier);
        } else {
            self.throughput.judge = Usage::default();
            let (old, new) = (dumps(&earlier["judge_model"]), dumps(&self.common["judge_model"]));
            // A forgotten flag must not cost a strong judge's scores.
            ensure!(
                names_judge(&self.ours) || !names_judge(theirs) || theirs["self_judged"].is_truthy(),
                "{path} was judged by {old}, and this command names no judge; give that one as --judge to resume, or another to score the run again"
            );
            let changes = self::changes(&theirs["score"], &self.ours["score"]);
            tell!(
                "The judge or its settings have changed (was {old}, now {new}): the transcripts are kept and scored again.{changes}"
            );
        }
        Ok(())
    }

    /// A start that plays nothing must not claim an earlier one's trials for its own machine and time.
    pub fn keep_players_of(&mut self, earlier: &Value) {
        let theirs = &earlier["ibb_local"];
        for key in ["backend", "devices", "exact", "threads", "concurrency", "kv_budget_bytes"] {
            theirs.get(key).into_iter().for_each(|value| self.ours.set(key, value));
        }
        let mut arguments = self.ours["arguments"].clone();
        arguments.set("machine", &theirs["arguments"]["machine"]);
        self.ours.set("arguments", arguments);
        self.common.set("started_at", &earlier["started_at"]);
    }

    pub fn to_value(&self) -> Value {
        let (mut meta, mut ours) = (self.common.clone(), self.ours.clone());
        ours.set("command", command(&ours));
        if let Some(agreement) = &self.agreement {
            ours.set("agreement", pyjson::to_value(agreement));
        }
        ours.set("judge_probes", pyjson::to_value(&self.judge_probes));
        ours.set("throughput", pyjson::to_value(&self.throughput));
        meta.set("ibb_local", ours);
        meta
    }
}
