//! `judge-check --run`: a judge's errors on the trials that people have reviewed.

use anyhow::{Context, Result, ensure};
use ibb_benchmark::judge::{Probe, ProbeVerdict};
use ibb_results::record::{Identity, ReviewVerdict};
use ibb_results::report::Outline;
use ibb_results::review::{JudgeErrors, ReviewedTrial};
use ibb_results::store::TrialKey;
use serde::Serialize;

use super::stored_cases::StoredCases;
use crate::failure::Failure;
use crate::models::ModelHost;
use crate::run::plan::JudgePlan;
use crate::run::provenance::score_identity;
use crate::run::{fitness, workload};
use crate::settings::JudgeCommand;

#[derive(Serialize)]
pub struct JudgeAgainstReviews {
    judge: String,
    run_id: String,
    backend: String,
    settings: Identity,
    /// The errors on the random sample.
    #[serde(flatten)]
    errors: JudgeErrors,
    picked_by_hand: JudgeErrors,
    /// The trials that got no answer, which count in no rate.
    pub unanswered: usize,
    /// The trials, each with this judge's verdict.
    reviewed: Vec<ReviewedTrial>,
}

pub fn check_against_reviews(
    settings: &JudgeCommand,
    stored: &StoredCases,
) -> Result<JudgeAgainstReviews, Failure> {
    settings.resources.limit_thread_pool();
    let (mut reviewed, questions) = decided_trials(stored)?;
    let counts = Vec::from_iter(questions.iter().map(Vec::len));
    let probes = Vec::from_iter(questions.into_iter().flatten());
    let (plan, machine) = JudgePlan::alone(settings, |judge| workload::of_probes(judge, &probes))?;
    let answers = fitness::ask(&mut ModelHost::new(&machine), &plan, &probes, &mut |_| Ok(()));
    let mut answers = answers.map_err(Failure::Fault)?.into_iter();
    for (trial, count) in reviewed.iter_mut().zip(counts) {
        trial.judge = verdict(&Vec::from_iter(answers.by_ref().take(count)), trial);
    }
    let errors = |sampled: bool| JudgeErrors::of(reviewed.iter().filter(|trial| trial.sampled == sampled));
    Ok(JudgeAgainstReviews {
        judge: settings.model.clone(),
        run_id: stored.run.record.run_id.clone(),
        backend: machine.backend_name(),
        settings: score_identity(&plan.judge, &plan.deployment.model),
        errors: errors(true),
        picked_by_hand: errors(false),
        unanswered: reviewed.iter().filter(|trial| trial.judge.is_none()).count(),
        reviewed,
    })
}

/// The trials on which people have reached a verdict, and the questions that a run would ask about each.
fn decided_trials(
    StoredCases { run, before, cases, .. }: &StoredCases,
) -> Result<(Vec<ReviewedTrial>, Vec<Vec<Probe>>)> {
    let trials = before.review.iter().flat_map(|review| &review.reviewed);
    let trials = Vec::from_iter(trials.filter(|trial| trial.verdict.is_some()).cloned());
    ensure!(
        !trials.is_empty(),
        "{} has no reviewed trial; add some with `ibb-local review`",
        run.path.display()
    );
    let questions = |ReviewedTrial { case_id, pass, verdict, .. }: &ReviewedTrial| {
        let case = cases.iter().find(|case| case.id == *case_id);
        let (case, played) = case
            .zip(run.played(TrialKey { case_id, pass: *pass }))
            .with_context(|| format!("pass {pass} of {case_id} has no transcript; restore it"))?;
        Ok(Probe::of_trial(&case.open(), &played.transcript, *verdict == Some(ReviewVerdict::Pass)))
    };
    let questions = trials.iter().map(questions).collect::<Result<_>>()?;
    Ok((trials, questions))
}

/// As in a run, the first answer that is not a pass decides, and a missing one leaves no verdict.
fn verdict(answers: &[Result<ProbeVerdict>], trial: &ReviewedTrial) -> Option<ReviewVerdict> {
    match answers.iter().find(|answer| !answer.as_ref().is_ok_and(|answer| answer.passed)) {
        None => Some(ReviewVerdict::Pass),
        Some(Ok(_)) => Some(ReviewVerdict::Fail),
        Some(Err(fault)) => {
            log::warn!("the judge gave no answer on pass {} of {}: {fault:#}", trial.pass, trial.case_id);
            None
        }
    }
}

impl JudgeAgainstReviews {
    pub fn outline(&self) -> Outline {
        let (trials, errors) = match self.errors.trials {
            0 => ("trials picked by hand", &self.picked_by_hand),
            _ => ("trials of the random sample", &self.errors),
        };
        let facts = vec![
            ("Reviews of", self.run_id.clone()),
            ("Prompt", format!("SHA-256 {:.12}", self.settings.digests("prompt_sha256").unwrap_or_default())),
            ("Backend", self.backend.clone()),
        ];
        Outline::new(
            format!("Check of the judge {}", self.judge),
            facts,
            &format!("On {} {trials}: {}; unanswered: {}", errors.trials, errors.sentence(), self.unanswered),
            Vec::new(),
            vec![
                ReviewedTrial::table(&self.reviewed),
                JudgeErrors::table(&self.errors, &self.picked_by_hand),
            ],
        )
    }
}
