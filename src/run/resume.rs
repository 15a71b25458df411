//! Joins what a command asks for with what its run folder already holds. Nothing here writes.

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, bail, ensure};
use ibb_benchmark::suite::Entry;
use ibb_results::record::{PhaseUsage, RunRecord, Selection};
use ibb_results::store::Seal;
use serde_json::json;

use super::fitness::FitnessCheck;
use super::trials::{PlannedTrial, TrialState, TrialStatus, status_of_each};
use crate::settings::{JudgeOptions, JudgeOrigin};
use crate::suites::labels;

const REMEDY: &str = "choose another --run-id, or add --fresh to move the old run aside";

/// What a command has to do in one run folder.
pub struct Backlog {
    /// What `run.json` is to hold.
    pub record: RunRecord,
    /// What the command asks for, if that is only a part of the run.
    pub part: Option<RunRecord>,
    /// The trials that the command asks for.
    pub planned_trials: Vec<PlannedTrial>,
    /// How far each of them has come.
    pub status: Vec<TrialStatus>,
    /// Whether trials' results would be replaced, or would drop out of the record.
    pub supersedes: bool,
}

/// Refuses to take over `earlier` if it has been edited, was another shard or was played another way, or if
/// a flag that decided its scores has been left out.
pub fn check(run: &Path, earlier: &RunRecord, wanted: &RunRecord, options: &JudgeOptions) -> Result<()> {
    Seal::of(run).check_records()?;
    let path = run.display();
    let (Some(old), Some(new)) = (&earlier.ibb_local, &wanted.ibb_local) else {
        bail!("{path} holds a run of another program; {REMEDY}");
    };
    // The cases of the earlier shard would drop out of run.json, and so out of every figure.
    let [old_shard, new_shard] = [earlier, wanted]
        .map(|record| record.shard().map_or("an unsharded run".to_owned(), |shard| format!("shard {shard}")));
    ensure!(
        old_shard == new_shard,
        "{path} holds {old_shard}, and this is {new_shard}; each needs its own folder, so {REMEDY}"
    );

    let mut changes = old.play.changes_to(&new.play);
    if !changes.is_empty() {
        let (old_model, new_model) = (&earlier.candidate_model, &wanted.candidate_model);
        if old_model != new_model {
            changes.insert_str(0, &format!("\n  model: was {old_model:?}, now {new_model:?}"));
        } else if let Some(played) = &old.settings.candidate
            && old.candidate_revision != new.candidate_revision
        {
            changes += &format!(
                "\nThe model has changed on the Hub. For the revision that was played, give: --model {} --run-id {}",
                played.model, earlier.run_id
            );
        }
        bail!("{path} was played with other settings; repeat those, {REMEDY}:{changes}");
    }

    let (Some(old_judge), Some(new_judge)) = (&old.score, &new.score) else { return Ok(()) };
    if old_judge == new_judge {
        return Ok(());
    }
    ensure!(
        options.origin == JudgeOrigin::Flag || old_judge.is_model_of(new_judge),
        "{path} was judged by {}, and this command names no judge; give that one as --judge to resume, or another to score the run again",
        json!(earlier.judge_model)
    );
    let left_out = old.settings.judge.left_out_of(&new.settings.judge, options.reasoning_limit.is_some());
    ensure!(
        left_out.is_empty() || !old_judge.has_weights_of(new_judge),
        "{path} was judged with {}, which this command leaves out; give that again to resume, or score the run without it by `ibb-local rejudge`",
        left_out.join(" ")
    );
    Ok(())
}

pub fn announce_change_of_judge(earlier: &RunRecord, wanted: &RunRecord) {
    match (earlier.judge(), wanted.judge()) {
        (Some(old), Some(new)) if old != new => log::info!(
            "The judge or its settings have changed (was {}, now {}): the transcripts are scored again.{}",
            json!(earlier.judge_model),
            json!(wanted.judge_model),
            old.changes_to(new)
        ),
        (Some(_), None) => log::warn!(
            "The judge's prompt or settings have changed, and the candidate is unfit to judge: the run keeps only its gates' results. Name a --judge to score it again."
        ),
        _ => {}
    }
}

