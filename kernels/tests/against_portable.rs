//! Every operation of the CPU backend, at every level that this machine has, against the
//! portable backend on ragged shapes.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use ibb_kernels::*;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

type Output = Vec<Vec<f32>>;

/// Values that bf16 holds exactly, so that only a kernel's own rounding shows.
fn random(seed: u64, rows: usize, width: usize) -> Tensor {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let values: Vec<f32> = (0..rows * width).map(|_| rng.random_range(-2.0..2.0)).collect();
    Tensor::from_vec(values, (rows, width), &Device::Cpu).unwrap().to_dtype(DType::BF16).unwrap()
}

fn cpus(threads: usize) -> impl Iterator<Item = (SimdLevel, Cpu)> {
    SimdLevel::available().into_iter().map(move |level| (level, Cpu::new(level, threads).unwrap()))
}

/// The largest difference, as a share of the largest expected value.
fn error(actual: &Output, expected: &Output) -> f32 {
    assert_eq!((actual.len(), actual[0].len()), (expected.len(), expected[0].len()));
    let (actual, expected) = (actual.concat(), expected.concat());
    assert!(actual.iter().all(|value| value.is_finite()));
    let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    actual.iter().zip(&expected).fold(0.0, |worst, (a, b)| (a - b).abs().max(worst)) / largest
}

/// Runs a generic function on each backend. `$rounded` is the tolerance where it differs for
/// the levels that round activations to bf16.
macro_rules! assert_agrees {
    ($operation:ident($($argument:expr),*), $tolerance:expr) => {
        assert_agrees!($operation($($argument),*), $tolerance, $tolerance)
    };
    ($operation:ident($($argument:expr),*), $exact:expr, $rounded:expr) => {
        let expected = $operation(&Portable::new(Device::Cpu), $($argument),*).unwrap();
        for (level, cpu) in cpus(3) {
            let error = error(&$operation(&cpu, $($argument),*).unwrap(), &expected);
            let tolerance = if level.rounds_activations() { $rounded } else { $exact };
            assert!(error < tolerance, "{} is off by {error} on {:?}", level.name(), ($($argument,)*));
        }
    };
}

fn values<B: Backend>(backend: &B, x: &B::Rows) -> Result<Output> {
    Ok(backend.download(x)?.to_vec2()?)
}

fn operand<B: Backend>(backend: &B, x: &Tensor) -> Result<B::Operand> {
    let mut operand = backend.empty_operand()?;
    backend.operand(&backend.upload(x)?, None, &mut operand)?;
    Ok(operand)
}

/// An operand's values, through a matmul with the identity.
fn read<B: Backend>(backend: &B, x: &B::Operand, width: usize) -> Result<Output> {
    let mut out = backend.empty()?;
    backend.linear(x, &backend.matrix(&Tensor::eye(width, DType::F32, &Device::Cpu)?)?, &mut out)?;
    values(backend, &out)
}

/// The matmul, and then a share of it added again.
fn linear<B: Backend>(backend: &B, x: &Tensor, weights: &Tensor) -> Result<Output> {
    let (x, weights, mut out) = (operand(backend, x)?, backend.matrix(weights)?, backend.empty()?);
    backend.linear(&x, &weights, &mut out)?;
    backend.linear_add(&x, &weights, 0.3, &mut out)?;
    values(backend, &out)
}

fn linear_gated<B: Backend>(backend: &B, x: &Tensor, weights: &Tensor) -> Result<Output> {
    let mut out = backend.empty_operand()?;
    backend.linear_gated(
        &operand(backend, x)?,
        &backend.gated_matrix(weights)?,
        Activation::Silu,
        &mut out,
    )?;
    read(backend, &out, weights.dim(0)? / 2)
}

#[test]
fn linear_agrees_on_ragged_shapes() {
    for (rows, inputs, outputs) in
        [(1, 2, 1), (2, 64, 48), (3, 70, 83), (4, 514, 16), (5, 1100, 130), (13, 256, 333), (290, 4200, 70)]
    {
        let (x, weights) = (random(1, rows, inputs), random(2, outputs, inputs));
        assert_agrees!(linear(&x, &weights), 1e-5);
        let gate_then_up = random(3, 2 * outputs.next_multiple_of(2), inputs);
        assert_agrees!(linear_gated(&x, &gate_then_up), 1e-5, 4e-3);
    }
}

