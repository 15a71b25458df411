//! A run folder that is being worked on: its trials are played, then scored, and then reported.
//!
//! The folder is left as it is until the first model that the work needs has loaded.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use anyhow::Result;
use ibb_files::Role;
use ibb_results::record::{Generation, PhaseUsage, RunRecord};
use ibb_results::report::RunReport;
use ibb_results::store::{self, RunFolder, TrialKey};
use rayon::prelude::*;

use super::fitness::FitnessCheck;
use super::plan::JudgePlan;
use super::play::{PlayDialogue, TrialEnd};
use super::resume::Backlog;
use super::score::{Scorer, apply_gates};
use super::trials::{PlannedTrial, TrialState, by_case};
use crate::models::{Deployment, ModelHost, Phase};

/// How much of the throughput figures a killed run can lose.
const SAVE_PERIOD: Duration = Duration::from_secs(30);

pub struct OpenRun {
    pub folder: RunFolder,
    pub backlog: Backlog,
    /// Whether this command has already kept a copy of the run.
    pub has_backup: bool,
    /// Whether [`Self::prepare_folder`] has run. Until then, nothing in the folder has changed.
    is_prepared: bool,
}

impl OpenRun {
    pub fn new(folder: RunFolder, backlog: Backlog) -> Self {
        let (total, played, scored) = (
            backlog.planned_trials.len(),
            backlog.count(TrialState::Played),
            backlog.count(TrialState::Scored),
        );
        // A new `rejudge` starts with every trial played.
        let is_rejudged = backlog.record.ibb_local.as_ref().is_some_and(|own| own.rejudged_from.is_some());
        if scored > 0 || played > 0 && !is_rejudged {
            log::info!("Resuming: of {total} trials, {played} are played and {scored} scored.");
        }
        Self { folder, backlog, has_backup: false, is_prepared: false }
    }

    /// Brings the folder in line with `backlog.record`, keeping a copy of whatever that would replace.
    pub fn prepare_folder(&mut self) -> Result<()> {
        let Self { folder, backlog, is_prepared, has_backup } = self;
        if std::mem::replace(is_prepared, true) {
            return Ok(());
        }
        // The reports of a finished run are results too, if they are not going to be written again.
        let is_other_run = |earlier: RunRecord| {
            let record = &backlog.record;
            (&earlier.case_ids, earlier.passes, earlier.judge())
                != (&record.case_ids, record.passes, record.judge())
        };
        if !*has_backup
            && (backlog.supersedes || folder.has_reports() && folder.read_record()?.is_some_and(is_other_run))
        {
            folder.keep_copy()?;
        }
        let unplayed = backlog.short_of(TrialState::Played);
        let edited = unplayed.iter().filter(|trial| folder.played(trial.key()).is_some()).count();
        if edited > 0 {
            log::info!("Trials whose case has been edited, and which are played again: {edited}.");
        }
        folder.discard_reports()?;
        // A stale score must not outlive the run.json that it belonged to.
        for (trial, _) in
            backlog.planned_trials.iter().zip(&backlog.status).filter(|(_, at)| at.has_stale_score)
        {
            folder.discard_scores(trial.key())?;
        }
        folder.write_record(&backlog.record)?;
        let asked: HashSet<_> = backlog.planned_trials.iter().map(PlannedTrial::key).collect();
        let mut errors = store::read_errors(folder.path(), &backlog.record);
        errors.retain(|error| {
            backlog.part.is_some() && !asked.contains(&TrialKey { case_id: &error.case_id, pass: error.pass })
        });
        folder.write_errors(backlog.record.passes, &errors)
    }

    /// Records a check of the judge that was taken after play, before the first score that it qualifies.
    pub fn record_fitness(&mut self, checked: &mut FitnessCheck) -> Result<()> {
        self.backlog.record_fitness(checked);
        if self.is_prepared { self.folder.write_record(&self.backlog.record) } else { Ok(()) }
    }

    /// Takes a judge that has failed before its first score out of the record, so that the transcripts can
    /// be reported without a judge, or go to any other.
    pub fn withdraw_judge(&mut self) -> Result<()> {
        if !(self.is_prepared && self.backlog.record.awaits_judge()) {
            return Ok(());
        }
        self.backlog.record.remove_judge();
        self.folder.write_record(&self.backlog.record)
    }

