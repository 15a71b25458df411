use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde::Deserialize;

use super::ppi::{Corrected, Observation};
use crate::statistics::{Estimate, Z};

const CASES: usize = 799;
const RUNS: usize = 2000;
/// The chances that the judge passes a case that should fail, and that it fails one that should pass.
const JUDGES: [(f64, f64); 7] =
    [(0.05, 0.05), (0.15, 0.15), (0.3, 0.3), (0.05, 0.0), (0.3, 0.0), (0.0, 0.05), (0.0, 0.3)];

#[derive(Deserialize)]
struct Fixture {
    samples: Vec<Expected>,
}

#[derive(Deserialize)]
struct Expected {
    /// Numbers of cases by the judge's outcome, and then by the label: failed, passed or none.
    counts: [[usize; 3]; 2],
    value: f64,
    interval: [f64; 2],
    adjusted_interval: [f64; 2],
}

#[test]
fn the_figures_are_those_of_ppi_python() {
    let fixture: Fixture = serde_json::from_str(include_str!("../../../../tests/fixtures/ppi.json")).unwrap();
    assert!(fixture.samples.len() > 20);
    for Expected { counts, value, interval, adjusted_interval } in fixture.samples {
        let mut cases = Vec::new();
        for (judge, counts) in [false, true].into_iter().zip(counts) {
            for (label, count) in [Some(false), Some(true), None].into_iter().zip(counts) {
                cases.extend(vec![(judge, label); count]);
            }
        }
        let Corrected { estimate, fit, .. } = Corrected::of(&cases);
        let margin = Z * fit.standard_error();
        for (ours, theirs) in [
            (fit.value, value),
            (fit.value - margin, interval[0]),
            (fit.value + margin, interval[1]),
            (estimate.low, adjusted_interval[0].max(0.0)),
            (estimate.high, adjusted_interval[1].min(1.0)),
        ] {
            assert!((ours - theirs).abs() < 1e-9, "{counts:?}: {ours} against {theirs}");
        }
    }
}

fn observe(
    truth: bool,
    (false_pass, false_fail): (f64, f64),
    is_labelled: bool,
    rng: &mut ChaCha8Rng,
) -> Observation {
    (rng.random_bool(if truth { 1.0 - false_fail } else { false_pass }), is_labelled.then_some(truth))
}

fn simulate(rate: f64, judge: (f64, f64), labelled: usize, rng: &mut ChaCha8Rng) -> Vec<Observation> {
    (0..CASES).map(|index| observe(rng.random_bool(rate), judge, index < labelled, rng)).collect()
}

fn width(estimate: Estimate) -> f64 {
    estimate.high - estimate.low
}

#[test]
fn the_interval_covers_the_truth_and_is_narrower_than_that_of_the_reviews_alone() {
    let rng = &mut ChaCha8Rng::seed_from_u64(0);
    for (judge, labelled) in JUDGES.into_iter().flat_map(|judge| [50, 100, 200].map(|count| (judge, count))) {
        for rate in [0.2, 0.5, 0.8] {
            let (mut covered, mut ours, mut alone) = (0, 0.0, 0.0);
            for _ in 0..RUNS {
                let cases = simulate(rate, judge, labelled, rng);
                let estimate = Corrected::of(&cases).estimate;
                covered += usize::from((estimate.low..=estimate.high).contains(&rate));
                ours += width(estimate) / RUNS as f64;
                let passed = cases.iter().filter(|(_, label)| *label == Some(true)).count();
                alone += width(Estimate::of_counts(passed, labelled)) / RUNS as f64;
            }
            let outcome =
                format!("{judge:?} {labelled} {rate}: covered {covered}, width {ours:.3} against {alone:.3}");
            println!("{outcome}");
            assert!(100 * covered >= 93 * RUNS, "{outcome}");
            assert!(ours < alone, "{outcome}");
        }
    }
}

#[test]
fn the_interval_of_a_difference_covers_the_truth_whether_or_not_the_samples_are_the_same() {
    let rng = &mut ChaCha8Rng::seed_from_u64(1);
    let places = Vec::from_iter(0..CASES);
    for judge in [(0.05, 0.05), (0.3, 0.0), (0.3, 0.3)] {
        let widths = [0, 100].map(|shift| {
            let (mut covered, mut total_width) = (0, 0.0);
            for _ in 0..RUNS {
                // The same cases are hard for both models, and the second passes a tenth more of them.
                let difficulties = Vec::from_iter((0..CASES).map(|_| rng.random::<f64>()));
                let [first, second] = [(0.5, 0), (0.6, shift)].map(|(rate, start)| {
                    let case = |index| {
                        observe(difficulties[index] < rate, judge, (start..start + 100).contains(&index), rng)
                    };
                    Corrected::of(&Vec::from_iter((0..CASES).map(case)))
                });
                let difference = first.difference_to(&second, &places);
                covered += usize::from((difference.low..=difference.high).contains(&0.1));
                total_width += width(difference);
            }
            println!("difference {judge:?} {shift}: covered {covered}");
            assert!(100 * covered >= 93 * RUNS, "{judge:?} {shift}: {covered}");
            total_width
        });
        assert!(widths[0] < widths[1] || judge == (0.05, 0.05), "{judge:?}: {widths:?}");
    }
}

#[test]
fn the_advised_number_of_cases_gives_about_the_wanted_width() {
    let rng = &mut ChaCha8Rng::seed_from_u64(2);
    for judge in JUDGES {
        let reached = (0..100).map(|_| {
            let pilot = Corrected::of(&simulate(0.5, judge, 50, rng));
            assert_eq!([0.02, 0.9].map(|width| pilot.cases_for_width(width, 50)), [None, Some(50)]);
            width(
                Corrected::of(&simulate(0.5, judge, pilot.cases_for_width(0.12, 50).unwrap(), rng)).estimate,
            )
        });
        let mean = reached.sum::<f64>() / 100.0;
        assert!((0.10..0.125).contains(&mean), "{judge:?}: {mean}");
    }
}
