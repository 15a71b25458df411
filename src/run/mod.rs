//! `ibb-local run`, from its settings to its reports: check, plan, play, score, report.

pub mod fitness;
pub mod judge;
pub mod lineup;
pub mod open_run;
pub mod plan;
pub mod play;
pub mod preflight;
pub mod provenance;
pub mod resume;
pub mod run_ids;
pub mod score;
pub mod selection;
pub mod start;
pub mod trials;
pub mod workload;

use std::sync::Arc;

use anyhow::Result;
use ibb_results::report::RunReport;
use open_run::OpenRun;
use plan::RunPlan;
use preflight::Preflight;

use crate::failure::Failure;
use crate::models::ModelHost;
use crate::settings::Settings;

/// Returns a report for each candidate. Every step skips what an earlier command has finished.
pub fn run(settings: &Settings) -> Result<Vec<RunReport>, Failure> {
    settings.resources.limit_thread_pool();
    // Check all that needs no weights; then fetch them, and plan the devices and memory.
    let preflight = Preflight::new(settings)?;
    let plan = RunPlan::new(settings, preflight)?;
    let mut host = ModelHost::new(&plan.machine);
    let (mut runs, fitness) = start::open_runs(&plan, &mut host)?;

    play(&plan, &mut host, &mut runs).map_err(Failure::stopped)?;
    // A judge that is not also the candidate is checked after play, so that it is loaded once.
    if fitness.is_none() {
        measure_judge_fitness(&plan, &mut host, &mut runs).map_err(Failure::stopped)?;
    }
    score_and_report(&plan, &mut host, runs).map_err(Failure::stopped)
}

fn play(plan: &RunPlan, host: &mut ModelHost, runs: &mut [OpenRun]) -> Result<()> {
    // A candidate that is also the judge is loaded once: it plays last if it will score, and
    // otherwise first, straight after its check.
    let will_judge = runs.iter().any(|run| run.backlog.record.is_judged());
    let mut order = Vec::from_iter(plan.candidates.iter().zip(runs));
    order.sort_by_key(|(candidate, _)| {
        Arc::ptr_eq(&candidate.deployment.model, &plan.judge.deployment.model) == will_judge
    });
    for (candidate, run) in order {
        run.play(host, &candidate.deployment, candidate.asked.options.generation)?;
    }
    Ok(())
}

fn measure_judge_fitness(plan: &RunPlan, host: &mut ModelHost, runs: &mut [OpenRun]) -> Result<()> {
    let checked = fitness::measure(host, &plan.judge).and_then(fitness::FitnessCheck::answered);
    if checked.is_err() {
        runs.iter_mut().try_for_each(OpenRun::withdraw_judge)?;
    }
    let mut checked = checked?;
    checked.warn_if_unfit(plan.judge.deployment.model.name());
    runs.iter_mut().try_for_each(|run| run.record_fitness(&mut checked))
}

fn score_and_report(plan: &RunPlan, host: &mut ModelHost, runs: Vec<OpenRun>) -> Result<Vec<RunReport>> {
    let mut reports = Vec::new();
    for mut run in runs {
        run.score(host, &plan.judge)?;
        reports.push(run.report()?);
    }
    Ok(reports)
}
