//! The outcomes of all cases, folded into the figures of a run.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use indexmap::IndexMap;
use serde::Serialize;

use super::intervals::Intervals;
use super::outcomes::{self, CaseOutcome, Verdict};
use super::pass_at_k;
use super::share::{Share, strict_by};
use crate::record::RunRecord;

#[derive(Debug)]
pub struct Summary {
    pub passes: usize,
    /// Cases that passed every time: pass^N.
    pub strict: Share,
    /// Cases that passed at least once: pass@N.
    pub any: Share,
    /// Trials that passed.
    pub single_shot: Share,
    pub unscored: usize,
    /// The number of failed trials for each reason, most frequent first.
    pub fail_reasons: IndexMap<String, usize>,
    /// How many cases passed 0, 1, ..., N times.
    pub k_distribution: Vec<usize>,
    pub quality: Vec<Quality>,
    pub by_axis: BTreeMap<String, Share>,
    pub by_domain: BTreeMap<String, Share>,
    /// pass@k as whole percentages for k = 1..N. It is empty in a run with a single pass.
    pub pass_at_k: Vec<usize>,
    pub gates_only: GatesOnly,
    pub intervals: Intervals,
    pub cases: Vec<CaseOutcome>,
}

#[derive(Debug, Serialize)]
pub struct Quality {
    pub metric: String,
    pub mean: f64,
    pub n: usize,
}

/// The figures when a trial only has to pass the gates and stay within the tool limit.
#[derive(Debug, Serialize)]
pub struct GatesOnly {
    pub strict_pass: usize,
    pub strict_rate: f64,
    pub mean_single_shot: f64,
}

/// Reads the scores under `run`, for the cases and passes of `record`.
pub fn summarize(run: &Path, record: &RunRecord) -> Summary {
    let mut summary = fold(outcomes::read(run, record), record.passes);
    // Means over only the trials that passed the gates would flatter the model.
    if record.is_verdict_only() {
        summary.quality.clear();
    }
    summary
}

pub(super) fn fold(cases: Vec<CaseOutcome>, passes: usize) -> Summary {
    let cases_where = |holds: &dyn Fn(&CaseOutcome) -> bool| Share {
        count: cases.iter().filter(|case| holds(case)).count(),
        total: cases.len(),
    };
    let trials = |count: fn(&CaseOutcome) -> usize| Share {
        count: cases.iter().map(count).sum(),
        total: cases.len() * passes,
    };
    let strict_on_gates = cases_where(&|case| !case.passed_gates.contains(&false));
    Summary {
        passes,
        strict: cases_where(&|case| case.passed_all()),
        any: cases_where(&|case| case.passed_trials() > 0),
        single_shot: trials(|case| case.passed_trials()),
        unscored: trials(|case| case.count(&Verdict::Unscored)).count,
        fail_reasons: fail_reasons(&cases),
        k_distribution: (0..=passes).map(|k| cases_where(&|case| case.passed_trials() == k).count).collect(),
        quality: quality(&cases),
        by_axis: strict_by(&cases, |case| &case.axis),
        by_domain: strict_by(&cases, |case| &case.domain),
        pass_at_k: pass_at_k::percentages(
            &cases.iter().map(|case| case.passed_trials()).collect::<Vec<_>>(),
            passes,
        ),
        gates_only: GatesOnly {
            strict_pass: strict_on_gates.count,
            strict_rate: strict_on_gates.rate(),
            mean_single_shot: trials(|case| case.passed_gates.iter().filter(|&&passed| passed).count())
                .rate(),
        },
        intervals: Intervals::of(&cases, passes),
        cases,
    }
}

impl Summary {
    /// The figures with a judge that passes everything. Unscored trials still count as not passed.
    pub fn on_gates(&self) -> Self {
        fold(self.cases.iter().map(CaseOutcome::on_gates).collect(), self.passes)
    }

    /// The rates over the first `passes` passes of the cases that `keeps`, without the quality figures.
    pub fn part(&self, passes: usize, keeps: impl Fn(&str) -> bool) -> Self {
        let shortened = |case: &CaseOutcome| CaseOutcome {
            verdicts: case.verdicts[..passes].to_vec(),
            passed_gates: case.passed_gates[..passes].to_vec(),
            sub_scores: Vec::new(),
            ..case.clone()
        };
        fold(self.cases.iter().filter(|case| keeps(&case.id)).map(shortened).collect(), passes)
    }

    /// The cases that no gate has failed. Neither a judge nor the unscored trials can raise pass^N above it.
    pub fn upper_bound(&self) -> Share {
        let may_pass =
            |case: &&CaseOutcome| case.on_gates().verdicts.iter().all(|verdict| verdict.reason().is_none());
        Share { count: self.cases.iter().filter(may_pass).count(), total: self.cases.len() }
    }

    /// The number of scores that `grade` has changed.
    pub fn regraded(&self) -> usize {
        self.cases.iter().map(|case| case.regraded.len()).sum()
    }

    /// avg@N. As in the reference harness, it averages percentages that are already rounded.
    pub fn average_pass_at_k(&self) -> usize {
        (self.pass_at_k.iter().sum::<usize>() as f64 / self.passes as f64).round_ties_even() as usize
    }
}

fn fail_reasons(cases: &[CaseOutcome]) -> IndexMap<String, usize> {
    let mut counts = IndexMap::new();
    for reason in cases.iter().flat_map(|case| &case.verdicts).filter_map(Verdict::reason) {
        *counts.entry(reason.to_owned()).or_insert(0) += 1;
    }
    counts.sort_by_key(|_, count| Reverse(*count));
    counts
}

fn quality(cases: &[CaseOutcome]) -> Vec<Quality> {
    let mut by_metric: BTreeMap<&String, Vec<f64>> = BTreeMap::new();
    for (metric, value) in cases.iter().flat_map(|case| &case.sub_scores) {
        by_metric.entry(metric).or_default().push(*value);
    }
    let summarize = |(metric, values): (&String, Vec<f64>)| Quality {
        metric: metric.clone(),
        mean: values.iter().sum::<f64>() / values.len() as f64,
        n: values.len(),
    };
    by_metric.into_iter().map(summarize).collect()
}
