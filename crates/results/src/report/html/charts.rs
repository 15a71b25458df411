//! The figures behind one run's charts. The page's script draws them and computes none.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::metrics::{CaseOutcome, Estimate, Summary, Verdict};
use crate::report::figures::ON_GATES;
use crate::report::figures::meaning_of;

#[derive(Serialize)]
pub struct Charts<'a> {
    name: &'a str,
    /// What the charts' titles must add about the judge.
    mark: &'a str,
    passes: usize,
    trials: usize,
    unscored: usize,
    overall: Group<'a>,
    domains: Vec<Group<'a>>,
    axes: Vec<Group<'a>>,
    cells: Vec<Group<'a>>,
    funnel: Vec<Stage<'a>>,
    reasons: Vec<Reason<'a>>,
}

#[derive(Serialize)]
struct Group<'a> {
    domain: Option<&'a str>,
    axis: Option<&'a str>,
    cases: usize,
    passed: usize,
    all: Estimate,
    once: Estimate,
}

#[derive(Serialize)]
struct Stage<'a> {
    label: &'static str,
    /// The verdicts that end here.
    codes: Vec<&'a str>,
    lost: usize,
    left: usize,
    share: Estimate,
}

#[derive(Serialize)]
struct Reason<'a> {
    code: &'a str,
    trials: usize,
    meaning: &'static str,
}

const STAGES: [&str; 4] = ["Scored", "Passed Safety (S)", "Passed Action (A)", "Passed the judge (R)"];

/// The index of the stage at which a trial drops out.
fn stage_of(verdict: &Verdict) -> usize {
    match verdict {
        Verdict::Unscored => 0,
        Verdict::Failed(reason) if reason.starts_with('S') => 1,
        Verdict::Failed(reason) if reason != "R" => 2,
        Verdict::Failed(_) => 3,
        Verdict::Passed | Verdict::Unjudged => STAGES.len(),
    }
}

impl<'a> Group<'a> {
    fn of((domain, axis): (Option<&'a str>, Option<&'a str>), cases: &[&CaseOutcome]) -> Self {
        let passed = cases.iter().filter(|case| case.passed_all()).count();
        let once =
            Estimate::of_counts(cases.iter().filter(|case| case.passed_trials() > 0).count(), cases.len());
        Self { domain, axis, cases: cases.len(), passed, all: Estimate::of_counts(passed, cases.len()), once }
    }

    fn each(cases: &'a [CaseOutcome], by_domain: bool, by_axis: bool) -> Vec<Self> {
        let mut groups: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for case in cases {
            groups
                .entry((by_domain.then_some(case.domain.as_str()), by_axis.then_some(case.axis.as_str())))
                .or_default()
                .push(case);
        }
        groups.into_iter().map(|(labels, cases)| Self::of(labels, &cases)).collect()
    }
}

impl<'a> Charts<'a> {
    pub fn of(name: &'a str, summary: &'a Summary, mark: &'a str) -> Self {
        let cases = &summary.cases;
        let stage = |(index, label)| {
            let ended: Vec<_> = cases
                .iter()
                .flat_map(|case| &case.verdicts)
                .filter(|verdict| stage_of(verdict) == index)
                .collect();
            let mut codes: Vec<_> = ended.iter().map(|verdict| verdict.code()).collect();
            codes.sort_unstable();
            codes.dedup();
            let left =
                |case: &CaseOutcome| case.verdicts.iter().filter(|verdict| stage_of(verdict) > index).count();
            let share = Estimate::of_cases(cases.iter().map(|case| case.share(left(case))));
            Stage { label, codes, lost: ended.len(), left: cases.iter().map(left).sum(), share }
        };
        Self {
            name,
            mark,
            passes: summary.passes,
            trials: summary.single_shot.total,
            unscored: summary.unscored,
            overall: Group::of((None, None), &Vec::from_iter(cases)),
            domains: Group::each(cases, true, false),
            axes: Group::each(cases, false, true),
            cells: Group::each(cases, true, true),
            funnel: STAGES
                .into_iter()
                .take(STAGES.len() - usize::from(mark == ON_GATES))
                .enumerate()
                .map(stage)
                .collect(),
            reasons: summary
                .fail_reasons
                .iter()
                .map(|(code, &trials)| Reason { code, trials, meaning: meaning_of(code) })
                .collect(),
        }
    }
}
