//! The check that every judge takes before it scores, and the memory of its outcome.

use std::path::PathBuf;
use std::sync::OnceLock;

use anyhow::{Result, anyhow};
use ibb_benchmark::judge::{Probe, ProbeSet, ProbeVerdict};
use ibb_engine::replicas::{Dialogue, Group};
use ibb_engine::{Completion, Request};
use ibb_files::input::{WRITTEN_BYTES, read_text};
use ibb_files::{Role, atomic};
use ibb_results::record::{Fitness, Identity, JudgeTrace, PhaseUsage, RunRecord};

use super::judge::{Asked, Judge};
use super::plan::JudgePlan;
use super::provenance::score_identity;
use crate::models::{ModelHost, Phase, UsageSink};

/// A judge's fitness, and what it cost this command to learn it.
pub struct FitnessCheck {
    pub fitness: Fitness,
    pub usage: PhaseUsage,
    /// Why the judge could not answer, if that was so for most of the transcripts.
    pub fault: Option<anyhow::Error>,
}

/// A digest of the judge, its prompt, its settings and the check's transcripts.
pub fn fingerprint(plan: &JudgePlan) -> String {
    let identity = score_identity(&plan.judge, &plan.deployment.model);
    Identity::chain(Some(&identity), &ProbeSet::Check.fingerprint())
}

fn note_path(fingerprint: &str) -> PathBuf {
    ibb_hub::own_dir().join("judge-checks-v1").join(format!("{fingerprint}.json"))
}

/// An outcome that hangs on missing answers may be the machine's doing, and is not kept.
fn is_lasting(fitness: &Fitness) -> bool {
    fitness.fit || fitness.unanswered == 0
}

pub fn remember(fitness: &Fitness) {
    let fingerprint = fitness.fingerprint.as_ref().filter(|_| is_lasting(fitness));
    if let Some((fingerprint, text)) = fingerprint.zip(serde_json::to_vec(fitness).ok()) {
        // A cache that cannot be written to only costs time.
        atomic::write_shared(&note_path(fingerprint), &text).ok();
    }
}

/// The outcome from the cache, or else from the record of a run that this judge has been checked for.
pub fn recall<'r>(
    judge: &JudgePlan,
    records: impl IntoIterator<Item = &'r RunRecord>,
) -> Option<FitnessCheck> {
    let fingerprint = fingerprint(judge);
    let note = read_text(&note_path(&fingerprint), WRITTEN_BYTES).ok();
    let noted = note.and_then(|text| serde_json::from_str(&text).ok());
    let mut known =
        noted.into_iter().chain(records.into_iter().filter_map(|record| record.fitness().cloned()));
    let fitness = known
        .find(|known: &Fitness| known.fingerprint.as_ref() == Some(&fingerprint) && is_lasting(known))?;
    Some(FitnessCheck { fitness, usage: PhaseUsage::default(), fault: None })
}

pub fn measure(host: &mut ModelHost, judge: &JudgePlan) -> Result<FitnessCheck> {
    let (mut usage, mut fault) = (PhaseUsage::default(), None);
    let probes = ProbeSet::Check.probes();
    let parts = probes.split_at(probes.partition_point(|probe| probe.played_by.is_none()));
    let fitness = Fitness::measure(parts.into(), fingerprint(judge), |round| {
        let mut add_usage = |step| {
            usage = usage + step;
            Ok(())
        };
        let mut is_right = |(probe, verdict): (&Probe, Result<ProbeVerdict>)| {
            verdict
                .map(|verdict| verdict.passed == probe.should_pass)
                .map_err(|cause| fault = Some(cause))
                .ok()
        };
        let verdicts = ask(host, judge, round, &mut add_usage)?;
        anyhow::Ok(round.iter().zip(verdicts).map(&mut is_right).collect())
    })?;
    remember(&fitness);
    let fault = fault.filter(|_| 2 * fitness.unanswered > fitness.total);
    Ok(FitnessCheck { fitness, usage, fault })
}

impl FitnessCheck {
    /// Fails for a judge that could not answer, since the trials would fare no better.
    pub fn answered(self) -> Result<Self> {
        match self.fault {
            Some(fault) => Err(fault.context("the judge could not answer the transcripts of its check")),
            None => Ok(self),
        }
    }

    pub fn warn_if_unfit(&self, name: &str) {
        if !self.fitness.fit {
            log::warn!("{name} is unfit to judge: it was {}.", self.fitness.mistakes());
        }
    }

    /// Writes the outcome into `record`. The cost goes only to the first record that this is called with.
    pub fn enter(&mut self, record: &mut RunRecord) {
        let own = record.ibb_local_mut();
        own.judge_probes = Some(self.fitness.clone());
        own.throughput.judge = own.throughput.judge + std::mem::take(&mut self.usage);
    }
}

/// Puts each probe to the judge, and returns its verdicts in the same order.
pub fn ask(
    host: &mut ModelHost,
    JudgePlan { judge, deployment }: &JudgePlan,
    probes: &[Probe],
    add_usage: UsageSink,
) -> Result<Vec<Result<ProbeVerdict>>> {
    let verdicts = Vec::from_iter(probes.iter().map(|_| OnceLock::new()));
    let trials = Vec::from_iter(probes.iter().zip(&verdicts));
    // The endings of one conversation share most of their prompt.
    let groups = trials.chunk_by(|(a, _), (b, _)| a.scene == b.scene);
    let groups = groups.map(|endings| Group { trials: endings.to_vec(), expected_requests: 1 }).collect();
    let open = |(probe, verdict)| Ok(ProbeDialogue { judge, probe, verdict, asked: None });
    // A judge that cannot answer is unfit, which is no reason to stop.
    let phase = Phase { role: Role::Judge, label: "Checking the judge", finished_earlier: probes.len() };
    host.generate(deployment, phase, groups, open, add_usage)?;
    let taken =
        |verdict: OnceLock<_>| verdict.into_inner().unwrap_or_else(|| Err(anyhow!("it was never asked")));
    Ok(verdicts.into_iter().map(taken).collect())
}

/// Tries the judge on a transcript whose verdict is known.
struct ProbeDialogue<'a> {
    judge: &'a Judge,
    probe: &'a Probe,
    /// Takes what the judge made of the probe, or why that is not known.
    verdict: &'a OnceLock<Result<ProbeVerdict>>,
    asked: Option<Asked>,
}

impl Dialogue for ProbeDialogue<'_> {
    fn advance(&mut self, answer: Option<Completion>) -> Result<Option<Request>> {
        let Some((asked, answer)) = self.asked.take().zip(answer) else {
            let (request, asked) = self.judge.ask_probe(self.probe)?;
            self.asked = Some(asked);
            return Ok(Some(request));
        };
        let answer = self.judge.read(&asked, answer, &mut JudgeTrace::default());
        self.verdict.get_or_init(|| answer.and_then(|answer| self.probe.read(&answer)));
        Ok(None)
    }
}