#[test]
fn a_linear_row_has_the_same_bits_in_any_batch_on_any_threads() {
    let x = (random(1, 150, 1100).to_dtype(DType::F32).unwrap() * 0.37).unwrap();
    let weights = random(2, 220, 1100);
    for matmul in [linear::<Cpu>, linear_gated::<Cpu>] {
        for threads in [2, 7, 64] {
            for ((_, one), (_, many)) in cpus(1).zip(cpus(threads)) {
                let together = matmul(&one, &x, &weights).unwrap();
                for (first, count) in [(0, 1), (7, 2), (20, 5), (100, 17), (30, 80)] {
                    let part = x.narrow(0, first, count).unwrap();
                    assert_eq!(matmul(&many, &part, &weights).unwrap(), together[first..first + count]);
                }
            }
        }
    }
}

fn vector<B: Backend>(backend: &B, seed: u64, width: usize) -> Result<B::Vector> {
    backend.vector(&random(seed, 1, width).flatten_all()?)
}

fn norm<B: Backend>(backend: &B, seed: u64, width: usize) -> Result<Norm<B>> {
    Ok(Norm { weight: vector(backend, seed, width)?, width, epsilon: 0.01, subtract_mean: false })
}

fn rowwise_chain<B: Backend>(backend: &B, activation: Activation, cap: Option<f32>) -> Result<Output> {
    let rows = [36, 0, 17, 17, 5].map(|token| Row { token, position: 0, table: 0 }).into();
    let (batch, plan) =
        (Batch { rows, sampled: vec![4, 0, 2, 2, 1], ..Batch::default() }, &mut B::Plan::default());
    let (step, mut x, mut y) = (backend.begin(&batch, &[], plan)?, backend.empty()?, backend.empty()?);
    backend.embed(&backend.matrix(&random(1, 37, 84))?, &step, 1.5, &mut x)?;
    backend.select(&x, &step, &mut y)?;
    backend.add_bias(&mut y, &vector(backend, 6, 84)?)?;
    backend.norm(&mut y, &Norm { subtract_mean: true, ..norm(backend, 2, 42)? })?;
    backend.add(&mut y, 3.0, &x, None)?;
    backend.add(&mut y, 0.4, &x, Some(&norm(backend, 4, 84)?))?;
    backend.norm_columns(&mut y, 9, &norm(backend, 8, 50)?)?;
    backend.scale(&mut y, 0.7, cap)?;
    let (mut gated, mut normed) = (backend.empty_operand()?, backend.empty_operand()?);
    backend.act_and_mul(activation, &y, (&backend.upload(&random(3, 5, 99))?, 11), &mut gated)?;
    backend.operand(&y, Some(&norm(backend, 5, 84)?), &mut normed)?;
    for width in [84, 1] {
        backend.sigmoid_gate(&mut normed, &backend.upload(&random(7, 5, width))?)?;
    }
    let results = [values(backend, &y)?, read(backend, &gated, 84)?, read(backend, &normed, 84)?].concat();
    backend.gated_norm(&mut y, &x, &Norm { width: 28, ..norm(backend, 9, 84)? }, &mut gated)?;
    Ok([results, read(backend, &gated, 84)?].concat())
}

#[test]
fn rowwise_operations_agree() {
    assert_agrees!(rowwise_chain(Activation::Silu, None::<f32>), 1e-5, 4e-3);
    assert_agrees!(rowwise_chain(Activation::ReluSquared, None::<f32>), 1e-5, 4e-3);
    assert_agrees!(rowwise_chain(Activation::GeluTanh, Some(5.0)), 1e-5, 4e-3);
}

fn experts<B: Backend>(backend: &B, rows: usize, activation: Activation) -> Result<Output> {
    let up_rows = if activation.is_gated() { 44 } else { 22 };
    let expert = |index: usize| {
        let matrices = [random(10 + index as u64, up_rows, 40), random(20 + index as u64, 40, 22)];
        Ok(matrices.map(|matrix| HostWeights::Bf16(Box::new(matrix))))
    };
    let (up, down) = backend.expert_matrices(7, activation, &expert)?;
    let is_biased = activation == Activation::SwiGluOai;
    let experts = Experts {
        up,
        down,
        scales: (1..8).map(|expert| expert as f32 / 4.0).collect(),
        correction_bias: is_biased.then(|| (0..7).map(|expert| (expert as f32).sin() / 4.0).collect()),
        biases: is_biased.then(|| [random(3, 7, 44), random(4, 7, 40)]),
        top_k: 3,
        groups: None,
        activation,
    };
    let mut out = backend.empty()?;
    backend.experts(
        &operand(backend, &random(1, rows, 40))?,
        &backend.upload(&random(2, rows, 7))?,
        &backend.moe(experts)?,
        &mut out,
    )?;
    values(backend, &out)
}

