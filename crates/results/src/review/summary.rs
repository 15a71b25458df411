//! What a run's reviews amount to: the judge's error, and pass^N corrected for it.

use std::cmp::Reverse;
use std::collections::HashSet;

use serde::Serialize;

use super::judge_errors::JudgeErrors;
use super::ppi::{Corrected, Observation};
use super::trials::{self, ReviewedTrial, ReviewerAgreement};
use crate::metrics::CaseOutcome;
use crate::record::{Review, ReviewLog, Sample};
use crate::statistics::Estimate;

/// The width of interval, from end to end, for which reports say how many more cases are needed.
pub const DEFAULT_WIDTH: f64 = 0.1;
/// A figure from fewer reviewed cases is too rough to decide a threshold without its interval.
pub const FEWEST_CASES: usize = 30;

/// What `summary.json` has under `ibb_local.review`.
#[derive(Debug, Serialize)]
pub struct ReviewSummary {
    /// The judge's errors on the random sample.
    #[serde(flatten)]
    pub errors: JudgeErrors,
    /// pass^N, corrected. It is absent until a trial of a random sample has a verdict.
    pub corrected: Option<Estimate>,
    /// How far the correction trusts the judge, from 0 to 1.
    pub lambda: Option<f64>,
    pub sample: Option<SampleProgress>,
    /// Whether the sample is finished and large enough for its figure alone to decide a threshold.
    pub conclusive: bool,
    pub wanted_width: f64,
    /// The cases to review, beyond settling the open ones, for that width. `None` if the run has too few.
    pub more_cases: Option<usize>,
    pub picked_by_hand: JudgeErrors,
    pub ties: usize,
    /// The reviews that no longer count, because their trial has changed or has left the run.
    pub lapsed: usize,
    pub reviewer_agreement: Vec<ReviewerAgreement>,
    pub reviewed: Vec<ReviewedTrial>,
    #[serde(skip)]
    pub(crate) correction: Option<Corrected>,
}

#[derive(Debug, Serialize)]
pub struct SampleProgress {
    pub seed: u64,
    /// The number of cases that were drawn. Each is decided, open or not reached.
    pub cases: usize,
    pub decided: usize,
    /// The cases that a tie or a skipped trial leaves undecided.
    pub open: usize,
    /// The cases after the last one that has a review.
    pub not_reached: usize,
    /// The number of different seeds with which samples have been drawn from this run.
    pub seeds_drawn: usize,
}

impl ReviewSummary {
    /// `None` for a run without reviews. `is_as_reviewed` says whether a review's trial is unchanged.
    pub(crate) fn of(
        cases: &[CaseOutcome],
        log: &ReviewLog,
        is_as_reviewed: impl Fn(&Review) -> bool,
    ) -> Option<Self> {
        if log.reviews.is_empty() {
            return None;
        }
        let (mut trials, lapsed) = trials::by_case(cases, &log.reviews, is_as_reviewed);
        let labels =
            Vec::from_iter(cases.iter().zip(&trials).map(|(case, trials)| trials::label(case, trials)));
        // A case that was picked by hand shows nothing of how far a sample has been read.
        let worked_on =
            |place: usize| if log.picked.contains(&cases[place].id) { 0 } else { trials[place].len() };
        let chosen = choose_sample(cases, worked_on, &log.samples);
        let drawn = chosen.as_ref().map_or(&[][..], |(_, drawn)| drawn);
        // A sheet lists the cases as they were drawn, so a reviewer who stops early leaves a smaller random sample.
        let read = drawn.iter().rposition(|&place| worked_on(place) > 0).map_or(0, |last| last + 1);
        let reached =
            if drawn[read..].iter().all(|&place| labels[place].is_some()) { drawn } else { &drawn[..read] };
        for &place in reached {
            trials[place].iter_mut().for_each(|trial| trial.sampled = true);
        }
        let decided = reached.iter().filter(|&&place| labels[place].is_some()).count();
        let errors = JudgeErrors::of(trials.iter().flatten().filter(|trial| trial.sampled));
        let correction =
            (errors.trials > 0 && decided > 0).then(|| correct(cases, &trials, &labels, reached));
        let mut summary = Self {
            errors,
            corrected: correction.as_ref().map(|correction| correction.estimate),
            lambda: correction.as_ref().map(|correction| correction.fit.lambda),
            sample: chosen.as_ref().map(|(sample, _)| SampleProgress {
                seed: sample.seed,
                cases: drawn.len(),
                decided,
                open: reached.len() - decided,
                not_reached: drawn.len() - reached.len(),
                seeds_drawn: log.samples.iter().map(|sample| sample.seed).collect::<HashSet<_>>().len(),
            }),
            conclusive: correction.is_some()
                && decided == drawn.len()
                && decided >= FEWEST_CASES.min(cases.len()),
            wanted_width: DEFAULT_WIDTH,
            more_cases: None,
            picked_by_hand: JudgeErrors::of(trials.iter().flatten().filter(|trial| !trial.sampled)),
            ties: trials.iter().flatten().filter(|trial| trial.verdict.is_none()).count(),
            lapsed,
            reviewer_agreement: trials::agreements(&trials),
            reviewed: trials.concat(),
            correction,
        };
        summary.want_width(DEFAULT_WIDTH);
        Some(summary)
    }

