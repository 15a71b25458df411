//! The reviews of each trial, folded into people's verdict on it.

use std::cmp::Ordering;
use std::collections::{BTreeMap, HashMap};

use serde::Serialize;

use crate::metrics::{AgreementRate, CaseOutcome, Verdict};
use crate::record::{Review, ReviewVerdict};
use crate::store::TrialKey;

#[derive(Clone, Debug, Serialize)]
pub struct ReviewedTrial {
    pub case_id: String,
    pub pass: usize,
    /// Whether the trial is in the random sample, and was not picked by hand.
    pub sampled: bool,
    /// The verdict from the judge's and the resolver's answers, if they gave any.
    pub judge: Option<ReviewVerdict>,
    /// The verdict of the majority of reviewers, or `None` for a tie.
    pub verdict: Option<ReviewVerdict>,
    /// Each reviewer's latest review.
    pub reviews: Vec<Review>,
}

/// How far two reviewers agree on the trials that both have read.
#[derive(Debug, Serialize)]
pub struct ReviewerAgreement {
    pub reviewers: [String; 2],
    #[serde(flatten)]
    pub agreement: AgreementRate,
}

/// The reviewed trials of each case. A review counts only while its trial passes the gates and
/// `is_as_reviewed`. The number of other reviews comes second.
pub(super) fn by_case(
    cases: &[CaseOutcome],
    reviews: &[Review],
    is_as_reviewed: impl Fn(&Review) -> bool,
) -> (Vec<Vec<ReviewedTrial>>, usize) {
    let mut by_trial: HashMap<TrialKey, Vec<Review>> = HashMap::new();
    for review in reviews {
        let of_trial = by_trial.entry(TrialKey { case_id: &review.case_id, pass: review.pass }).or_default();
        of_trial.retain(|earlier| !review.replaces(earlier));
        of_trial.push(review.clone());
    }
    let of_case = |case: &CaseOutcome| {
        let trial = |pass: usize| {
            let key = TrialKey { case_id: &case.id, pass };
            let mut reviews = by_trial.get(&key)?.clone();
            reviews.retain(&is_as_reviewed);
            let judged = &case.verdicts[pass - 1];
            (!reviews.is_empty()).then(|| ReviewedTrial {
                case_id: case.id.clone(),
                pass,
                sampled: false,
                judge: judged.is_decided().then(|| ReviewVerdict::of(*judged == Verdict::Passed)),
                verdict: majority(&reviews),
                reviews,
            })
        };
        Vec::from_iter(case.passes_for_judge().filter_map(trial))
    };
    let trials = Vec::from_iter(cases.iter().map(of_case));
    let counted: usize = trials.iter().flatten().map(|trial| trial.reviews.len()).sum();
    (trials, by_trial.values().map(Vec::len).sum::<usize>() - counted)
}

fn majority(reviews: &[Review]) -> Option<ReviewVerdict> {
    let passes = reviews.iter().filter(|review| review.verdict == ReviewVerdict::Pass).count();
    match (2 * passes).cmp(&reviews.len()) {
        Ordering::Greater => Some(ReviewVerdict::Pass),
        Ordering::Less => Some(ReviewVerdict::Fail),
        Ordering::Equal => None,
    }
}

/// Whether the case passed every time by the gates and the reviews, or `None` while that is open.
pub(super) fn label(case: &CaseOutcome, trials: &[ReviewedTrial]) -> Option<bool> {
    let count = |verdict| trials.iter().filter(|trial| trial.verdict == Some(verdict)).count();
    if case.passed_gates.contains(&false) || count(ReviewVerdict::Fail) > 0 {
        return Some(false);
    }
    (count(ReviewVerdict::Pass) == case.verdicts.len()).then_some(true)
}

/// The best guess at an open case: no reviewer's verdict fails it, so the judge decides the other trials.
pub(super) fn guess(case: &CaseOutcome, trials: &[ReviewedTrial]) -> bool {
    let has_passed = |pass| trials.iter().any(|trial| trial.pass == pass && trial.verdict.is_some());
    (1..).zip(&case.verdicts).all(|(pass, verdict)| has_passed(pass) || is_predicted_to_pass(verdict))
}

/// In a run without a judge, the gates alone predict.
pub(super) fn is_predicted_to_pass(verdict: &Verdict) -> bool {
    matches!(verdict, Verdict::Passed | Verdict::Unjudged)
}

/// The agreement of each pair of reviewers who have a trial in common.
pub(super) fn agreements(cases: &[Vec<ReviewedTrial>]) -> Vec<ReviewerAgreement> {
    let mut names = HashMap::new();
    let mut pairs: BTreeMap<[String; 2], Vec<Vec<(bool, bool)>>> = BTreeMap::new();
    for (place, trials) in cases.iter().enumerate() {
        for trial in trials {
            let vote = |review: &Review| {
                let name =
                    names.entry(review.reviewer.to_lowercase()).or_insert_with(|| review.reviewer.clone());
                (name.clone(), review.verdict == ReviewVerdict::Pass)
            };
            let mut votes = Vec::from_iter(trial.reviews.iter().map(vote));
            votes.sort();
            for (index, (first, first_passes)) in votes.iter().enumerate() {
                for (second, second_passes) in &votes[index + 1..] {
                    let by_case = pairs.entry([first.clone(), second.clone()]);
                    by_case.or_insert_with(|| vec![Vec::new(); cases.len()])[place]
                        .push((*first_passes, *second_passes));
                }
            }
        }
    }
    let agreement = |(reviewers, cases): (_, Vec<_>)| ReviewerAgreement {
        reviewers,
        agreement: AgreementRate::of(&cases),
    };
    pairs.into_iter().map(agreement).collect()
}