#[test]
fn experts_agree() {
    for activation in [Activation::GeluTanh, Activation::SwiGluOai, Activation::ReluSquared] {
        assert_agrees!(experts(1, activation), 1e-5, 1e-2);
        assert_agrees!(experts(29, activation), 1e-5, 1e-2);
    }
}

const NARROW_INPUTS: usize = 1120;

/// Every use of narrow matrices of one layout, side by side, for some rows of a larger batch.
fn narrow<B: Backend>(backend: &B, layout: Layout, is_reordered: bool, rows: usize) -> Result<Output> {
    let rng = &mut ChaCha8Rng::seed_from_u64(2);
    let mut weights = |rows: usize, inputs: usize| {
        let layout = Layout { inputs, group: layout.group.min(inputs), ..layout };
        NarrowRows::random(layout, rows, is_reordered, rng)
    };
    let x = operand(backend, &random(1, 30, NARROW_INPUTS).narrow(0, 0, rows)?)?;
    let (mut stacked, mut gated, mut mixed) = (backend.empty()?, backend.empty_operand()?, backend.empty()?);
    let tall = weights(76, NARROW_INPUTS);
    let parts = [backend.narrow_matrix(&tall)?, backend.narrow_matrix(&weights(5, NARROW_INPUTS))?];
    backend.linear_stacked(&x, &parts, &mut stacked)?;
    backend.linear_gated(&x, &backend.narrow_gated_matrix(&tall)?, Activation::Silu, &mut gated)?;

    let mut expert = |_| {
        let gate_up = backend.narrow_gated_matrix(&weights(64, NARROW_INPUTS))?;
        Ok((gate_up, backend.narrow_matrix(&weights(NARROW_INPUTS, 32))?))
    };
    let (gate_up, down) = (0..3).map(&mut expert).collect::<Result<_>>()?;
    let (scales, activation) = (vec![1.0; 3], Activation::Silu);
    let experts = Experts {
        up: UpProjections::Gated(gate_up),
        down,
        scales,
        correction_bias: None,
        biases: None,
        top_k: 2,
        groups: None,
        activation,
    };
    let router = backend.upload(&random(2, 30, 3).narrow(0, 0, rows)?)?;
    backend.experts(&x, &router, &backend.moe(experts)?, &mut mixed)?;

    let results = [values(backend, &stacked)?, read(backend, &gated, 38)?, values(backend, &mixed)?];
    Ok((0..rows).map(|row| results.iter().flat_map(|result| result[row].clone()).collect()).collect())
}

#[test]
fn narrow_matmuls_agree_and_give_a_row_the_same_bits_in_any_batch() {
    for (index, layout) in Layout::samples(NARROW_INPUTS).into_iter().enumerate() {
        let is_reordered = index % 4 == 3;
        assert_agrees!(narrow(layout, is_reordered, 30), 1e-5, 1e-2);
        for ((_, one), (_, many)) in cpus(1).zip(cpus(2)) {
            let together = narrow(&one, layout, is_reordered, 30).unwrap();
            for rows in 1..=4 {
                assert_eq!(
                    narrow(&many, layout, is_reordered, rows).unwrap(),
                    together[..rows],
                    "{layout:?}"
                );
            }
        }
    }
}

fn narrow_embedding<B: Backend>(backend: &B, layout: Layout) -> Result<Output> {
    let table = NarrowRows::random(layout, 83, false, &mut ChaCha8Rng::seed_from_u64(1));
    let rows = [82, 0, 17, 63, 64].map(|token| Row { token, position: 0, table: 0 }).into();
    let (batch, plan, mut out) =
        (Batch { rows, ..Batch::default() }, &mut B::Plan::default(), backend.empty()?);
    backend.embed(&backend.narrow_matrix(&table)?, &backend.begin(&batch, &[], plan)?, 1.5, &mut out)?;
    values(backend, &out)
}