    pub fn want_width(&mut self, width: f64) {
        let reached = self.sample.as_ref().map_or(0, |sample| sample.decided + sample.open);
        let needed =
            self.correction.as_ref().and_then(|correction| correction.cases_for_width(width, reached));
        self.wanted_width = width;
        self.more_cases = needed.map(|needed| needed - reached);
    }

    /// Whether the corrected pass^N reaches `rate`. Unless the review is conclusive, its whole interval must
    /// lie on one side, and there is otherwise no answer.
    pub fn reaches(&self, rate: f64) -> Option<bool> {
        let Estimate { value, low, high } = self.corrected?;
        // A rate that equals the threshold must not miss it through rounding.
        let is_enough = |figure: f64| figure + 1e-12 >= rate;
        (self.conclusive || is_enough(low) == is_enough(high)).then_some(is_enough(value))
    }
}

/// Of the samples that were drawn, the one that people have worked on most, and of equals the one that is
/// nearest to being finished. It comes with the places of its cases.
fn choose_sample<'a>(
    cases: &[CaseOutcome],
    worked_on: impl Fn(usize) -> usize,
    samples: &'a [Sample],
) -> Option<(&'a Sample, Vec<usize>)> {
    let ids = Vec::from_iter(cases.iter().map(|case| case.id.as_str()));
    let drawn = samples.iter().filter_map(|sample| Some((sample, sample.draw(&ids)?)));
    drawn.min_by_key(|(_, places)| {
        let reviewed: usize = places.iter().map(|&place| worked_on(place)).sum();
        let asked: usize = places.iter().map(|&place| cases[place].passes_for_judge().count()).sum();
        (Reverse(reviewed), asked, Reverse(places.len()))
    })
}

fn correct(
    cases: &[CaseOutcome],
    trials: &[Vec<ReviewedTrial>],
    labels: &[Option<bool>],
    sampled: &[usize],
) -> Corrected {
    let predicts = |case: &CaseOutcome| case.verdicts.iter().all(trials::is_predicted_to_pass);
    // Only a case that may pass can be open, so leaving the open ones out would lower the figure.
    let with_open_as = |open: &dyn Fn(usize) -> bool| {
        let mut observations: Vec<Observation> = cases.iter().map(|case| (predicts(case), None)).collect();
        for &place in sampled {
            observations[place].1 = Some(labels[place].unwrap_or_else(|| open(place)));
        }
        Corrected::of(&observations)
    };
    let mut corrected = with_open_as(&|place| trials::guess(&cases[place], &trials[place]));
    let Estimate { value, low, high } = corrected.estimate;
    // No review can pass a case that a gate has failed.
    let on_gates = cases.iter().filter(|case| !case.passed_gates.contains(&false)).count();
    let value = value.min(on_gates as f64 / cases.len() as f64);
    // Cases are not left open at random, so the interval holds whichever way they are settled.
    corrected.estimate = Estimate {
        value,
        low: low.min(with_open_as(&|_| false).estimate.low).min(value),
        high: high.max(with_open_as(&|_| true).estimate.high),
    };
    corrected
}
