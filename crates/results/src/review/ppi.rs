//! Prediction-powered inference for a rate (PPI++: Angelopoulos, Duchi and Zrnic, 2023). The judge predicts
//! the outcome of every case, and people's labels on a random sample take its bias out.

use crate::statistics::{Estimate, Z};

/// The judge's outcome of a case, and people's if the case is labelled.
pub type Observation = (bool, Option<bool>);

/// One imaginary case for each pair of outcomes. The normal interval of PPI++ is too narrow when a sample
/// happens to hold few of the judge's errors; this mends it, as Agresti and Coull's mends that of a plain rate.
const PSEUDO_CASES: [Observation; 4] =
    [(false, Some(false)), (false, Some(true)), (true, Some(false)), (true, Some(true))];

/// A rate that has been corrected for the judge's error.
#[derive(Clone, Debug)]
pub struct Corrected {
    pub estimate: Estimate,
    /// The width of the interval from the labels as they were given, before a caller has widened it.
    width: f64,
    /// The fit to the cases as they are, which gives the value.
    pub(super) fit: Fit,
    /// The fit with the imaginary cases, which gives the interval.
    adjusted: Fit,
}

#[derive(Clone, Debug)]
pub(super) struct Fit {
    pub value: f64,
    /// How far the judge is trusted, from 0, where only the labels count, to 1.
    pub lambda: f64,
    /// Each case's share of the estimate's error. Their squares add up to its variance.
    influence: Vec<f64>,
    /// The variance of the labels, and the part of it that the judge's outcomes explain.
    label_variance: f64,
    explained_variance: f64,
}

fn mean(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, count) = values.fold((0.0, 0.0), |(sum, count), value| (sum + value, count + 1.0));
    sum / f64::max(count, 1.0)
}

impl Fit {
    fn of(cases: &[Observation]) -> Self {
        let labelled =
            || cases.iter().filter_map(|&(judge, label)| Some((f64::from(judge), f64::from(label?))));
        let unlabelled =
            || cases.iter().filter(|(_, label)| label.is_none()).map(|&(judge, _)| f64::from(judge));
        let (total, n_labelled) = (cases.len() as f64, labelled().count() as f64);
        let n_unlabelled = total - n_labelled;
        let label_mean = mean(labelled().map(|(_, label)| label));
        let judge_mean = mean(labelled().map(|(judge, _)| judge));
        let unlabelled_mean = mean(unlabelled());
        let covariance = mean(labelled().map(|(judge, label)| judge * label)) - judge_mean * label_mean;
        let overall_mean = mean(cases.iter().map(|&(judge, _)| f64::from(judge)));
        let judge_variance = overall_mean * (1.0 - overall_mean) * total / (total - 1.0).max(1.0);
        let lambda = match judge_variance > 0.0 {
            true => (covariance / judge_variance * n_unlabelled / total).clamp(0.0, 1.0),
            false => 0.0,
        };
        let rectifier = label_mean - lambda * judge_mean;
        let influence = |&(judge, label): &Observation| match label {
            Some(label) => (f64::from(label) - lambda * f64::from(judge) - rectifier) / n_labelled,
            None => lambda * (f64::from(judge) - unlabelled_mean) / n_unlabelled,
        };
        Self {
            value: lambda * unlabelled_mean + rectifier,
            lambda,
            influence: cases.iter().map(influence).collect(),
            label_variance: label_mean * (1.0 - label_mean),
            explained_variance: covariance.max(0.0).powi(2)
                / (judge_mean * (1.0 - judge_mean)).max(f64::EPSILON),
        }
    }

    pub fn standard_error(&self) -> f64 {
        self.influence.iter().map(|share| share * share).sum::<f64>().sqrt()
    }
}

impl Corrected {
    /// At least one case must be labelled.
    pub fn of(cases: &[Observation]) -> Self {
        let fit = Fit::of(cases);
        let adjusted = Fit::of(&[cases, &PSEUDO_CASES].concat());
        let value = fit.value.clamp(0.0, 1.0);
        let margin = Z * adjusted.standard_error();
        let estimate = match cases.iter().map(|(_, label)| label.map(f64::from)).collect::<Option<Vec<_>>>() {
            // With every case labelled, the judge has no part in the figure.
            Some(labels) => Estimate::of_cases(labels),
            None => Estimate {
                value,
                low: (adjusted.value - margin).clamp(0.0, value),
                high: (adjusted.value + margin).clamp(value, 1.0),
            },
        };
        Self { estimate, width: estimate.high - estimate.low, fit, adjusted }
    }

    /// The fewest labelled cases, from `labelled` on, that are expected to give an interval of this width.
    pub fn cases_for_width(&self, width: f64, labelled: usize) -> Option<usize> {
        if self.width <= width {
            return Some(labelled);
        }
        let total = self.fit.influence.len();
        let Fit { label_variance, explained_variance, .. } = self.adjusted;
        // What the judge explains is averaged over all cases, and the rest over the labelled ones.
        let variance = |count: usize| {
            (label_variance - explained_variance) / count as f64 + explained_variance / total as f64
        };
        (labelled + 1..=total).find(|&count| 2.0 * Z * variance(count).sqrt() <= width)
    }

    /// `second` less this rate, by Zou and Donner's MOVER, with the correlation that shared cases give the two.
    /// `places` has the place in `second` of each of this rate's cases.
    pub fn difference_to(&self, second: &Self, places: &[usize]) -> Estimate {
        let pairs = self.fit.influence.iter().zip(places);
        let covariance: f64 = pairs.map(|(share, &place)| share * second.fit.influence[place]).sum();
        let error = |rate: &Self| rate.fit.standard_error().max(rate.adjusted.standard_error());
        let correlation = covariance / (error(self) * error(second));
        let margin = |a: f64, b: f64| (a * a + b * b - 2.0 * correlation * a * b).max(0.0).sqrt();
        let (first, second) = (self.estimate, second.estimate);
        let value = second.value - first.value;
        Estimate {
            value,
            low: (value - margin(second.value - second.low, first.high - first.value)).max(-1.0),
            high: (value + margin(second.high - second.value, first.value - first.low)).min(1.0),
        }
    }
}
