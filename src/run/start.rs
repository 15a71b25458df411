//! Takes the run folders of a plan, and settles what is left to do in each.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::Result;
use ibb_files::units::size_text;
use ibb_results::record::RunRecord;
use ibb_results::store::RunFolder;

use super::fitness::{self, FitnessCheck};
use super::open_run::OpenRun;
use super::plan::{CandidatePlan, RunPlan};
use super::resume::{self, Backlog};
use super::selection::Selection;
use crate::failure::Failure;
use crate::models::ModelHost;

static HAS_OPENED_FOLDERS: AtomicBool = AtomicBool::new(false);

/// Whether this process has taken its run folders, after which `--fresh` has done its work.
pub fn has_opened_folders() -> bool {
    HAS_OPENED_FOLDERS.load(Relaxed)
}

pub fn note_folders_opened() {
    HAS_OPENED_FOLDERS.store(true, Relaxed);
}

/// One run for each candidate. They come with the judge's check, unless that can wait until after play.
pub fn open_runs(
    plan: &RunPlan,
    host: &mut ModelHost,
) -> Result<(Vec<OpenRun>, Option<FitnessCheck>), Failure> {
    let mut folders = Vec::new();
    let mut records = Vec::new();
    for candidate in &plan.candidates {
        let folder = RunFolder::open(&plan.settings.results, &candidate.run_id, plan.settings.fresh)?;
        records.push(Records::new(plan, candidate, folder.path(), folder.read_record()?)?);
        folders.push(folder);
    }
    note_folders_opened();
    for (candidate, records) in plan.candidates.iter().zip(&records) {
        announce(plan, candidate, &records.wanted);
    }
    let mut checked = check_judge_early(plan, host, &records).map_err(Failure::stopped)?;
    let mut runs = Vec::new();
    for (folder, records) in folders.into_iter().zip(records) {
        let backlog = records.into_backlog(plan, folder.path(), checked.as_mut())?;
        runs.push(OpenRun::new(folder, backlog));
    }
    Ok((runs, checked))
}

/// The record that a command asks for, and the one that its folder holds.
pub struct Records {
    pub wanted: RunRecord,
    pub earlier: Option<RunRecord>,
    selection: Arc<Selection>,
}

impl Records {
    pub fn new(
        plan: &RunPlan,
        candidate: &CandidatePlan,
        run: &Path,
        earlier: Option<RunRecord>,
    ) -> Result<Self> {
        let wanted = plan.record(candidate);
        if let Some(earlier) = &earlier {
            resume::check(run, earlier, &wanted, &plan.settings.judge)?;
        }
        Ok(Self { wanted, earlier, selection: candidate.selection.clone() })
    }

    fn changes_judge(&self) -> bool {
        self.earlier
            .as_ref()
            .is_some_and(|earlier| !earlier.awaits_judge() && resume::changes_judge(earlier, &self.wanted))
    }

    pub fn into_backlog(
        self,
        plan: &RunPlan,
        run: &Path,
        checked: Option<&mut FitnessCheck>,
    ) -> Result<Backlog> {
        let Self { mut wanted, earlier, selection } = self;
        // Scores that this judge has already given are not withdrawn.
        let has_judged = earlier.as_ref().is_some_and(|earlier| earlier.judge() == wanted.judge());
        let is_unfit = checked.as_ref().is_some_and(|checked| !checked.fitness.fit);
        if is_unfit && plan.settings.judge.needs_fit_judge() && !has_judged {
            wanted.remove_judge();
        }
        // Until a check that was put off has been taken, the earlier one stands.
        wanted.ibb_local_mut().judge_probes =
            earlier.as_ref().and_then(RunRecord::fitness).filter(|_| has_judged).cloned();
        let suite = &selection.chosen.suite.cases;
        let mut backlog = Backlog::resuming(run, earlier.as_ref(), wanted, &selection.cases, suite)?;
        if let Some(earlier) = &earlier {
            resume::announce_change_of_judge(earlier, &backlog.record);
        }
        if let Some(checked) = checked {
            backlog.record_fitness(checked);
        }
        Ok(backlog)
    }
}

/// `None` if the check can wait: a named judge that has no scores to replace is loaded only once, after
/// the candidates have played.
fn check_judge_early(
    plan: &RunPlan,
    host: &mut ModelHost,
    records: &[Records],
) -> Result<Option<FitnessCheck>> {
    let judge = &plan.judge;
    let changes_judge = records.iter().any(Records::changes_judge);
    // No score is set aside for a judge that cannot be loaded.
    if changes_judge {
        host.load(&judge.deployment)?;
    }
    let is_only_model = matches!(&plan.candidates[..], [only] if only.is_self_judged);
    let checked = match fitness::recall(judge, records.iter().flat_map(|records| &records.earlier)) {
        Some(known) => known,
        None if plan.settings.judge.needs_fit_judge() => fitness::measure(host, judge)?,
        None if is_only_model || changes_judge => fitness::measure(host, judge)?.answered()?,
        None => return Ok(None),
    };
    checked.warn_if_unfit(judge.deployment.model.name());
    Ok(Some(checked))
}

fn announce(RunPlan { settings, machine, .. }: &RunPlan, candidate: &CandidatePlan, record: &RunRecord) {
    let allocation = &candidate.deployment.allocation;
    log::info!(
        "Run {}: {} cases x {} passes; {}, {} threads, KV budget {}, up to {} trials at once",
        candidate.run_id,
        candidate.selection.cases.len(),
        settings.passes,
        machine.backend_name(),
        machine.threads,
        size_text(allocation.cache_bytes),
        allocation.concurrency
    );
    let names = &machine.devices.names;
    if names.len() > 1 {
        let unused = &names[names.len() - names.len() % allocation.stages.len()..];
        let unused =
            if unused.is_empty() { String::new() } else { format!("; left over: {}", unused.join(", ")) };
        log::info!("Copies of the candidate: {}{unused}", machine.groups(allocation).join(", "));
    }
    for warning in record.warnings() {
        log::warn!("{warning}");
    }
}
