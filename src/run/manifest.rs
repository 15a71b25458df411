//! `run.json`: what was run and how, and what an earlier start of the run still contributes.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::engine::Usage;
use crate::pyjson::{self, Value, dumps};
use crate::store::RunFolder;
use crate::suite::sha256_hex;

/// Summed over every start of the run; the judge's, over those with the present judge.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Throughput {
    pub candidate: Usage,
    pub judge: Usage,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct ProbeResult {
    pub right: usize,
    pub total: usize,
}

pub struct Manifest {
    /// The reference harness's keys.
    common: Value,
    /// What goes under `ibb_local`, with the settings that decide transcripts under `play` and
    /// those that decide scores under `score`.
    ours: Value,
    pub throughput: Throughput,
    pub judge_probes: Option<ProbeResult>,
}

impl Manifest {
    pub fn new(common: Value, ours: Value) -> Self {
        Self { common, ours, throughput: Throughput::default(), judge_probes: None }
    }

    /// A trial's play and score fingerprints. They do not depend on the other cases of the run.
    pub fn fingerprints(&self, case_fingerprint: &str) -> (String, String) {
        let chain = |earlier: &str, key: &str| {
            sha256_hex(format!("{earlier}|{}", dumps(&self.ours[key])).as_bytes())[..16].to_owned()
        };
        let play = chain(case_fingerprint, "play");
        let score = chain(&play, "score");
        (play, score)
    }

    /// Takes over from an earlier start, unless its transcripts were played another way.
    pub fn resume(&mut self, folder: &RunFolder) -> Result<()> {
        let Some(earlier) = folder.read_meta()? else { return Ok(()) };
        let (path, theirs) = (folder.path().display(), &earlier["ibb_local"]);
        let remedy = "choose another --run-id, or add --fresh to move the old run aside";
        ensure!(theirs["play"].is_truthy(), "{path} holds a run of another program; {remedy}");

        let change = |key: &str, old: &Value, new: &Value| {
            format!("\n  {key}: was {}, now {}", dumps(old), dumps(new))
        };
        let changed = self.ours["play"].entries().filter(|(key, new)| theirs["play"][key.as_str()] != **new);
        let mut changes: String =
            changed.map(|(key, new)| change(key, &theirs["play"][key.as_str()], new)).collect();
        let (old_model, new_model) = (&earlier["candidate_model"], &self.common["candidate_model"]);
        if !changes.is_empty() && old_model != new_model {
            changes.insert_str(0, &change("model", old_model, new_model));
        }
        ensure!(
            changes.is_empty(),
            "{path} was played with other settings; repeat those, {remedy}:{changes}"
        );

        self.throughput = pyjson::from_value(&theirs["throughput"]).unwrap_or_default();
        if theirs["score"] == self.ours["score"] {
            self.judge_probes = pyjson::from_value(&theirs["judge_probes"]).ok();
        } else {
            self.throughput.judge = Usage::default();
            let (old, new) = (dumps(&earlier["judge_model"]), dumps(&self.common["judge_model"]));
            eprintln!(
                "The judge or its settings have changed (was {old}, now {new}): the transcripts are kept and scored again."
            );
        }
        Ok(())
    }

    pub fn to_value(&self) -> Value {
        let (mut meta, mut ours) = (self.common.clone(), self.ours.clone());
        ours.set("judge_probes", pyjson::to_value(&self.judge_probes));
        ours.set("throughput", pyjson::to_value(&self.throughput));
        meta.set("ibb_local", ours);
        meta
    }
}
