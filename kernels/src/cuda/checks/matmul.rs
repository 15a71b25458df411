//! The checks of dense matmuls, narrow weights and MoE.

use std::ops::Range;

use anyhow::Result;
use candle_core::{Device, Tensor};
use rand::SeedableRng;
use rand_chacha::ChaCha8Rng;

use super::probe::Probe;
use super::shapes::MoeShape;
use super::tensors::{ROWS, part, random, random_weights};
use crate::cuda::matrix::CHUNK;
use crate::{Batch, Experts, HostWeights, Layout, NarrowRows, Row, UpProjections};

/// A matrix has this many distinct rows: whole chunks, but no multiple of any tile.
const PERIOD: usize = 31 * CHUNK;
const DISTINCT_EXPERTS: usize = 5;

pub fn dense<B: Probe>(
    backend: &B,
    (inputs, outputs): (usize, usize),
    _large_offsets: bool,
) -> Result<impl Fn(&Range<usize>) -> Result<Vec<Tensor>>> {
    let x = random(1, ROWS, inputs)?;
    let weights = backend.repeated_matrix(&random_weights(2, outputs.min(PERIOD), inputs)?, outputs)?;
    Ok(move |rows: &Range<usize>| {
        let x = backend.operand_of(&part(&x, rows)?)?;
        let mut out = backend.empty()?;
        backend.linear(&x, &weights, &mut out)?;
        backend.linear_add(&x, &weights, 0.6, &mut out)?;
        let mut results = vec![backend.download(&out)?];
        if outputs.is_multiple_of(CHUNK) {
            results.push(backend.operand_values(&backend.linear_to_operand(&x, &weights)?)?);
        }
        Ok(results)
    })
}

fn random_narrow(seed: usize, layout: Layout, rows: usize, is_reordered: bool) -> NarrowRows {
    NarrowRows::random(layout, rows, is_reordered, &mut ChaCha8Rng::seed_from_u64(seed as u64))
}

/// Looks up rows of a narrow matrix, and multiplies by it with and without an order of its inputs.
pub fn narrow<B: Probe>(
    backend: &B,
    (layout, outputs): (Layout, usize),
    _large_offsets: bool,
) -> Result<impl Fn(&Range<usize>) -> Result<Vec<Tensor>>> {
    let x = random(1, ROWS, layout.inputs)?;
    let block = random_narrow(2, layout, outputs.min(PERIOD), false);
    let distinct = outputs.min(PERIOD);
    let whole = backend.repeated_narrow(&block, outputs)?;
    let parts = [backend.narrow_matrix(&random_narrow(3, layout, 21, true))?, backend.narrow_matrix(&block)?];
    Ok(move |rows: &Range<usize>| {
        let x = backend.operand_of(&part(&x, rows)?)?;
        let (mut sum, mut stacked, mut looked_up) = (backend.empty()?, backend.empty()?, backend.empty()?);
        backend.linear(&x, &whole, &mut sum)?;
        backend.linear_add(&x, &whole, 0.6, &mut sum)?;
        backend.linear_stacked(&x, &parts, &mut stacked)?;
        let tokens =
            rows.clone().map(|row| Row { token: (row * 7 % distinct) as u32, position: 0, table: 0 });
        let (batch, mut plan) = (Batch { rows: tokens.collect(), ..Batch::default() }, B::Plan::default());
        backend.embed(&whole, &backend.begin(&batch, &[], &mut plan)?, 1.5, &mut looked_up)?;
        let mut results =
            vec![backend.download(&sum)?, backend.download(&stacked)?, backend.download(&looked_up)?];
        if outputs.is_multiple_of(CHUNK) {
            results.push(backend.operand_values(&backend.linear_to_operand(&x, &whole)?)?);
        }
        Ok(results)
    })
}

pub fn experts<B: Probe>(
    backend: &B,
    MoeShape { hidden, width, count, top_k, groups, has_correction_bias, has_biases, layouts, activation }: MoeShape,
    _large_offsets: bool,
) -> Result<impl Fn(&Range<usize>) -> Result<Vec<Tensor>>> {
    let weights = |seed: usize, outputs: usize, inputs: usize, layout: Option<Layout>| {
        anyhow::Ok(match layout {
            // Some experts have an order of their inputs, and some have none.
            Some(layout) => {
                HostWeights::Narrow(Box::new(random_narrow(seed, layout, outputs, seed % 2 == 1)))
            }
            None => HostWeights::Bf16(Box::new(random_weights(seed as u64, outputs, inputs)?)),
        })
    };
    let distinct = |seed: usize| {
        Ok([
            weights(10 + seed, (1 + usize::from(activation.is_gated())) * width, hidden, layouts[0])?,
            weights(20 + seed, hidden, width, layouts[1])?,
        ])
    };
    fn repeated<T: Clone>(distinct: Vec<T>, count: usize) -> Vec<T> {
        distinct.into_iter().cycle().take(count).collect()
    }
    let (up, down) = backend.expert_matrices(DISTINCT_EXPERTS, activation, &distinct)?;
    let up = match up {
        UpProjections::Gated(all) => UpProjections::Gated(repeated(all, count)),
        UpProjections::Ungated(all) => UpProjections::Ungated(repeated(all, count)),
    };
    let down = repeated(down, count);
    let scales = (0..count).map(|expert| 0.5 + (expert % 7) as f32 / 4.0).collect();
    // Each expert has a bias of its own, so that no choice hangs on the last bit of a sigmoid.
    let correction_bias =
        has_correction_bias.then(|| (0..count).map(|expert| (expert as f32).sin() / 4.0).collect());
    let biases = has_biases.then_some([random(3, count, 2 * width)?, random(4, count, hidden)?]);
    let moe =
        backend.moe(Experts { up, down, scales, correction_bias, biases, top_k, groups, activation })?;
    // The first expert is popular enough to need several expert blocks, and the last is avoided.
    let bias =
        (0..count).map(|expert| if expert == 0 { 2_f32 } else { -4.0 * f32::from(expert + 1 == count) });
    let router = random(2, ROWS, count)?.broadcast_add(&Tensor::from_iter(bias, &Device::Cpu)?)?;
    let x = random(1, ROWS, hidden)?;
    Ok(move |rows: &Range<usize>| {
        let x = backend.operand_of(&part(&x, rows)?)?;
        let mut out = backend.empty()?;
        backend.experts(&x, &backend.upload(&part(&router, rows)?)?, &moe, &mut out)?;
        Ok(vec![backend.download(&out)?])
    })
}