#[test]
fn a_narrow_table_gives_its_exact_values() {
    for layout in Layout::samples(288) {
        assert_agrees!(narrow_embedding(layout), f32::MIN_POSITIVE);
    }
}

/// A sequence of 60 rows, and a fork of it from a snapshot after 40.
fn recurrence<B: Backend>(backend: &B, shape: RecurrentShape, step_rows: usize) -> Result<Output> {
    let rates = (random(2, 1, shape.value_heads).abs()? * 0.1)?.flatten_all()?;
    let layer = Recurrence {
        shape,
        conv_weights: vector(backend, 1, RecurrentShape::CONV_KERNEL * shape.channels())?,
        conv_biases: vector(backend, 5, shape.channels())?,
        skips: vector(backend, 6, shape.value_heads)?,
        decay_rates: backend.vector(&rates)?,
        decay_biases: vector(backend, 3, shape.value_heads)?,
    };
    let (x, mut states, mut output) =
        (random(4, 70, shape.row_width()), backend.states(shape, 3)?, Vec::new());
    for first in (0..70).step_by(step_rows) {
        let (end, mut batch) = ((first + step_rows).min(70), Batch::default());
        for (rows, start, slot) in [(0..40, None, 2), (40..60, Some(2), 0), (60..70, Some(2), 1)] {
            let own = rows.start.max(first)..rows.end.min(end);
            if !own.is_empty() {
                batch.push_run(
                    own.start - first..own.end - first,
                    if own.start == rows.start { start } else { Some(slot) },
                    slot,
                );
            }
        }
        let (mut x, mut out, plan) =
            (backend.upload(&x.narrow(0, first, end - first)?)?, backend.empty()?, &mut B::Plan::default());
        backend.recurrence(&mut x, &layer, &mut states, &backend.begin(&batch, &[], plan)?, &mut out)?;
        output.extend(values(backend, &out)?);
    }
    Ok(output)
}

#[test]
fn recurrence_agrees_and_has_the_same_bits_wherever_it_is_cut() {
    let sizes = |rule| [(rule, [1, 16, 1, 16]), (rule, [2, 128, 6, 48])];
    for (rule, [key_heads, key_size, value_heads, value_size]) in
        [Rule::GatedDelta, Rule::Mamba2].map(sizes).concat()
    {
        let shape = RecurrentShape { rule, key_heads, key_size, value_heads, value_size };
        assert_agrees!(recurrence(shape, 70), 1e-5);
        for ((_, one), (_, many)) in cpus(1).zip(cpus(5)) {
            for step_rows in [1, 13] {
                assert_eq!(
                    recurrence(&many, shape, step_rows).unwrap(),
                    recurrence(&one, shape, 70).unwrap()
                );
            }
        }
    }
}

const TRUNK_TOKENS: u32 = 1100;
const FORK_AT: u32 = 1010;
const ALL_ROWS: usize = TRUNK_TOKENS as usize + 30;

/// A sequence over three segments and a fork of it, `step_rows` rows at a time, in scattered pages.
fn forking_steps(step_rows: usize) -> Vec<Batch> {
    let trunk_pages: Vec<u32> = (0..18).map(|block| block * 7 % 18).collect();
    let tables = [&trunk_pages[..], &trunk_pages[..15], &[19, 18]].concat();
    let trunk = (0..TRUNK_TOKENS).map(|position| Row { token: 0, position, table: 0 });
    let fork = (FORK_AT..FORK_AT + 30).map(|position| Row { token: 0, position, table: 18 });
    let step = |rows: &[Row]| {
        let mut pool = PoolBatch { tables: tables.clone(), ..PoolBatch::default() };
        for (index, row) in rows.iter().enumerate() {
            let page = row.page(&tables, row.position as usize / PAGE_TOKENS) as u32;
            let slot = row.position % PAGE_TOKENS as u32;
            pool.writes.push(SlotWrite { row: index as u32, page, slot });
            if (row.table, row.position) == (18, FORK_AT) {
                pool.copies.push(PageCopy { from: trunk_pages[15], to: page, slots: 0..slot as usize });
            }
        }
        Batch { rows: rows.to_vec(), pools: vec![pool], ..Batch::default() }
    };
    Vec::from_iter(trunk.chain(fork)).chunks(step_rows).map(step).collect()
}

