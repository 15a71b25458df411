//! Several runs, checked for comparability and tested against each other.

use std::collections::HashSet;

use anyhow::{Result, ensure};
use ibb_pyjson::Value;
use indexmap::IndexSet;
use serde::Serialize;

use super::comparability;
use super::figures::ON_GATES;
use super::paths::PathShortener;
use super::patterns::{CountedRun, PatternCount, Patterns};
use super::run_report::RunReport;
use super::summary_file::SummaryFile;
use crate::metrics::{self, Estimate, Pair, SIGNIFICANCE, Summary};
use crate::record::JudgeStatus;
use crate::review::Corrected;
use crate::statistics::holm;

pub struct Comparison<'a> {
    pub(super) runs: &'a [RunReport],
    /// A distinct name for each run, in the order of `runs`.
    pub(super) names: Vec<String>,
    /// Why the runs are ranked and tested on the gates alone, if they are.
    pub(super) why_on_gates: Option<&'static str>,
    /// The figures that stand side by side, in the order of `runs`: over the passes and cases that all share.
    pub(super) summaries: Vec<Summary>,
    pub(super) pairs: Vec<Pair>,
    pub warnings: Vec<String>,
}

/// What `compare --json` prints.
#[derive(Serialize)]
pub struct ComparisonFile<'a> {
    names: &'a [String],
    runs: Vec<SummaryFile<'a>>,
    gates_only: bool,
    pairs: Vec<Value>,
    regressions: Vec<&'a str>,
    warnings: &'a [String],
    patterns: Vec<PatternCount>,
}

fn why_on_gates(runs: &[RunReport]) -> Option<&'static str> {
    let any = |judge_status: JudgeStatus| runs.iter().any(|run| run.judge_status == judge_status);
    let reasons = [
        (any(JudgeStatus::Absent), "not every run has a judge"),
        (!comparability::share_a_judge(runs), "the runs have different judges"),
        (any(JudgeStatus::Unfit), "the judge is unfit"),
        (any(JudgeStatus::Unchecked), "the judge has not taken its check"),
    ];
    reasons.into_iter().find_map(|(applies, reason)| applies.then_some(reason))
}

/// Fewer trials are easier to pass, and other cases may be. Runs that share no case at all keep their own.
pub(super) fn common_ground(summaries: &[&Summary]) -> Vec<Summary> {
    let passes = summaries.iter().map(|summary| summary.passes).min().unwrap_or(1);
    let ids = summaries.iter().map(|summary| summary.cases.iter().map(|case| case.id.as_str()).collect());
    let shared: HashSet<&str> = ids.reduce(|shared, ids| &shared & &ids).unwrap_or_default();
    summaries
        .iter()
        .map(|summary| summary.part(passes, |id| shared.is_empty() || shared.contains(id)))
        .collect()
}

impl<'a> Comparison<'a> {
    pub fn new(runs: &'a [RunReport], allows_other_suites: bool) -> Result<Self> {
        let why_on_gates = why_on_gates(runs);
        let summaries: Vec<&Summary> = runs
            .iter()
            .map(|run| if why_on_gates.is_some() { &run.on_gates } else { &run.summary })
            .collect();
        let mut comparison = Self {
            runs,
            names: distinct_names(runs),
            why_on_gates,
            pairs: metrics::compare(&summaries),
            summaries: common_ground(&summaries),
            warnings: Vec::new(),
        };
        comparison.warnings = comparability::check(runs, &comparison.names, allows_other_suites)?;
        comparison.warnings.extend(
            why_on_gates
                .map(|reason| format!("{reason}, so the runs are ranked and tested on the gates alone")),
        );
        comparison.correct_by_reviews();
        let shortener = PathShortener::of(runs);
        for warning in &mut comparison.warnings {
            *warning = shortener.apply(warning);
        }
        for Pair { first, second, cases, .. } in &comparison.pairs {
            let names = &comparison.names;
            ensure!(
                *cases > 0,
                "{} and {} have no case in common; run them on the same selection",
                names[*first],
                names[*second]
            );
        }
        Ok(comparison)
    }

    /// Gives the pairs of reviewed runs their corrected difference. One that shows a loss is a regression,
    /// whatever the judges.
    fn correct_by_reviews(&mut self) {
        for pair in &mut self.pairs {
            pair.corrected = corrected_difference(&self.runs[pair.first], &self.runs[pair.second]);
        }
        let with_baseline = &mut self.pairs[..self.runs.len().saturating_sub(1)];
        let p_values =
            Vec::from_iter(with_baseline.iter().map(|pair| pair.corrected.map_or(1.0, Estimate::p_value)));
        for (pair, p_value) in with_baseline.iter_mut().zip(holm(&p_values)) {
            // Trials without a score are no fault of the model.
            pair.is_regression |= p_value < SIGNIFICANCE
                && pair.corrected.is_some_and(|difference| difference.value < 0.0)
                && self.runs[pair.second].summary.unscored == 0;
        }
    }

