//! A judge's verdicts against people's.

use serde::Serialize;

use super::trials::ReviewedTrial;
use crate::record::ReviewVerdict;
use crate::statistics::{Estimate, kappa};

#[derive(Debug, Serialize)]
pub struct JudgeErrors {
    /// The trials on which people reached a verdict.
    pub trials: usize,
    /// Of those with a verdict of the judge too: how many people failed, and how many they passed.
    pub should_fail: usize,
    pub should_pass: usize,
    pub false_passes: usize,
    pub false_fails: usize,
    pub false_pass_rate: Option<Estimate>,
    pub false_fail_rate: Option<Estimate>,
    pub kappa: Option<f64>,
}

impl JudgeErrors {
    /// The trials of a case must be neighbours, since the intervals take the case as their unit.
    pub fn of<'a>(trials: impl Iterator<Item = &'a ReviewedTrial>) -> Self {
        let decided = Vec::from_iter(trials.filter(|trial| trial.verdict.is_some()));
        let passes = |verdict| verdict == ReviewVerdict::Pass;
        let pair = |trial: &&ReviewedTrial| Some((passes(trial.judge?), passes(trial.verdict?)));
        let cases = decided.chunk_by(|a, b| a.case_id == b.case_id);
        let cases: Vec<Vec<_>> = cases.map(|trials| trials.iter().filter_map(pair).collect()).collect();
        let errors_where = |should_pass: bool| {
            let count = |pairs: &Vec<(bool, bool)>| {
                let among = pairs.iter().filter(|(_, people)| *people == should_pass);
                (among.clone().filter(|(judge, people)| judge != people).count(), among.count())
            };
            let counts = Vec::from_iter(cases.iter().map(count));
            let wrong: usize = counts.iter().map(|(wrong, _)| wrong).sum();
            let total: usize = counts.iter().map(|(_, total)| total).sum();
            (wrong, total, (total > 0).then(|| Estimate::of_clusters(&counts)))
        };
        let (false_passes, should_fail, false_pass_rate) = errors_where(false);
        let (false_fails, should_pass, false_fail_rate) = errors_where(true);
        Self {
            trials: decided.len(),
            should_fail,
            should_pass,
            false_passes,
            false_fails,
            false_pass_rate,
            false_fail_rate,
            kappa: kappa(&cases.concat()),
        }
    }
}
