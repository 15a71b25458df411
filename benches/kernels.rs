//! The kernels at granite-4.0-350m's shapes. For the matmuls, an element is a floating-point operation.

mod common;

use std::hint::black_box;

use candle_core::quantized::{GgmlDType, QMatMul, QTensor};
use candle_core::{Device, Module, Tensor};
use criterion::measurement::WallTime;
use criterion::{BenchmarkGroup, BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use ibb_engine::model::Quantisation;
use ibb_kernels::{
    Attention, Backend, Batch, HeadTransform, Heads, NarrowRows, PAGE_TOKENS, PoolBatch, Row, SampleRequest,
    SamplingParams, SlotWrite, ThreadPool,
};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;
use rayon::prelude::*;

fn random(rows: usize, width: usize) -> Tensor {
    Tensor::randn(0_f32, 1.0, (rows, width), &Device::Cpu).unwrap()
}

const INPUTS: usize = 1024;
const OUTPUTS: usize = 4096;
/// This many layers have more weights than any CPU cache holds, as in a model.
const LAYERS: usize = 48;

/// Benchmarks a matmul through each layer, and sets the group's throughput for that many rows.
fn matmuls<B: Backend>(
    group: &mut BenchmarkGroup<WallTime>,
    id: BenchmarkId,
    backend: &B,
    layers: &[B::Matrix],
    values: &Tensor,
) {
    let mut x = backend.empty_operand().unwrap();
    let mut out = backend.empty().unwrap();
    backend.operand(&backend.upload(values).unwrap(), None, &mut x).unwrap();
    group
        .sample_size(10)
        .throughput(Throughput::Elements((2 * values.elem_count() * OUTPUTS * layers.len()) as u64));
    group.bench_function(id, |bencher| {
        bencher.iter(|| {
            layers
                .iter()
                .try_for_each(|layer| backend.linear(&x, layer, &mut out))
                .and_then(|()| backend.wait())
                .unwrap()
        });
    });
}

fn linear(criterion: &mut Criterion, backend: &impl Backend) {
    let weights = random(OUTPUTS, INPUTS);
    let layers: Vec<_> = (0..LAYERS).map(|_| backend.matrix(&weights).unwrap()).collect();
    let mut group = criterion.benchmark_group("linear");
    for rows in [1, 6, 16, 64, 256] {
        matmuls(&mut group, BenchmarkId::from_parameter(rows), backend, &layers, &random(rows, INPUTS));
    }
}

/// Compares our quantised matmul with candle's on the CPU, which keeps a second copy of the weights.
fn quantised(criterion: &mut Criterion, backend: &impl Backend) {
    let weights = random(OUTPUTS, INPUTS);
    for (format, dtype) in [(Quantisation::Q8_0, GgmlDType::Q8_0), (Quantisation::Q4K, GgmlDType::Q4K)] {
        let rows =
            NarrowRows::random(format.layout(INPUTS), OUTPUTS, false, &mut ChaCha8Rng::seed_from_u64(0));
        let ours: Vec<_> = (0..LAYERS).map(|_| backend.narrow_matrix(&rows).unwrap()).collect();
        let theirs: Vec<_> = (0..LAYERS)
            .into_par_iter()
            .map(|_| QMatMul::from_qtensor(QTensor::quantize(&weights, dtype).unwrap()).unwrap())
            .collect();
        let mut group = criterion.benchmark_group(format.name());
        for rows in [1, 24, 256] {
            let values = random(rows, INPUTS);
            matmuls(&mut group, BenchmarkId::new("ours", rows), backend, &ours, &values);
            group.bench_function(BenchmarkId::new("candle", rows), |bencher| {
                bencher.iter(|| {
                    theirs.iter().for_each(|layer| drop(black_box(layer.forward(&values).unwrap())))
                });
            });
        }
    }
}

fn attention<B: Backend>(criterion: &mut Criterion, backend: &B) {
    let heads = Heads { query: 16, key_value: 4, size: 64 };
    let sequences = 64;
    let depth = 2048;
    let width = heads.query_width() + 2 * heads.key_width();
    let blocks = depth / PAGE_TOKENS;
    let tables: Vec<u32> = (0..(sequences * blocks) as u32).collect();
    let mut cache = backend.cache(heads, tables.len()).unwrap();
    let mut plan = B::Plan::default();
    let projected = random(256, width);
    let transform =
        HeadTransform { heads, query_norm: None, key_norm: None, value_norm: None, cos_sin: None };
    for first_page in tables.iter().step_by(256 / PAGE_TOKENS) {
        let write = |row: u32| SlotWrite {
            row,
            page: first_page + row / PAGE_TOKENS as u32,
            slot: row % PAGE_TOKENS as u32,
        };
        let pool = PoolBatch { writes: (0..256).map(write).collect(), ..PoolBatch::default() };
        let rows = vec![Row { token: 0, position: 0, table: 0 }; 256];
        let batch = Batch { rows, pools: vec![pool], ..Batch::default() };
        let mut qkv = backend.upload(&projected).unwrap();
        let step = backend.begin(&batch, &[], &mut plan).unwrap();
        backend.rope_and_store(&mut qkv, &transform, Some((&mut cache, &step, 0))).unwrap();
    }

    let row = |sequence: usize, position: usize| Row {
        token: 0,
        position: position as u32,
        table: (sequence * blocks) as u32,
    };
    let prefill: Vec<Row> = (depth - 256..depth).map(|position| row(0, position)).collect();
    let decode: Vec<Row> = (0..sequences).map(|sequence| row(sequence, depth - 1)).collect();
    let mut group = criterion.benchmark_group("attention");
    for (name, rows) in [("prefill", prefill), ("decode", decode)] {
        let keys: usize = rows.iter().map(|row| row.visible(None).len()).sum();
        let qkv = backend.upload(&projected.narrow(0, 0, rows.len()).unwrap()).unwrap();
        let batch = Batch { rows, ..Batch::default() };
        let mut out = backend.empty_operand().unwrap();
        let attentions = [Attention {
            heads,
            scale: 0.125,
            window: None,
            latent_rank: None,
            rows: &batch.rows,
            tables: &tables,
        }];
        let step = backend.begin(&batch, &attentions, &mut plan).unwrap();
        group.sample_size(10).throughput(Throughput::Elements((4 * keys * heads.query_width()) as u64));
        group.bench_function(name, |bencher| {
            bencher.iter(|| {
                backend
                    .attend(&qkv, &cache, (&step, 0), None, &mut out)
                    .and_then(|()| backend.wait())
                    .unwrap()
            })
        });
    }
}

/// Benchmarks the sampler. An element is one sampled token.
fn sampler(criterion: &mut Criterion, backend: &impl Backend) {
    let (rows, vocabulary) = (16, 100_352);
    let logits = backend.upload(&(random(rows, vocabulary) * 3.0).unwrap()).unwrap();
    let mask: Vec<u32> = (0..vocabulary as u32 / 32).map(|word| word.wrapping_mul(0x9e37_79b9)).collect();
    let warm = SamplingParams { temperature: 0.7, ..SamplingParams::GREEDY };
    let mut group = criterion.benchmark_group("sampler");
    group.sample_size(10).throughput(Throughput::Elements(rows as u64));
    for (name, sampling, allowed) in [
        ("greedy", SamplingParams::GREEDY, None),
        ("masked", SamplingParams::GREEDY, Some(mask.as_slice())),
        ("temperature", warm, None),
        ("top-k", SamplingParams { top_k: Some(40), ..warm }, None),
        ("top-p", SamplingParams { top_p: 0.9, ..warm }, None),
    ] {
        let requests = vec![SampleRequest { sampling, uniform: 0.6, allowed }; rows];
        group.bench_function(name, |bencher| bencher.iter(|| backend.sample(&logits, &requests).unwrap()));
    }
}

/// A short parallel loop after a short serial stretch, as in a decode step.
fn dispatch(criterion: &mut Criterion) {
    let threads = rayon::current_num_threads();
    let pool = ThreadPool::new(threads).unwrap();
    let pieces = 4 * threads;
    let work = |_: usize| (0..4000).for_each(|step| _ = black_box(step));
    let mut group = criterion.benchmark_group("dispatch");
    group.sample_size(10).bench_function("thread pool", |bencher| {
        bencher.iter(|| {
            work(0);
            pool.run(pieces, &work);
        });
    });
    // rayon is timed from inside its pool, where it is quickest.
    group.bench_function("rayon", |bencher| {
        bencher.iter_custom(|count| {
            let round = |_| {
                work(0);
                (0..pieces).into_par_iter().with_max_len(1).for_each(work);
            };
            rayon::scope(|_| common::time(|| (0..count).for_each(round)))
        });
    });
}

fn operations(criterion: &mut Criterion, backend: &impl Backend) {
    linear(criterion, backend);
    quantised(criterion, backend);
    attention(criterion, backend);
    sampler(criterion, backend);
}

fn on_the_device(criterion: &mut Criterion) {
    #[cfg(feature = "cuda")]
    if let Some(gpu) = common::gpu() {
        return operations(criterion, &gpu);
    }
    operations(criterion, &common::cpu());
    dispatch(criterion);
}

criterion_group!(benches, on_the_device);
criterion_main!(benches);