    fn is_settled_by_reviews(&self) -> bool {
        self.runs.iter().all(|run| run.review.as_ref().is_some_and(|review| review.conclusive))
            && self.pairs.iter().all(|pair| pair.corrected.is_some())
    }

    /// Why the lack of a regression proves nothing, if it does not.
    pub fn why_inconclusive(&self) -> Option<String> {
        let unscored: usize = self.runs.iter().map(|run| run.summary.unscored).sum();
        let baseline = &self.runs[0].summary;
        let partial = self.pairs.iter().find(|pair| pair.first == 0 && pair.cases < baseline.cases.len());
        match partial {
            Some(Pair { second, cases, .. }) => Some(format!(
                "{} has only {cases} of the first run's {} cases",
                self.names[*second],
                baseline.cases.len()
            )),
            None if unscored > 0 => Some(format!("{unscored} trials are unscored")),
            None if self.is_settled_by_reviews() => None,
            None => self
                .why_on_gates
                .map(|reason| format!("{reason}, and the gates cannot see what a model says")),
        }
    }

    /// The runs that are significantly worse than the first.
    pub fn regressions(&self) -> Vec<&str> {
        self.pairs
            .iter()
            .filter(|pair| pair.is_regression)
            .map(|pair| self.names[pair.second].as_str())
            .collect()
    }

    /// With `is_local`, the commands work in the current folder; otherwise they name no path.
    pub(super) fn patterns(&self, is_local: bool) -> Patterns {
        let runs = self.runs.iter().zip(&self.summaries).zip(&self.names).map(|((report, summary), name)| {
            CountedRun {
                report,
                summary,
                argument: match is_local {
                    true => report.argument(),
                    false if *name == report.folder_name() => name.clone(),
                    // Two folders have one name.
                    false => "RUN".to_owned(),
                },
            }
        });
        Patterns {
            runs: self.names.clone(),
            ..Patterns::of(&Vec::from_iter(runs), self.why_on_gates.is_some())
        }
    }

    /// The positions of the runs, by falling pass^N.
    pub(super) fn ranked(&self) -> Vec<usize> {
        let rate = |run: &usize| self.summaries[*run].strict.rate();
        let mut ranked = Vec::from_iter(0..self.runs.len());
        ranked.sort_by(|a, b| rate(b).total_cmp(&rate(a)));
        ranked
    }

    /// What follows the names of the figures that are compared.
    pub(super) fn title_suffix(&self) -> &'static str {
        if self.why_on_gates.is_some() { ON_GATES } else { "" }
    }

    pub fn file(&self) -> ComparisonFile<'_> {
        let pair = |pair: &Pair| {
            let mut value = ibb_pyjson::to_value(pair);
            value.set("first", &self.names[pair.first]);
            value.set("second", &self.names[pair.second]);
            value
        };
        ComparisonFile {
            names: &self.names,
            runs: self.runs.iter().map(RunReport::summary_file).collect(),
            gates_only: self.why_on_gates.is_some(),
            pairs: self.pairs.iter().map(pair).collect(),
            regressions: self.regressions(),
            warnings: &self.warnings,
            patterns: self.patterns(true).rows,
        }
    }
}

/// The second run's corrected pass^N less the first's, if both have one over the same cases and passes.
fn corrected_difference(first: &RunReport, second: &RunReport) -> Option<Estimate> {
    let shape = |run: &RunReport| (run.summary.cases.len(), run.summary.passes);
    let before: &Corrected = first.review.as_ref()?.correction.as_ref()?;
    let after = second.review.as_ref()?.correction.as_ref()?;
    let ids: IndexSet<_> = second.summary.cases.iter().map(|case| &case.id).collect();
    let places =
        first.summary.cases.iter().map(|case| ids.get_index_of(&case.id)).collect::<Option<Vec<_>>>()?;
    (shape(first) == shape(second)).then(|| before.difference_to(after, &places))
}

/// The names of the runs' folders, after their places if two are alike.
pub(super) fn distinct_names(runs: &[RunReport]) -> Vec<String> {
    let names: IndexSet<_> = runs.iter().map(RunReport::folder_name).collect();
    if names.len() == runs.len() {
        return Vec::from_iter(names);
    }
    runs.iter().zip(1..).map(|(run, place)| format!("{place}:{}", run.folder_name())).collect()
}