fn attention<B: Backend>(
    backend: &B,
    heads: Heads,
    window: Option<usize>,
    step_rows: usize,
) -> Result<Output> {
    let qkv = random(1, ALL_ROWS, heads.query_width() + 2 * heads.key_width());
    let amplitudes = backend.vector(&((random(6, 1, heads.size / 2) * 0.1)? + 0.8)?.flatten_all()?)?;
    let rope = Rope {
        frequencies: vector(backend, 2, heads.size / 2)?,
        amplitudes,
        query_scaling: Some(QueryScaling { rate: 0.1, period: 300 }),
    };
    let sinks =
        window.map(|_| backend.vector(&(random(7, 1, heads.query) + 4.0)?.flatten_all()?)).transpose()?;
    let norms = [norm(backend, 3, heads.size)?, norm(backend, 4, heads.size)?, norm(backend, 5, heads.size)?];
    let mut cache = backend.cache(heads, 20)?;
    let (mut cos_sin, mut out, mut output) = (backend.empty()?, backend.empty_operand()?, Vec::new());
    for (step, batch) in forking_steps(step_rows).iter().enumerate() {
        let (rows, tables) = (&batch.rows, &batch.pools[0].tables);
        let mut qkv = backend.upload(&qkv.narrow(0, step * step_rows, rows.len())?)?;
        let scale = (heads.size as f32).powf(-0.5);
        let (attentions, plan) =
            ([Attention { heads, scale, window, latent_rank: None, rows, tables }], &mut B::Plan::default());
        let step = backend.begin(batch, &attentions, plan)?;
        backend.cos_sin(&rope, &step, &mut cos_sin)?;
        let [query_norm, key_norm, value_norm] = norms.each_ref().map(Some);
        let transform =
            HeadTransform { heads, query_norm, key_norm, value_norm, cos_sin: Some([&cos_sin; 2]) };
        backend.rope_and_store(&mut qkv, &transform, Some((&mut cache, &step, 0)))?;
        backend.attend(&qkv, &cache, (&step, 0), sinks.as_ref(), &mut out)?;
        output.extend(read(backend, &out, heads.query_width())?);
    }
    Ok(output)
}

#[test]
fn attention_agrees_across_heads_windows_and_forks() {
    for (query, key_value, size, window) in [
        (4, 4, 16, None),
        (9, 3, 64, None),
        (4, 1, 80, Some(600)),
        (1, 1, 512, Some(1)),
        (4, 2, 128, Some(64)),
    ] {
        // The CPU backend stores keys and values in bf16.
        assert_agrees!(attention(Heads { query, key_value, size }, window, ALL_ROWS), 6e-3, 1e-2);
    }
}

#[test]
fn attention_has_the_same_bits_in_prefill_and_decode_on_any_threads() {
    let heads = Heads { query: 2, key_value: 1, size: 64 };
    for window in [None, Some(600)] {
        for ((_, one), (_, many)) in cpus(1).zip(cpus(5)) {
            let at_once = attention(&one, heads, window, ALL_ROWS).unwrap();
            for step_rows in [1, 37] {
                assert_eq!(attention(&many, heads, window, step_rows).unwrap(), at_once);
            }
        }
    }
}

fn linear_by_head<B: Backend>(
    backend: &B,
    rows: usize,
    [heads, inputs, outputs]: [usize; 3],
) -> Result<Output> {
    let (x, mut out) = (operand(backend, &random(1, rows, heads * inputs))?, backend.empty()?);
    backend.linear_by_head(&x, &backend.matrix(&random(2, heads * outputs, inputs))?, &mut out)?;
    values(backend, &out)
}

#[test]
fn a_matmul_by_head_agrees() {
    for (rows, shape) in [(1, [3, 40, 48]), (2, [5, 192, 576]), (7, [1, 2, 16]), (150, [4, 520, 80])] {
        assert_agrees!(linear_by_head(rows, shape), 1e-5);
    }
}

