//! The cases for dense products and for experts.

use std::ops::Range;

use anyhow::Result;
use candle_core::{Device, Tensor};

use super::probe::Probe;
use super::{MixtureShape, ROWS, part, random, random_weights};
use crate::Experts;
use crate::cuda::grid::CHUNK;

/// Distinct rows of a matrix: whole chunks, but no multiple of any tile.
const PERIOD: usize = 31 * CHUNK;
const DISTINCT_EXPERTS: u64 = 5;

pub fn dense<B: Probe>(
    backend: &B,
    (inputs, outputs): (usize, usize),
    _far: bool,
) -> Result<impl Fn(&Range<usize>) -> Result<Vec<Tensor>>> {
    let x = random(1, ROWS, inputs)?;
    let weights = backend.repeated_matrix(&random_weights(2, outputs.min(PERIOD), inputs)?, outputs)?;
    Ok(move |rows: &Range<usize>| {
        let (x, mut out) = (backend.operand_of(&part(&x, rows)?)?, backend.empty()?);
        backend.linear(&x, &weights, &mut out)?;
        backend.linear_add(&x, &weights, 0.6, &mut out)?;
        let mut results = vec![backend.download(&out)?];
        if outputs.is_multiple_of(CHUNK) {
            results.push(backend.operand_values(&backend.linear_to_operand(&x, &weights)?)?);
        }
        Ok(results)
    })
}

pub fn experts<B: Probe>(
    backend: &B,
    MixtureShape { hidden, width, count, chosen, activation }: MixtureShape,
    _far: bool,
) -> Result<impl Fn(&Range<usize>) -> Result<Vec<Tensor>>> {
    let distinct = |seed: u64| {
        let gate_up = backend.gated_matrix(&random_weights(10 + seed, 2 * width, hidden)?)?;
        Ok((gate_up, backend.matrix(&random_weights(20 + seed, hidden, width)?)?))
    };
    let distinct = (0..DISTINCT_EXPERTS).map(distinct).collect::<Result<Vec<_>>>()?;
    let (gate_up, down) = distinct.iter().cloned().cycle().take(count).unzip();
    let scales = (0..count).map(|expert| 0.5 + (expert % 7) as f32 / 4.0).collect();
    let mixture = backend.mixture(Experts { gate_up, down, scales, chosen, activation })?;
    // The first expert is popular enough to need several shares, and the last is avoided.
    let bias =
        (0..count).map(|expert| if expert == 0 { 2_f32 } else { -4.0 * f32::from(expert + 1 == count) });
    let router = random(2, ROWS, count)?.broadcast_add(&Tensor::from_iter(bias, &Device::Cpu)?)?;
    let x = random(1, ROWS, hidden)?;
    Ok(move |rows: &Range<usize>| {
        let (x, mut out) = (backend.operand_of(&part(&x, rows)?)?, backend.empty()?);
        backend.experts(&x, &backend.upload(&part(&router, rows)?)?, &mixture, &mut out)?;
        Ok(vec![backend.download(&out)?])
    })
}
