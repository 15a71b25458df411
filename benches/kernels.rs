//! The two kernels that take nearly all the time, at granite-4.0-350m's shapes. An element is a
//! floating-point operation.

use candle_core::{Device, Tensor};
use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use ibb_kernels::{
    Attention, Backend, Cpu, HeadTransform, Heads, Level, PAGE_TOKENS, PoolBatch, Row, SlotWrite,
};

fn cpu() -> Cpu {
    Cpu::new(Level::from_environment().unwrap(), rayon::current_num_threads()).unwrap()
}

fn random(rows: usize, width: usize) -> Tensor {
    Tensor::randn(0_f32, 1.0, (rows, width), &Device::Cpu).unwrap()
}

fn linear(criterion: &mut Criterion) {
    let (cpu, inputs, outputs) = (cpu(), 1024, 4096);
    // More weights than any cache holds, as in a model.
    let weights = random(outputs, inputs);
    let layers: Vec<_> = (0..48).map(|_| cpu.matrix(&weights).unwrap()).collect();
    let mut group = criterion.benchmark_group("linear");
    for rows in [1, 16, 256] {
        let (x, mut out) = (cpu.upload(&random(rows, inputs)).unwrap(), cpu.empty().unwrap());
        group
            .sample_size(10)
            .throughput(Throughput::Elements((2 * rows * inputs * outputs * layers.len()) as u64));
        group.bench_function(BenchmarkId::from_parameter(rows), |bencher| {
            bencher.iter(|| {
                cpu.enter(|| layers.iter().try_for_each(|layer| cpu.linear(&x, layer, &mut out))).unwrap()
            });
        });
    }
}

fn attention(criterion: &mut Criterion) {
    let (cpu, heads, sequences, depth) = (cpu(), Heads { query: 16, key_value: 4, size: 64 }, 64, 2048);
    let (width, blocks) = (heads.query_width() + 2 * heads.key_width(), depth / PAGE_TOKENS);
    let tables: Vec<u32> = (0..(sequences * blocks) as u32).collect();
    let slots = (0..(sequences * depth) as u32).map(|at| SlotWrite {
        row: at % 251,
        page: at / PAGE_TOKENS as u32,
        slot: at % PAGE_TOKENS as u32,
    });
    let pool = PoolBatch { writes: slots.collect(), ..PoolBatch::default() };
    let (mut cache, mut qkv) =
        (cpu.cache(heads, tables.len()).unwrap(), cpu.upload(&random(256, width)).unwrap());
    let transform = HeadTransform { heads, query_norm: None, key_norm: None, value_norm: None, angles: None };
    cpu.rope_and_store(&mut qkv, &transform, Some((&mut cache, &pool))).unwrap();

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
        let attention = Attention { heads, scale: 0.125, window: None, rows: &rows, tables: &tables };
        let mut out = cpu.empty().unwrap();
        group.sample_size(10).throughput(Throughput::Elements((4 * keys * heads.query_width()) as u64));
        group.bench_function(name, |bencher| {
            bencher.iter(|| cpu.enter(|| cpu.attend(&qkv, &cache, &attention, &mut out)).unwrap())
        });
    }
}

criterion_group!(benches, linear, attention);
criterion_main!(benches);
