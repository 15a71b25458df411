//! Prefill and decode with quantised weights, as ratios to bf16. The formats take turns, since a shared
//! machine drifts.

mod common;

use common::{median, time};
use ibb_bench::LoadedModel;
use ibb_engine::model::Quantisation;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const FORMATS: [Option<Quantisation>; 3] = [None, Some(Quantisation::Q8_0), Some(Quantisation::Q4K)];
const PROMPT_TOKENS: usize = 256;
const BATCHES: [usize; 2] = [1, 24];
const STEPS: usize = 4;
const ROUNDS: usize = 3;

fn main() {
    if !common::is_benchmarking() {
        return;
    }
    let mut subjects = FORMATS.map(|format| {
        LoadedModel::load_as(&common::model(), &common::device(), 8 * PROMPT_TOKENS, format).unwrap()
    });
    println!(
        "{} on {}: tokens/s of prefill, and of decode in batches of {BATCHES:?}",
        common::model(),
        subjects[0].backend
    );
    let (mut rng, mut rates) = (ChaCha8Rng::seed_from_u64(0), <[[Vec<f64>; 3]; 3]>::default());
    for _ in 0..ROUNDS {
        let prompt: Vec<u32> = (0..PROMPT_TOKENS).map(|_| rng.random_range(0..40_000)).collect();
        for (subject, rates) in subjects.iter_mut().zip(&mut rates) {
            let mut rate = |sequences: &mut [Vec<u32>], steps: usize| {
                let mut rows = 0;
                let taken = time(|| rows = (0..steps).map(|_| subject.extend(sequences).unwrap()).sum());
                rows as f64 / taken.as_secs_f64()
            };
            rates[0].push(rate(&mut [prompt.clone()], 1));
            for (batch, rates) in BATCHES.into_iter().zip(&mut rates[1..]) {
                let mut sequences: Vec<_> =
                    (0..batch as u32).map(|own| [&prompt[..], &[batch as u32 + own]].concat()).collect();
                rates.push(rate(&mut sequences, STEPS));
            }
        }
    }
    let rates = rates.map(|rates| rates.map(|rates| median(rates).unwrap()));
    for (format, own) in FORMATS.into_iter().zip(rates) {
        let cells: Vec<_> =
            own.iter().zip(rates[0]).map(|(rate, bf16)| format!("{rate:.0} ({:.2}x)", rate / bf16)).collect();
        println!("{}: {}", format.map_or("bf16", Quantisation::name), cells.join(", "));
    }
}