/// For each row, its output and then any selection. The indexer's inputs are whole numbers that rope leaves so,
/// which makes its scores exact on every backend, with many ties.
fn latent_attention<B: Backend>(
    backend: &B,
    [heads, rank, rope_size]: [usize; 3],
    top_k: Option<usize>,
    step_rows: usize,
) -> Result<[Output; 2]> {
    let (size, index_size) = (rank + rope_size, 16);
    let whole = |seed: u64, width: usize| random(seed, ALL_ROWS, width).round();
    let inputs =
        [random(1, ALL_ROWS, size), random(2, ALL_ROWS, rope_size), random(3, ALL_ROWS, heads * size)];
    let index_inputs =
        [whole(4, index_size)?, whole(5, index_size)?, whole(6, 3 * index_size)?, whole(7, 3)?];
    let (mut latents, mut keys) = (backend.latent_cache(size, 20)?, backend.latent_cache(index_size, 20)?);
    let (mut selection, mut out, mut results) =
        (backend.empty()?, backend.empty_operand()?, [Vec::new(), Vec::new()]);
    for (step, batch) in forking_steps(step_rows).iter().enumerate() {
        let (rows, tables, plan) = (&batch.rows, &batch.pools[0].tables, &mut B::Plan::default());
        let own = |all: &Tensor| backend.upload(&all.narrow(0, step * step_rows, rows.len())?);
        let (heads, scale) = (Heads { query: heads, key_value: 1, size }, (size as f32).powf(-0.5));
        let attentions = [Attention { heads, scale, window: None, latent_rank: Some(rank), rows, tables }];
        let step = (&backend.begin(batch, &attentions, plan)?, 0);
        backend.store_latent(&mut own(&inputs[0])?, &own(&inputs[1])?, &mut latents, step)?;
        if let Some(top_k) = top_k {
            backend.store_latent(&mut own(&index_inputs[0])?, &own(&index_inputs[1])?, &mut keys, step)?;
            backend.select_positions(
                [&own(&index_inputs[2])?, &own(&index_inputs[3])?],
                &keys,
                step,
                top_k,
                &mut selection,
            )?;
            results[1].extend(values(backend, &selection)?);
        }
        backend.attend_latent(&own(&inputs[2])?, &latents, step, top_k.map(|_| &selection), &mut out)?;
        results[0].extend(read(backend, &out, heads.query * rank)?);
    }
    Ok(results)
}

#[test]
fn latent_attention_and_its_indexer_agree() {
    for (shape, top_k) in
        [([3, 32, 16], None), ([2, 512, 64], Some(600)), ([20, 16, 16], Some(64)), ([1, 64, 32], Some(1))]
    {
        let [expected, selected] =
            latent_attention(&Portable::new(Device::Cpu), shape, top_k, ALL_ROWS).unwrap();
        for (level, cpu) in cpus(3) {
            let [output, selection] = latent_attention(&cpu, shape, top_k, ALL_ROWS).unwrap();
            assert!(selection == selected, "{} selects otherwise at {shape:?}", level.name());
            // The CPU backend stores the rotated key in bf16.
            assert!(error(&output, &expected) < 1e-2, "{} is off at {shape:?}", level.name());
        }
    }
}

#[test]
fn latent_attention_has_the_same_bits_in_prefill_and_decode_on_any_threads() {
    for top_k in [None, Some(600)] {
        for ((_, one), (_, many)) in cpus(1).zip(cpus(5)) {
            let at_once = latent_attention(&one, [3, 64, 16], top_k, ALL_ROWS).unwrap();
            for step_rows in [1, 37] {
                assert!(latent_attention(&many, [3, 64, 16], top_k, step_rows).unwrap() == at_once);
            }
        }
    }
}

/// For each row of a step that stores them all in one page, and of a shorter sequence that then
/// reuses the page: whether its attention is finite. One value of the fourth row is `spoilt`.
fn finite_rows<B: Backend>(backend: &B, spoilt: f32) -> Result<Vec<bool>> {
    let heads = Heads { query: 2, key_value: 2, size: 32 };
    let (width, mut cache) = (heads.query_width() + 2 * heads.key_width(), backend.cache(heads, 1)?);
    let (mut out, mut finite) = (backend.empty_operand()?, Vec::new());
    for count in [6, 2] {
        let mut qkv = random(1, 6, width).to_dtype(DType::F32)?.to_vec2::<f32>()?;
        qkv[3][width - 1] = spoilt;
        let mut qkv = backend.upload(&Tensor::new(qkv[..count as usize].to_vec(), &Device::Cpu)?)?;
        let rows: Vec<Row> = (0..count).map(|position| Row { token: 0, position, table: 0 }).collect();
        let writes = (0..count).map(|row| SlotWrite { row, page: 0, slot: row }).collect();
        let pools = vec![PoolBatch { writes, ..PoolBatch::default() }];
        let batch = Batch { rows: rows.clone(), pools, ..Batch::default() };
        let attentions =
            [Attention { heads, scale: 0.2, window: Some(2), latent_rank: None, rows: &rows, tables: &[0] }];
        let plan = &mut B::Plan::default();
        let step = backend.begin(&batch, &attentions, plan)?;
        let bare = HeadTransform { heads, query_norm: None, key_norm: None, value_norm: None, cos_sin: None };
        backend.rope_and_store(&mut qkv, &bare, Some((&mut cache, &step, 0)))?;
        backend.attend(&qkv, &cache, (&step, 0), None, &mut out)?;
        let output = read(backend, &out, heads.query_width())?;
        finite.extend(output.iter().map(|row| row.iter().all(|value| value.is_finite())));
    }
    Ok(finite)
}

