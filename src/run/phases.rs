//! The order of the work: try the judge, play, score. One model is in memory at a time.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::sync::atomic::AtomicUsize;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rayon::prelude::*;
use serde_json::json;

use super::machine::Replica;
use super::manifest::{Manifest, ProbeResult};
use super::play::{Assignment, Play};
use super::preflight::Setup;
use super::progress::Progress;
use super::score::{Probing, Scoring};
use super::worker::{self, Dialogue, Ended, Group, Observer};
use crate::engine::{Completion, Request, Usage};
use crate::judge;
use crate::store::{Played, RunFolder};

/// How much of the throughput figures a killed run can lose.
const SAVE_PERIOD: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Candidate,
    Judge,
}

pub struct Phases<'a> {
    setup: &'a Setup<'a>,
    folder: &'a RunFolder,
    manifest: &'a mut Manifest,
    /// Without the replicas that have failed.
    loaded: Option<(Role, Vec<Replica>)>,
    request_log: Option<File>,
}

/// The stored trial, if it was played from the same case in the same way.
pub fn played(folder: &RunFolder, assignment: &Assignment) -> Option<Played> {
    folder.played(assignment.key()).filter(|played| played.play_fingerprint == assignment.play_fingerprint)
}

fn by_case<'a>(
    assignments: &[&'a Assignment],
    expected_requests: fn(&Assignment) -> usize,
) -> Vec<Group<&'a Assignment>> {
    assignments
        .par_chunk_by(|a, b| a.case.id == b.case.id)
        .map(|passes| Group { trials: passes.to_vec(), expected_requests: expected_requests(passes[0]) })
        .collect()
}

impl<'a> Phases<'a> {
    pub fn new(setup: &'a Setup<'a>, folder: &'a RunFolder, manifest: &'a mut Manifest) -> Result<Self> {
        let create =
            |path: &Path| File::create(path).with_context(|| format!("cannot write {}", path.display()));
        let request_log = setup.settings.request_log.as_deref().map(create).transpose()?;
        Ok(Self { setup, folder, manifest, loaded: None, request_log })
    }

    pub fn run(mut self, assignments: &[Assignment]) -> Result<()> {
        let (setup, folder, verdict_only) = (self.setup, self.folder, self.setup.settings.verdict_only);
        let (mut unplayed, mut unscored) = (Vec::new(), Vec::new());
        for assignment in assignments {
            let played = played(folder, assignment);
            if played.is_none() {
                unplayed.push(assignment);
            }
            // A trial that failed a gate has a score even without the judge's answer, but no quality figures.
            let is_judged = played.is_some_and(|Played { judge_trace, .. }| {
                !judge_trace["faults"].is_truthy() && (verdict_only || !judge_trace["skipped"].is_truthy())
            });
            if !is_judged
                || folder.score_fingerprint(assignment.key()).as_ref() != Some(&assignment.score_fingerprint)
            {
                // A stale score must not outlive the run.json that it belonged to.
                folder.discard_score(assignment.key())?;
                unscored.push(assignment);
            }
        }
        folder.discard_reports()?;
        folder.write_meta(&self.manifest.to_value())?;
        folder.reset_errors(setup.settings.passes)?;
        if unplayed.len() < assignments.len() {
            let total = assignments.len();
            eprintln!(
                "Resuming: of {total} trials, {} are played and {} scored.",
                total - unplayed.len(),
                total - unscored.len()
            );
        }

        if self.manifest.judge_probes.is_none() {
            self.try_judge()?;
        }
        let backend = setup.machine.backend_name();
        let play = |assignment| Ok(Play::new(&setup.candidate, folder, assignment, &backend));
        self.drive(Role::Candidate, "Playing", by_case(&unplayed, Assignment::expected_requests), play)?;

        unscored.retain(|assignment| played(folder, assignment).is_some());
        let score = |assignment| {
            let played = played(folder, assignment).with_context(|| {
                format!("a transcript of {} has gone from the run folder", assignment.case.id)
            })?;
            Ok(Scoring::new(&setup.examiner, folder, assignment, played.transcript, verdict_only))
        };
        self.drive(Role::Judge, "Judging", by_case(&unscored, |_| 1), score)
    }

