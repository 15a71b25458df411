//! Memory, prefill and decode with quantised weights, as ratios to bf16. The formats take turns, since a
//! shared machine drifts. `BENCH_QUANTISED` lists checkpoints of the model, in place of those of `--quantize`.

mod common;

use std::{env, fs};

use common::{MIB, median, time};
use ibb_bench::LoadedModel;
use ibb_engine::model::Quantisation;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const PROMPT_TOKENS: usize = 256;
/// Each batch's sequences and steps.
const BATCHES: [(u32, usize); 2] = [(1, 8), (24, 3)];
const ROUNDS: usize = 3;

/// A size in Linux's account of this process.
fn memory(key: &str) -> f64 {
    let status = fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    1024.0 * line.split_whitespace().next().unwrap().parse::<f64>().unwrap()
}

fn load(name: &str, format: Option<Quantisation>) -> (String, LoadedModel) {
    // This resets the peak.
    fs::write("/proc/self/clear_refs", "5").unwrap();
    let before = memory("VmRSS:");
    let model = LoadedModel::load_as(name, &common::device(), 8 * PROMPT_TOKENS, format).unwrap();
    let on_disk = model.weight_files.iter().map(|file| file.metadata().unwrap().len() as f64).sum::<f64>();
    let [held, peak] = ["VmRSS:", "VmHWM:"].map(|key| (memory(key) - before) / on_disk);
    let label = format.map_or(name, |format| format.name());
    println!(
        "{label}: {:.0} MiB on disk; {held:.3}x that in host memory, {peak:.3}x at the peak",
        on_disk / MIB
    );
    (label.to_owned(), model)
}

fn main() {
    if !common::is_benchmarking() {
        return;
    }
    let model = common::model();
    let mut subjects = vec![load(&model, None)];
    match env::var("BENCH_QUANTISED") {
        Ok(names) => subjects.extend(names.split(',').map(|name| load(name, None))),
        Err(_) => subjects.extend([Quantisation::Q8_0, Quantisation::Q4K].map(|own| load(&model, Some(own)))),
    }
    println!(
        "Tokens/s on {}: prefill, and decode of {:?} sequences",
        subjects[0].1.backend,
        BATCHES.map(|batch| batch.0)
    );
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    let mut rates = vec![<[Vec<f64>; 3]>::default(); subjects.len()];
    for _ in 0..ROUNDS {
        let prompt: Vec<u32> = (0..PROMPT_TOKENS).map(|_| rng.random_range(0..40_000)).collect();
        for ((_, subject), rates) in subjects.iter_mut().zip(&mut rates) {
            let mut rate = |sequences: &mut [Vec<u32>], steps: usize| {
                let mut rows = 0;
                let taken = time(|| rows = (0..steps).map(|_| subject.extend(sequences).unwrap()).sum());
                rows as f64 / taken.as_secs_f64()
            };
            rates[0].push(rate(&mut [prompt.clone()], 1));
            for ((batch, steps), rates) in BATCHES.into_iter().zip(&mut rates[1..]) {
                let mut sequences: Vec<_> =
                    (0..batch).map(|own| [&prompt[..], &[batch + own]].concat()).collect();
                rates.push(rate(&mut sequences, steps));
            }
        }
    }
    let rates = Vec::from_iter(rates.into_iter().map(|rates| rates.map(|rates| median(rates).unwrap())));
    for ((label, _), own) in subjects.iter().zip(&rates) {
        let cells = own.iter().zip(rates[0]).map(|(rate, bf16)| format!("{rate:.1} ({:.2}x)", rate / bf16));
        println!("{label}: {}", Vec::from_iter(cells).join(", "));
    }
}
