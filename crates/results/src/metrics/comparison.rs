//! Runs against each other, case by case, on whether a case passed every time.

use std::collections::HashMap;

use serde::Serialize;

use super::outcomes::{CaseOutcome, Verdict};
use super::summary::Summary;
use crate::statistics::{Estimate, Flips, holm};

pub const SIGNIFICANCE: f64 = 0.05;

#[derive(Serialize)]
pub struct Pair {
    /// The positions of the two runs in the list of runs.
    pub first: usize,
    pub second: usize,
    /// The number of cases that both runs have.
    pub cases: usize,
    pub passes: usize,
    /// The second run's rate less the first's.
    pub difference: Estimate,
    /// That difference, corrected by people's reviews of both runs.
    pub corrected: Option<Estimate>,
    pub p_value: f64,
    /// The p-value after Holm's correction for the number of pairs.
    pub p_corrected: f64,
    /// The ids of the cases that only the second run passed, and of those that only the first did.
    pub gained: Vec<String>,
    pub lost: Vec<String>,
    /// The gained and lost cases that would not have flipped if their unscored trials had passed.
    pub by_unscored: Vec<String>,
    /// Whether the first run is the baseline, and the second is significantly worse even without those cases.
    /// Only the pairs with the baseline are tested, so only they are corrected for.
    pub is_regression: bool,
}

/// Tests every run against every later one.
pub fn compare(runs: &[&Summary]) -> Vec<Pair> {
    let places = (0..runs.len()).flat_map(|first| (first + 1..runs.len()).map(move |second| (first, second)));
    let mut pairs: Vec<Pair> = places.map(|(first, second)| Pair::of(runs, first, second)).collect();
    let corrected = holm(&Vec::from_iter(pairs.iter().map(|pair| pair.p_value)));
    pairs.iter_mut().zip(corrected).for_each(|(pair, corrected)| pair.p_corrected = corrected);

    let with_baseline = &mut pairs[..runs.len().saturating_sub(1)];
    // A pair must differ with its unscored trials, and without them.
    let p_value = |pair: &Pair| pair.p_value.max(pair.scored_flips().p_value());
    let corrected = holm(&Vec::from_iter(with_baseline.iter().map(p_value)));
    for (pair, corrected) in with_baseline.iter_mut().zip(corrected) {
        let scored = pair.scored_flips();
        pair.is_regression =
            scored.lost > scored.gained && pair.difference.value < 0.0 && corrected < SIGNIFICANCE;
    }
    pairs
}

impl Pair {
    fn of(runs: &[&Summary], first: usize, second: usize) -> Self {
        let passes = runs[first].passes.min(runs[second].passes);
        let later: HashMap<_, _> = runs[second].cases.iter().map(|case| (&case.id, case)).collect();
        let passed =
            |case: &CaseOutcome| case.verdicts[..passes].iter().all(|verdict| *verdict == Verdict::Passed);
        let mut cases = 0;
        let mut gained = Vec::new();
        let mut lost = Vec::new();
        let mut by_unscored = Vec::new();
        for (before, &after) in runs[first].cases.iter().filter_map(|case| Some((case, later.get(&case.id)?)))
        {
            cases += 1;
            let (flipped, failing) = match (passed(before), passed(after)) {
                (false, true) => (&mut gained, before),
                (true, false) => (&mut lost, after),
                _ => continue,
            };
            flipped.push(before.id.clone());
            if failing.verdicts[..passes].iter().all(|verdict| verdict.reason().is_none()) {
                by_unscored.push(before.id.clone());
            }
        }
        let flips = Flips { lost: lost.len(), gained: gained.len(), cases };
        let (difference, p_value) = (flips.difference(), flips.p_value());
        Self {
            first,
            second,
            cases,
            passes,
            difference,
            corrected: None,
            p_value,
            p_corrected: p_value,
            gained,
            lost,
            by_unscored,
            is_regression: false,
        }
    }

    /// The position of the better run, if neither chance nor unscored trials can explain the difference.
    pub fn winner(&self) -> Option<usize> {
        let better = if self.difference.value > 0.0 { self.second } else { self.first };
        (self.p_corrected < SIGNIFICANCE && !self.hangs_on_unscored()).then_some(better)
    }

    /// Whether the difference is significant only because unscored trials count as not passed.
    pub fn hangs_on_unscored(&self) -> bool {
        let scored = self.scored_flips();
        let is_reversed = (scored.gained > scored.lost) != (self.difference.value > 0.0);
        self.p_corrected < SIGNIFICANCE && (scored.p_value() >= SIGNIFICANCE || is_reversed)
    }

    fn scored_flips(&self) -> Flips {
        let count = |ids: &[String]| ids.iter().filter(|id| !self.by_unscored.contains(id)).count();
        Flips { lost: count(&self.lost), gained: count(&self.gained), cases: self.cases }
    }
}