    fn try_judge(&mut self) -> Result<()> {
        let (probes, right, examiner) = (judge::calibration(), AtomicUsize::new(0), &self.setup.examiner);
        let groups = probes.iter().copied().map(Group::of_one).collect();
        self.drive(Role::Judge, "Trying the judge", groups, |probe| {
            Ok(Probing::new(examiner, probe, &right))
        })?;
        let (right, total) = (right.into_inner(), probes.len());
        if right < total {
            eprintln!(
                "Warning: the judge got {right} of {total} plain probes right, and will be reported as unreliable."
            );
        }
        self.manifest.judge_probes = Some(ProbeResult { right, total });
        self.folder.write_meta(&self.manifest.to_value())
    }

    fn drive<T: Send, D: Dialogue>(
        &mut self,
        role: Role,
        label: &'static str,
        groups: Vec<Group<T>>,
        open: impl Fn(T) -> Result<D> + Sync,
    ) -> Result<()> {
        if groups.is_empty() {
            return Ok(());
        }
        let Setup { inputs, machine, for_candidate, for_judge, .. } = self.setup;
        let (participant, allocation) = match role {
            Role::Candidate => (&inputs.candidate, for_candidate),
            Role::Judge => (inputs.judge(), for_judge),
        };
        // The filter drops another model before this one is loaded.
        let mut replicas =
            match self.loaded.take().filter(|(loaded, _)| *loaded == role || inputs.is_self_judged()) {
                Some((_, replicas)) => replicas,
                None => machine
                    .replicas(&participant.model, allocation)
                    .with_context(|| format!("cannot load {}", participant.files.name))?,
            };
        let progress = Progress::new(label, groups.iter().map(|group| group.trials.len()).sum());
        let mut ledger = Ledger { phases: self, role, progress, saved_at: Instant::now() };
        worker::drive(&mut replicas, groups, open, allocation, &mut ledger)?;
        drop(ledger);
        self.loaded = Some((role, replicas));
        self.folder.write_meta(&self.manifest.to_value())
    }
}

/// Follows one phase: shows its progress and keeps its accounts.
struct Ledger<'a, 'b> {
    phases: &'a mut Phases<'b>,
    role: Role,
    progress: Progress,
    saved_at: Instant,
}

impl Ledger<'_, '_> {
    fn log(&mut self, conversation: usize, kind: &str, tokens: &[u32]) -> Result<()> {
        let Some(log) = &mut self.phases.request_log else { return Ok(()) };
        let role = if self.role == Role::Candidate { "candidate" } else { "judge" };
        let line = json!({ "format_version": 1, "role": role, "conversation": conversation, kind: tokens });
        log.write_all(format!("{line}\n").as_bytes()).context("cannot write the request log")
    }
}

impl Observer for Ledger<'_, '_> {
    fn requested(&mut self, request: &Request) -> Result<()> {
        self.log(request.conversation, "prompt", &request.prompt)
    }

    fn stepped(&mut self, completions: &[Completion], usage: Usage, ended: Ended) -> Result<()> {
        completions
            .iter()
            .try_for_each(|completion| self.log(completion.conversation, "reply", &completion.tokens))?;
        self.progress.update(usage, ended);
        let throughput = &mut self.phases.manifest.throughput;
        let account =
            if self.role == Role::Candidate { &mut throughput.candidate } else { &mut throughput.judge };
        *account = *account + usage;
        if usage.failed_replicas > 0 || self.saved_at.elapsed() >= SAVE_PERIOD {
            self.saved_at = Instant::now();
            self.phases.folder.write_meta(&self.phases.manifest.to_value())?;
        }
        Ok(())
    }

    fn warn(&mut self, warning: &str) {
        self.progress.erase();
        eprintln!("Warning: {warning}");
    }
}
