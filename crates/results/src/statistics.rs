//! Intervals and tests. Passes of one case resemble each other, so the case is always the unit.

use serde::{Deserialize, Serialize};
use statrs::distribution::{Binomial, ContinuousCDF, DiscreteCDF, Normal};

/// The normal distribution's 97.5th percentile.
pub const Z: f64 = 1.959_963_984_540_054;

/// A figure and its 95% interval.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Estimate {
    pub value: f64,
    pub low: f64,
    pub high: f64,
}

impl Estimate {
    /// The mean of each case's rate, from 0 to 1.
    ///
    /// Where cases pass or fail whole, this is Wilson's interval. Rates between the two vary less, and
    /// count as that many more cases. Their variance is first drawn towards the greatest possible, by
    /// the weight of Z² cases, since a few equal rates prove little.
    pub fn of_cases(rates: impl IntoIterator<Item = f64>) -> Self {
        Self::weighted(&Vec::from_iter(rates.into_iter().map(|rate| (rate, 1.0))))
    }

    /// The share of all trials, where cases have unequal numbers of them. Each case gives a count and a total.
    pub fn of_clusters(clusters: &[(usize, usize)]) -> Self {
        let clusters = clusters.iter().filter(|(_, total)| *total > 0);
        Self::weighted(&Vec::from_iter(
            clusters.map(|&(count, total)| (count as f64 / total as f64, total as f64)),
        ))
    }

    /// The mean of the groups' rates, whatever their sizes. Each group gives a count and a total of cases.
    pub(crate) fn of_groups(groups: &[(usize, usize)]) -> Self {
        let cases = |&(count, total): &(usize, usize)| {
            (0..total).map(move |index| (f64::from(index < count), 1.0 / total as f64))
        };
        Self::weighted(&Vec::from_iter(groups.iter().flat_map(cases)))
    }

    fn weighted(rates: &[(f64, f64)]) -> Self {
        if rates.is_empty() {
            return Self { value: 0.0, low: 0.0, high: 1.0 };
        }
        let sum = |term: &dyn Fn(f64, f64) -> f64| {
            rates.iter().map(|&(rate, weight)| term(rate, weight)).sum::<f64>()
        };
        let (weights, squares) = (sum(&|_, weight| weight), sum(&|_, weight| weight * weight));
        // This is Kish's effective sample size, which for equal weights is the number of cases.
        let count = weights * weights / squares;
        let mean = (sum(&|rate, weight| rate * weight) / weights).clamp(0.0, 1.0);
        let (observed, greatest) =
            (sum(&|rate, weight| (weight * (rate - mean)).powi(2)) / squares, mean * (1.0 - mean));
        let variance = (count * observed + Z * Z * greatest) / (count + Z * Z);
        let effective_count = if greatest > 0.0 { count * greatest / variance } else { count };

        let (centre, scale) = (mean + Z * Z / (2.0 * effective_count), 1.0 + Z * Z / effective_count);
        let half_width =
            Z * (greatest / effective_count + Z * Z / (4.0 * effective_count * effective_count)).sqrt();
        Self {
            value: mean,
            low: ((centre - half_width) / scale).clamp(0.0, mean),
            high: ((centre + half_width) / scale).clamp(mean, 1.0),
        }
    }

    /// The two-sided p-value of a difference, taking its interval for a normal one on the side towards zero.
    pub(crate) fn p_value(self) -> f64 {
        let margin = if self.value < 0.0 { self.high - self.value } else { self.value - self.low };
        2.0 * Normal::standard().sf(Z * self.value.abs() / margin.max(f64::EPSILON))
    }

    pub fn of_counts(count: usize, total: usize) -> Self {
        Self::of_cases((0..total).map(|index| f64::from(index < count)))
    }
}

/// Of `cases` that two runs share, those that only the first passed and those that only the second did.
#[derive(Clone, Copy)]
pub struct Flips {
    pub lost: usize,
    pub gained: usize,
    pub cases: usize,
}

impl Flips {
    /// The second run's rate less the first's, with Tango's score interval.
    pub fn difference(self) -> Estimate {
        let [lost, gained, cases] = [self.lost, self.gained, self.cases.max(1)].map(|count| count as f64);
        let value = (gained - lost) / cases;
        let is_plausible = |difference: f64| {
            // The likeliest chance of losing a case, given the difference, solves a quadratic.
            let linear = (2.0 * cases - gained + lost) * difference - lost - gained;
            let constant = -lost * difference * (1.0 - difference);
            let losing =
                ((linear * linear - 8.0 * cases * constant).max(0.0).sqrt() - linear) / (4.0 * cases);
            let variance = cases * (2.0 * losing + difference * (1.0 - difference));
            (cases * (value - difference)).powi(2) <= Z * Z * variance
        };
        let edge = |limit: f64| {
            let halve = |(inside, outside): (f64, f64), _| {
                let middle = inside.midpoint(outside);
                if is_plausible(middle) { (middle, outside) } else { (inside, middle) }
            };
            (0..60).fold((value, limit), halve).0
        };
        Estimate { value, low: edge(-1.0), high: edge(1.0) }
    }

    /// McNemar's exact test, two-sided.
    pub fn p_value(self) -> f64 {
        let tail = Binomial::new(0.5, (self.lost + self.gained) as u64)
            .map(|flips| flips.cdf(self.lost.min(self.gained) as u64));
        tail.map_or(1.0, |tail| (2.0 * tail).min(1.0))
    }
}

/// Holm's correction, which holds however the tests depend on each other.
pub fn holm(p_values: &[f64]) -> Vec<f64> {
    let mut order: Vec<usize> = (0..p_values.len()).collect();
    order.sort_by(|&a, &b| p_values[a].total_cmp(&p_values[b]));
    let mut corrected = p_values.to_vec();
    let mut floor = 0.0_f64;
    for (rank, index) in order.into_iter().enumerate() {
        floor = floor.max(p_values[index] * (p_values.len() - rank) as f64).min(1.0);
        corrected[index] = floor;
    }
    corrected
}

/// Cohen's kappa for two raters' yes and no. It has no value where both always said the same thing.
pub fn kappa(ratings: &[(bool, bool)]) -> Option<f64> {
    let share = |holds: fn(&(bool, bool)) -> bool| {
        ratings.iter().filter(|pair| holds(pair)).count() as f64 / ratings.len() as f64
    };
    let (first, second, agreed) =
        (share(|pair| pair.0), share(|pair| pair.1), share(|pair| pair.0 == pair.1));
    let by_chance = first * second + (1.0 - first) * (1.0 - second);
    Some((agreed - by_chance) / (1.0 - by_chance)).filter(|kappa| kappa.is_finite())
}
