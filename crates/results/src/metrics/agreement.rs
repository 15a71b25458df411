//! Measures how far two scorings of the same transcripts agree.

use std::collections::HashMap;

use super::outcomes::Verdict;
use super::summary::Summary;
use crate::record::{Agreement, AgreementRate, Flip};
use crate::statistics::{Estimate, kappa};

impl AgreementRate {
    /// Takes a pair for each trial of each case: whether it passed before, and whether it passes now.
    pub(crate) fn of(cases: &[Vec<(bool, bool)>]) -> Self {
        let agreed = |pairs: &[(bool, bool)]| pairs.iter().filter(|(before, after)| before == after).count();
        let counts: Vec<_> = cases.iter().map(|pairs| (agreed(pairs), pairs.len())).collect();
        let all = cases.concat();
        Self {
            trials: all.len(),
            agreed: agreed(&all),
            rate: Estimate::of_clusters(&counts),
            kappa: kappa(&all),
        }
    }
}

impl Agreement {
    pub fn between(before: &Summary, after: &Summary) -> Self {
        let later: HashMap<_, _> = after.cases.iter().map(|case| (&case.id, case)).collect();
        let (mut all, mut judged, mut flipped) = (Vec::new(), Vec::new(), Vec::new());
        for (old, new) in before.cases.iter().filter_map(|case| Some((case, later.get(&case.id)?))) {
            let (mut of_case, mut judged_of_case) = (Vec::new(), Vec::new());
            for (index, (was, is)) in old.verdicts.iter().zip(&new.verdicts).enumerate() {
                if was != is {
                    flipped.push(Flip {
                        case_id: old.id.clone(),
                        pass: index + 1,
                        before: was.to_string(),
                        after: is.to_string(),
                    });
                }
                if was.is_decided() && is.is_decided() {
                    let pair = (*was == Verdict::Passed, *is == Verdict::Passed);
                    of_case.push(pair);
                    judged_of_case
                        .extend((old.passed_gates[index] && new.passed_gates[index]).then_some(pair));
                }
            }
            all.push(of_case);
            judged.push(judged_of_case);
        }
        Self { all_trials: AgreementRate::of(&all), judged_trials: AgreementRate::of(&judged), flipped }
    }
}
