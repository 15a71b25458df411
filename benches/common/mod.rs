//! What the benchmarks share.
#![allow(dead_code, reason = "each benchmark uses its own part")]

#[path = "../../tests/common/mod.rs"]
pub mod files;

use std::process::{Command, Stdio};
use std::rc::Rc;
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use criterion::{Criterion, SamplingMode, Throughput};
#[cfg(feature = "cuda")]
use ibb_kernels::cuda::{Cuda, Routes};
use ibb_kernels::{Cpu, Roofline, SimdLevel};
use serde_json::Value;

pub const MIB: f64 = (1 << 20) as f64;

/// `cargo test --all-targets` runs the benchmarks too, and should not download a model.
pub fn is_benchmarking() -> bool {
    env::args().any(|argument| argument == "--bench")
}

pub fn model() -> String {
    env::var("BENCH_MODEL").unwrap_or_else(|_| "ibm-granite/granite-4.0-350m".to_owned())
}

/// `cpu`, or in a CUDA build a GPU such as `cuda:0`.
pub fn device() -> String {
    env::var("BENCH_DEVICE").unwrap_or_else(|_| "cpu".to_owned())
}

/// The GPU backend with its fastest routes, if the device is a GPU.
#[cfg(feature = "cuda")]
pub fn gpu() -> Option<Cuda> {
    let ordinal = device().strip_prefix("cuda:")?.parse().expect("BENCH_DEVICE is cpu or cuda:N");
    Some(Cuda::new(ordinal, Routes::fastest(), false).unwrap())
}

pub type Gauge = Box<dyn Fn() -> f64>;

/// Returns two gauges that measure the device when called: its FLOP/s, and its bytes a second.
pub fn ceilings() -> (Gauge, Gauge) {
    #[cfg(feature = "cuda")]
    if let Some(gpu) = gpu() {
        // A GPU is measured only once, since the model will then fill its memory.
        let ceilings = gpu.roofline(8192).unwrap();
        gpu.free_bytes().unwrap();
        return (Box::new(move || ceilings.flops), Box::new(move || ceilings.bandwidth));
    }
    let ceilings = Rc::new(Roofline::new(Box::leak(Box::new(cpu()))).unwrap());
    let twin = ceilings.clone();
    (Box::new(move || ceilings.flops()), Box::new(move || twin.bandwidth()))
}

/// The CPU backend of a run with default settings.
pub fn cpu() -> Cpu {
    assert_eq!(device(), "cpu", "this benchmark, or this build, has no other device");
    Cpu::new(SimdLevel::from_environment().unwrap(), thread::available_parallelism().unwrap().get()).unwrap()
}

pub fn time(work: impl FnOnce()) -> Duration {
    let start = Instant::now();
    work();
    start.elapsed()
}

pub fn median(mut values: Vec<f64>) -> Option<f64> {
    values.sort_unstable_by(f64::total_cmp);
    values.get(values.len() / 2).copied()
}

/// Benchmarks `work`, which returns the time that counts. Returns its `elements` a second at the
/// median, unless a filter skipped it.
pub fn measure(
    criterion: &mut Criterion,
    (group, name): (&str, &str),
    elements: usize,
    mut work: impl FnMut() -> Duration,
) -> Option<f64> {
    let mut seconds = Vec::new();
    let mut group = criterion.benchmark_group(group);
    group.sample_size(10).sampling_mode(SamplingMode::Flat).throughput(Throughput::Elements(elements as u64));
    group.bench_function(name, |bencher| {
        bencher.iter_custom(|count| {
            (0..count).map(|_| work()).inspect(|elapsed| seconds.push(elapsed.as_secs_f64())).sum()
        });
    });
    median(seconds).map(|median| elements as f64 / median)
}

pub struct Finished {
    pub summary: Value,
    pub seconds: f64,
    /// The peak resident memory, which is zero on systems without `/proc`.
    pub peak_bytes: f64,
}

/// `ibb-local run --json` with more arguments. The candidate judges itself, fit or not.
pub fn run_command() -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_ibb-local"));
    command.args(["run", "--json", "--accept-judge", "--devices", &device()]).stdout(Stdio::piped());
    command
}

pub fn finish(command: &mut Command) -> Finished {
    let start = Instant::now();
    let child = command.spawn().unwrap();
    let status_file = format!("/proc/{}/status", child.id());
    let watcher = thread::spawn(move || {
        let high_water = || {
            let status = fs::read_to_string(&status_file).ok()?;
            status.split_once("VmHWM:")?.1.split_whitespace().next()?.parse::<f64>().ok()
        };
        std::iter::from_fn(high_water)
            .inspect(|_| thread::sleep(Duration::from_millis(20)))
            .fold(0.0, f64::max)
    });
    let output = child.wait_with_output().unwrap();
    let seconds = start.elapsed().as_secs_f64();
    assert!(output.status.success(), "{command:?} failed");
    Finished {
        summary: serde_json::from_slice(&output.stdout).unwrap(),
        seconds,
        peak_bytes: 1024.0 * watcher.join().unwrap(),
    }
}