/// Whether the folder's scores are those of another judge, or of other settings for it.
pub fn changes_judge(earlier: &RunRecord, wanted: &RunRecord) -> bool {
    earlier.judge().is_some_and(|old| Some(old) != wanted.judge())
}

/// Carries over what an earlier command has contributed to the record.
pub fn inherit(record: &mut RunRecord, earlier: &RunRecord) {
    let (Some(old), judge_has_changed) = (&earlier.ibb_local, earlier.judge() != record.judge()) else {
        return;
    };
    let own = record.ibb_local_mut();
    // Equal settings may be in another order, which fingerprints would tell apart.
    own.play.clone_from(&old.play);
    own.throughput = old.throughput;
    if judge_has_changed {
        own.throughput.judge = PhaseUsage::default();
    } else {
        own.score.clone_from(&old.score);
        if own.rejudged_from.is_none() {
            own.rejudged_from.clone_from(&old.rejudged_from);
            own.agreement.clone_from(&old.agreement);
        }
    }
}

/// A command that plays nothing must not claim an earlier one's trials for its own machine and time.
fn keep_machine(record: &mut RunRecord, earlier: &RunRecord) {
    let Some(old) = &earlier.ibb_local else { return };
    record.started_at.clone_from(&earlier.started_at);
    let own = record.ibb_local_mut();
    own.machine.clone_from(&old.machine);
    if let (Some(now), Some(then)) = (&mut own.settings.candidate, &old.settings.candidate) {
        (now.on_cpu, now.portable) = (then.on_cpu, then.portable);
    }
}

fn ids(record: &RunRecord) -> HashSet<&str> {
    record.case_ids.iter().map(String::as_str).collect()
}

fn covers(wide: &RunRecord, narrow: &RunRecord) -> bool {
    wide.passes >= narrow.passes && ids(wide).is_superset(&ids(narrow))
}

/// Refuses to score a part of a run with another judge, since `run.json` records only one.
fn check_same_judge(run: &Path, earlier: &RunRecord, part: &RunRecord) -> Result<()> {
    ensure!(
        earlier.judge() == part.judge(),
        "{} has trials that this command leaves out, and they would keep another judge; select the whole run, {REMEDY}",
        run.display()
    );
    Ok(())
}

impl Backlog {
    /// The backlog of a folder whose record is, or is to become, `record`.
    pub fn new(
        run: &Path,
        earlier: Option<&RunRecord>,
        mut record: RunRecord,
        planned_trials: Vec<PlannedTrial>,
    ) -> Self {
        let status = status_of_each(run, &record, &planned_trials);
        if let Some(earlier) =
            earlier.filter(|_| status.iter().all(|trial| trial.state > TrialState::Unplayed))
        {
            keep_machine(&mut record, earlier);
        }
        let supersedes = status.iter().any(|trial| trial.supersedes);
        Self { record, part: None, planned_trials, status, supersedes }
    }