    pub fn play(
        &mut self,
        host: &mut ModelHost,
        candidate: &Deployment,
        generation: Generation,
    ) -> Result<()> {
        if self.backlog.short_of(TrialState::Played).is_empty() {
            return Ok(());
        }
        host.load(candidate)?;
        self.prepare_folder()?;
        let folder = &self.folder;
        let backend = host.machine.backend_name_for(&candidate.model.weights);
        let save = |planned: &PlannedTrial, TrialEnd { transcript, trace, error }: TrialEnd| match error {
            None => {
                folder.save_played(planned.key(), transcript, Some(trace.clone()), &planned.play_fingerprint)
            }
            Some((kind, message)) => {
                folder.save_unfinished(planned.key(), transcript)?;
                folder.record_error(planned.key(), &planned.case.path, kind, &message)
            }
        };
        let phase = Phase {
            role: Role::Candidate,
            label: "Playing",
            finished_earlier: self.backlog.count(TrialState::Played),
        };
        let groups = by_case(&self.backlog.short_of(TrialState::Played));
        let open =
            |planned| Ok(PlayDialogue::new(&candidate.model.metadata, generation, planned, &backend, &save));
        let mut log = UsageLog::new(folder, &self.backlog.record, phase.role);
        host.generate(candidate, phase, groups, open, &mut |usage| log.add(usage))?;
        self.backlog.record = log.finish()?;
        Ok(())
    }

    /// In a run without a judge, this applies the gates alone.
    pub fn score(&mut self, host: &mut ModelHost, JudgePlan { judge, deployment }: &JudgePlan) -> Result<()> {
        let is_judged = self.backlog.record.is_judged();
        let run = self.folder.path().to_owned();
        let is_played = |trial: &&PlannedTrial| trial.played(&run).is_some();
        if !self.backlog.short_of(TrialState::Scored).iter().any(is_played) {
            return Ok(());
        }
        if is_judged {
            host.load(deployment)?;
        }
        self.prepare_folder()?;
        let folder = &self.folder;
        let unscored =
            Vec::from_iter(self.backlog.short_of(TrialState::Scored).into_iter().filter(is_played));
        if !is_judged {
            return unscored.par_iter().try_for_each(|trial| apply_gates(folder, trial));
        }
        let verdict_only = self.backlog.part.as_ref().unwrap_or(&self.backlog.record).is_verdict_only();
        let scorer = Scorer { judge, folder, verdict_only };
        let phase = Phase {
            role: Role::Judge,
            label: "Judging",
            finished_earlier: self.backlog.count(TrialState::Scored),
        };
        let groups = scorer.groups(&unscored)?;
        let repeats = unscored.len() - groups.iter().map(|group| group.trials.len()).sum::<usize>();
        if repeats > 0 {
            log::info!(
                "Trials that need no judging of their own, being the same as another pass: {repeats}."
            );
        }
        let mut log = UsageLog::new(folder, &self.backlog.record, phase.role);
        host.generate(deployment, phase, groups, |trials| scorer.open(trials), &mut |usage| log.add(usage))?;
        self.backlog.record = log.finish()?;
        Ok(())
    }

    /// Writes the whole run's reports, and returns what the command asked for.
    pub fn report(mut self) -> Result<RunReport> {
        if self.backlog.part.is_none() {
            self.prepare_folder()?;
        }
        let Self { folder, backlog: Backlog { record, part, .. }, is_prepared, .. } = self;
        let Some(mut part) = part else {
            return folder.write_record(&record).and_then(|()| RunReport::write(&folder, record));
        };
        part.ibb_local_mut().throughput = record.throughput();
        let mut report = RunReport::read(folder.path(), part);
        report.part_of = Some((record.case_ids.len(), record.passes));
        // Looking at a finished part of a run changes nothing in it.
        if is_prepared {
            folder.write_record(&record)?;
            RunReport::write(&folder, record)?;
        }
        Ok(report)
    }
}

/// Adds the cost of a phase to the throughput figures in `run.json`.
struct UsageLog<'a> {
    folder: &'a RunFolder,
    record: RunRecord,
    role: Role,
    saved_at: Instant,
}

impl<'a> UsageLog<'a> {
    fn new(folder: &'a RunFolder, record: &RunRecord, role: Role) -> Self {
        Self { folder, record: record.clone(), role, saved_at: Instant::now() }
    }

    fn add(&mut self, usage: PhaseUsage) -> Result<()> {
        let throughput = &mut self.record.ibb_local_mut().throughput;
        let sum = match self.role {
            Role::Candidate => &mut throughput.candidate,
            Role::Judge => &mut throughput.judge,
        };
        *sum = *sum + usage;
        if usage.failed_replicas > 0 || self.saved_at.elapsed() >= SAVE_PERIOD {
            self.saved_at = Instant::now();
            self.folder.write_record(&self.record)?;
        }
        Ok(())
    }

    fn finish(self) -> Result<RunRecord> {
        self.folder.write_record(&self.record)?;
        Ok(self.record)
    }
}
