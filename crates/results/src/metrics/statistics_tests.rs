//! Against scipy and statsmodels, through `scripts/make_statistics_fixture.py`, and against simulated runs.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::de::DeserializeOwned;

use super::*;
use crate::statistics::{Flips, holm, kappa};

fn fixture<T: DeserializeOwned>(key: &str) -> Vec<T> {
    let all: serde_json::Value =
        serde_json::from_str(include_str!("../../../../tests/fixtures/statistics.json")).unwrap();
    let rows: Vec<T> = serde_json::from_value(all[key].clone()).unwrap();
    assert!(!rows.is_empty());
    rows
}

#[track_caller]
fn assert_close(actual: &[f64], expected: &[f64]) {
    let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= 1e-6 * b.abs() + 1e-15;
    assert!(
        actual.len() == expected.len() && actual.iter().zip(expected).all(is_close),
        "{actual:?} against {expected:?}"
    );
}

pub(crate) fn case(id: usize, verdicts: Vec<Verdict>) -> CaseOutcome {
    let passed_gates =
        verdicts.iter().map(|verdict| verdict.reason().is_none_or(|reason| reason == "R")).collect();
    CaseOutcome {
        id: id.to_string(),
        caught_by_gates: 0,
        axis: String::new(),
        domain: String::new(),
        verdicts,
        passed_gates,
        sub_scores: Vec::new(),
        regraded: Vec::new(),
    }
}

pub(super) fn verdict(passed: bool) -> Verdict {
    if passed { Verdict::Passed } else { Verdict::Failed("R".to_owned()) }
}

#[test]
fn the_figures_are_those_of_scipy_and_statsmodels() {
    for (count, total, low, high) in fixture::<(usize, usize, f64, f64)>("wilson") {
        let estimate = Estimate::of_counts(count, total);
        assert_close(&[estimate.low, estimate.high], &[low, high]);
    }
    for (lost, gained, cases, p_value, low, high) in fixture::<(usize, usize, usize, f64, f64, f64)>("paired")
    {
        let flips = Flips { lost, gained, cases };
        assert_close(
            &[flips.p_value(), flips.difference().low, flips.difference().high],
            &[p_value, low, high],
        );
    }
    for (p_values, corrected) in fixture::<(Vec<f64>, Vec<f64>)>("holm") {
        assert_close(&holm(&p_values), &corrected);
    }
    for (both, first, second, neither, expected) in fixture::<(usize, usize, usize, usize, f64)>("kappa") {
        let ratings = [
            vec![(true, true); both],
            vec![(true, false); first],
            vec![(false, true); second],
            vec![(false, false); neither],
        ];
        assert_close(&[kappa(&ratings.concat()).unwrap()], &[expected]);
    }
    assert_eq!((kappa(&[]), kappa(&[(true, true)])), (None, None));
    for (passed, passes, k, all, any) in fixture::<(usize, usize, usize, f64, f64)>("draws") {
        let intervals =
            Intervals::of(&[case(0, (0..passes).map(|pass| verdict(pass < passed)).collect())], passes);
        assert_close(&[intervals.pass_hat_k[&k].value, intervals.pass_at_k[&k].value], &[all, any]);
    }
}

const RUNS: usize = 2000;
/// Each case's chance of passing is drawn from one of these lists: alike, all or nothing, mixed, and nearly lost.
const POPULATIONS: [&[f64]; 4] =
    [&[0.6], &[0.0, 1.0, 1.0], &[0.02, 0.1, 0.5, 0.9, 0.98, 1.0], &[0.0, 0.0, 0.0, 0.0, 0.05, 0.1, 0.7]];

fn mean(population: &[f64], rate: impl Fn(f64) -> f64) -> f64 {
    population.iter().map(|&chance| rate(chance)).sum::<f64>() / population.len() as f64
}

fn covers(estimate: Estimate, truth: f64) -> usize {
    usize::from((estimate.low..=estimate.high).contains(&truth))
}

/// With few cases a count takes few values, and no interval covers at exactly 95%.
#[track_caller]
fn assert_coverage(covered: &[usize], cases: usize) {
    let shares: Vec<f64> = covered.iter().map(|&count| count as f64 / RUNS as f64).collect();
    println!("{cases} cases: {shares:?}");
    let allowed = if cases < 100 { 0.92..=1.0 } else { 0.935..=0.97 };
    assert!(shares.iter().all(|share| allowed.contains(share)), "{shares:?} with {cases} cases");
}

#[test]
fn intervals_cover_the_true_rates_however_alike_a_cases_passes_are() {
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    for (population, cases) in
        POPULATIONS.into_iter().flat_map(|population| [(population, 24), (population, 799)])
    {
        let mut covered = [0; 5];
        for _ in 0..RUNS {
            let play = |id| {
                let chance = population[rng.random_range(0..population.len())];
                case(
                    id,
                    (0..3)
                        .map(|_| if rng.random_bool(chance) { Verdict::Passed } else { Verdict::Unscored })
                        .collect(),
                )
            };
            let intervals = Intervals::of(&Vec::from_iter((0..cases).map(play)), 3);
            for k in 1..=3 {
                covered[k - 1] +=
                    covers(intervals.pass_hat_k[&k], mean(population, |chance| chance.powi(k as i32)));
            }
            for k in 2..=3 {
                covered[k + 1] += covers(
                    intervals.pass_at_k[&k],
                    mean(population, |chance| 1.0 - (1.0 - chance).powi(k as i32)),
                );
            }
        }
        assert_coverage(&covered, cases);
    }
}

#[test]
fn a_paired_difference_is_covered_and_equal_models_seldom_differ() {
    let rng = &mut ChaCha8Rng::seed_from_u64(1);
    for (cases, skill) in [(24, 1.0), (24, 0.8), (799, 1.0), (799, 0.95)] {
        let (population, mut covered, mut rejected) = (POPULATIONS[2], 0, 0);
        for _ in 0..RUNS {
            let mut flips = Flips { lost: 0, gained: 0, cases };
            for _ in 0..cases {
                let chance = population[rng.random_range(0..population.len())];
                let [first, second] = [chance, chance * skill].map(|chance| rng.random_bool(chance.powi(3)));
                flips.lost += usize::from(first && !second);
                flips.gained += usize::from(second && !first);
            }
            covered += covers(
                flips.difference(),
                mean(population, |chance| (chance * skill).powi(3) - chance.powi(3)),
            );
            rejected += usize::from(flips.p_value() < SIGNIFICANCE);
        }
        assert_coverage(&[covered], cases);
        assert!(skill < 1.0 || rejected <= RUNS / 20, "{rejected}");
        assert!(skill == 1.0 || cases < 100 || rejected > RUNS * 9 / 10, "{rejected}");
    }
}