    /// A command that asks for some of a run's trials works on those, and leaves the record whole.
    /// `cases` are those of `wanted`, and `suite` all that they were selected from.
    pub fn resuming(
        run: &Path,
        earlier: Option<&RunRecord>,
        mut wanted: RunRecord,
        cases: &[Arc<Entry>],
        suite: &[Arc<Entry>],
    ) -> Result<Self> {
        if let Some(earlier) = earlier {
            inherit(&mut wanted, earlier);
        }
        let planned_trials = PlannedTrial::all(&wanted, cases, wanted.passes);
        let mut backlog = Self::new(run, earlier, wanted, planned_trials);
        let Some(earlier) = earlier.filter(|earlier| !covers(&backlog.record, earlier)) else {
            return Ok(backlog);
        };

        let (old_ids, new_ids) = (ids(earlier), ids(&backlog.record));
        let mut joined = suite.to_vec();
        joined.retain(|case| old_ids.contains(case.id.as_str()) || new_ids.contains(case.id.as_str()));
        let deal =
            |record: &RunRecord| Some(record.ibb_local.as_ref()?.shard.as_ref()?.case_ids_sha256.clone());
        let paths =
            |record: &RunRecord| record.ibb_local.as_ref().map(|own| own.settings.suite.cases.clone());
        let is_same_deal = deal(earlier) == deal(&backlog.record);
        if is_same_deal && joined.len() == old_ids.union(&new_ids).count() {
            backlog.widen(run, earlier, &joined)?;
        } else if is_same_deal && covers(earlier, &backlog.record) && paths(earlier) != paths(&backlog.record)
        {
            // `--cases` names a part of the suite.
            check_same_judge(run, earlier, &backlog.record)?;
            ensure!(
                !backlog.supersedes,
                "{} has more cases than --cases names, and some of those named have changed; give its whole suite with --only, {REMEDY}",
                run.display()
            );
            backlog.part = Some(std::mem::replace(&mut backlog.record, earlier.clone()));
        } else {
            let left = old_ids.difference(&new_ids).count();
            log::info!("Cases of {} that are no longer in its suite or its shard: {left}.", run.display());
            backlog.supersedes = true;
        }
        Ok(backlog)
    }

    /// Makes the record that of all `cases`, which are the earlier ones and those that are asked for.
    fn widen(&mut self, run: &Path, earlier: &RunRecord, cases: &[Arc<Entry>]) -> Result<()> {
        let (path, part) = (run.display(), self.record.clone());
        let is_within = covers(earlier, &part);
        ensure!(
            is_within || earlier.passes == part.passes,
            "{path} has {} cases of {} passes, and {} cases of {} would leave it uneven; give --passes {}, select all of its cases, {REMEDY}",
            earlier.case_ids.len(),
            earlier.passes,
            part.case_ids.len(),
            part.passes,
            earlier.passes
        );
        let (record, asked) = (&mut self.record, ids(&part));
        record.passes = earlier.passes;
        record.candidate_label = part.candidate_label.clone().or(earlier.candidate_label.clone());
        record.set_cases(cases.iter().map(labels));
        let (own, old) = (record.ibb_local_mut(), earlier.ibb_local.clone().unwrap_or_default());
        own.verdict_only = old.verdict_only
            || own.verdict_only && self.status.iter().any(|trial| trial.state < TrialState::Scored);
        own.accept_judge = old.accept_judge;
        own.warnings.identical_passes |= old.warnings.identical_passes;
        own.warnings.oversized_cases = own.warnings.oversized_cases.max(old.warnings.oversized_cases);
        own.selection = match is_within {
            true => old.selection,
            false if cases.len() == own.suite.n_cases => Selection::default(),
            false => {
                Selection { only: cases.iter().map(|case| case.id.clone()).collect(), ..Selection::default() }
            }
        };

        let mut others = PlannedTrial::all(record, cases, earlier.passes);
        others.retain(|trial| trial.pass > part.passes || !asked.contains(trial.case.id.as_str()));
        let others = status_of_each(run, record, &others);
        check_same_judge(run, earlier, record)?;
        ensure!(
            !self.has_work() || others.iter().all(|trial| !trial.has_stale_score),
            "{path} has trials that this command leaves out, and that are out of date; select the whole run, {REMEDY}"
        );
        self.part = Some(part);
        Ok(())
    }

    pub fn record_fitness(&mut self, checked: &mut FitnessCheck) {
        [&mut self.record].into_iter().chain(&mut self.part).for_each(|record| checked.enter(record));
    }

    fn has_work(&self) -> bool {
        self.count(TrialState::Scored) < self.planned_trials.len()
    }

    /// How many of the trials have reached `state`.
    pub fn count(&self, state: TrialState) -> usize {
        self.status.iter().filter(|trial| trial.state >= state).count()
    }

    /// The trials that have not reached `state`.
    pub fn short_of(&self, state: TrialState) -> Vec<&PlannedTrial> {
        let trials = self.planned_trials.iter().zip(&self.status);
        trials.filter(|(_, status)| status.state < state).map(|(planned, _)| planned).collect()
    }
}