#[test]
fn a_value_that_is_not_finite_reaches_only_the_rows_that_see_it() {
    let expected = [true, true, true, false, false, true, true, true];
    for spoilt in [f32::NAN, f32::NEG_INFINITY] {
        assert_eq!(finite_rows(&Portable::new(Device::Cpu), spoilt).unwrap(), expected);
        for (level, cpu) in cpus(2) {
            assert_eq!(finite_rows(&cpu, spoilt).unwrap(), expected, "{}", level.name());
        }
    }
}

fn sample<B: Backend>(backend: &B, logits: &Tensor, requests: &[SampleRequest]) -> Result<Vec<SampledToken>> {
    backend.sample(&backend.upload(logits)?, requests)
}

#[test]
fn sampling_agrees_with_a_full_sort() {
    let mut rng = ChaCha8Rng::seed_from_u64(5);
    let mask: Vec<u32> = (0..20).map(|_| rng.random()).collect();
    let requests: Vec<SampleRequest> = (0..300)
        .map(|_| SampleRequest {
            sampling: SamplingParams {
                temperature: [0.0, 0.2, 0.7, 1.5][rng.random_range(0..4)],
                top_p: [1.0, 0.93, 0.41, 1e-6][rng.random_range(0..4)],
                top_k: [None, Some(1), Some(40), Some(5000)][rng.random_range(0..4)],
            },
            uniform: rng.random(),
            allowed: rng.random_bool(0.3).then_some(&mask),
        })
        .collect();
    let logits = random(6, requests.len(), 700);
    let expected = sample(&Portable::new(Device::Cpu), &logits, &requests).unwrap();
    for (level, cpu) in cpus(2) {
        let sampled = sample(&cpu, &logits, &requests).unwrap();
        assert_eq!(sampled.len(), expected.len());
        for (sampled, expected) in sampled.iter().zip(&expected) {
            assert_eq!(sampled.token, expected.token, "{}", level.name());
            assert!((sampled.log_probability - expected.log_probability).abs() < 1e-4, "{}", level.name());
        }
    }
}

#[test]
fn a_log_probability_ignores_the_temperature_and_the_mask() {
    let logits = Tensor::new(&[[1.0_f32, 3.0, 4.0].map(f32::ln)], &Device::Cpu).unwrap();
    let requests =
        [SampleRequest { sampling: SamplingParams::GREEDY, uniform: 0.0, allowed: Some(&[0b011]) }];
    let sampled = sample(&Portable::new(Device::Cpu), &logits, &requests).unwrap()[0];
    assert!(sampled.token == 1 && (sampled.log_probability.exp() - 0.375).abs() < 1e-6);
}

#[test]
fn broken_logits_cost_their_row_alone_and_an_empty_mask_is_an_error() {
    fn check<B: Backend>(backend: &B) {
        let request = SampleRequest { sampling: SamplingParams::GREEDY, uniform: 0.0, allowed: None };
        let logits = Tensor::new(&[[0.0, f32::NAN], [0.0, 1.0], [0.0, f32::INFINITY]], &Device::Cpu).unwrap();
        let sampled = sample(backend, &logits, &[request; 3]).unwrap();
        assert_eq!(
            (sampled[0], sampled[1].token, sampled[2]),
            (SampledToken::NOT_FINITE, 1, SampledToken::NOT_FINITE)
        );
        let masked = sample(backend, &logits, &[SampleRequest { allowed: Some(&[0]), ..request }; 3]);
        assert!(masked.unwrap_err().to_string().contains("no token"));
    }
    check(&Portable::new(Device::Cpu));
    cpus(1).for_each(|(_, cpu)| check(&cpu));
}
