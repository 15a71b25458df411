//! The checks of the operations that treat each row alone.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

use super::probe::{Probe, padded, skipped_rows};
use super::tensors::{part, random};
use crate::cuda::matrix::CHUNK;
use crate::{Activation, Backend, Batch, Norm, ResidualAdd, Row};

/// Nothing in these kernels depends on the number of rows.
const FEW_ROWS: usize = 7;

pub fn norm<B: Backend>(backend: &B, seed: u64, width: usize) -> Result<Norm<B>> {
    Ok(Norm {
        weight: backend.vector(&random(seed, 1, width)?.flatten_all()?)?,
        width,
        epsilon: 0.01,
        subtract_mean: false,
    })
}

fn few(rows: &Range<usize>) -> Range<usize> {
    rows.start..rows.end.min(rows.start + FEW_ROWS)
}

pub fn elementwise<B: Probe>(
    backend: &B,
    (width, _): (usize, usize),
    large_offsets: bool,
) -> Result<impl Fn(&Range<usize>) -> Result<Vec<Tensor>>> {
    let first = skipped_rows(large_offsets, width);
    let table = backend.matrix_from(first, &random(1, 37, width)?)?;
    Ok(move |_: &Range<usize>| {
        let row = |token: usize| Row { token: (first + token) as u32, position: 0, table: 0 };
        let batch =
            Batch { rows: [36, 0, 17, 17, 5].map(row).into(), sampled: vec![0, 1, 4], ..Batch::default() };
        let mut plan = B::Plan::default();
        let mut x = backend.empty()?;
        let mut y = backend.empty()?;
        let step = backend.begin(&batch, &[], &mut plan)?;
        backend.embed(&table, &step, 1.5, &mut x)?;
        backend.select(&x, &step, &mut y)?;
        backend.add_bias(&mut x, &backend.vector(&random(2, 1, width)?.flatten_all()?)?)?;
        backend.scale(&mut x, 0.7, None)?;
        backend.scale(&mut y, 1.3, Some(2.0))?;
        Ok(vec![backend.download(&x)?, backend.download(&y)?])
    })
}

pub fn norms_in_place<B: Probe>(
    backend: &B,
    (width, run): (usize, usize),
    _large_offsets: bool,
) -> Result<impl Fn(&Range<usize>) -> Result<Vec<Tensor>>> {
    let (x, y) = (random(1, FEW_ROWS, width)?, random(2, FEW_ROWS, width)?);
    Ok(move |rows: &Range<usize>| {
        let (mut x, y) = (backend.upload(&part(&x, &few(rows))?)?, backend.upload(&part(&y, &few(rows))?)?);
        backend.add(&mut x, 3.0, &y, None)?;
        backend.norm(&mut x, &Norm { subtract_mean: true, ..norm(backend, 3, run)? })?;
        backend.add(&mut x, 0.4, &y, Some(&norm(backend, 4, run)?))?;
        backend.norm_columns(&mut x, (width - run) / 2, &norm(backend, 5, run)?)?;
        Ok(vec![backend.download(&x)?])
    })
}

pub fn norms_to_operands<B: Probe>(
    backend: &B,
    (width, run): (usize, usize),
    _large_offsets: bool,
) -> Result<impl Fn(&Range<usize>) -> Result<Vec<Tensor>>> {
    let (x, y) = (random(1, FEW_ROWS, width)?, random(2, FEW_ROWS, width)?);
    let [after, next] = [norm(backend, 3, width)?, norm(backend, 4, width)?];
    Ok(move |rows: &Range<usize>| {
        let (mut x, y) = (backend.upload(&part(&x, &few(rows))?)?, backend.upload(&part(&y, &few(rows))?)?);
        let [mut plain, mut joined] = [backend.empty_operand()?, backend.empty_operand()?];
        backend.operand(&x, None, &mut plain)?;
        backend.fused_add_norm(
            &mut x,
            &y,
            &ResidualAdd { norm: Some(&after), factor: 0.8, scale: 1.7 },
            Some(&next),
            &mut joined,
        )?;
        let mut results =
            vec![backend.operand_values(&plain)?, backend.operand_values(&joined)?, backend.download(&x)?];
        if width.is_multiple_of(CHUNK) {
            backend.gated_norm(&mut x, &y, &Norm { width: run, ..norm(backend, 5, width)? }, &mut plain)?;
            results.push(backend.operand_values(&plain)?);
        }
        Ok(results)
    })
}

pub fn gates<B: Probe>(
    backend: &B,
    (width, activation): (usize, Activation),
    _large_offsets: bool,
) -> Result<impl Fn(&Range<usize>) -> Result<Vec<Tensor>>> {
    let (gate, up) = ((random(1, FEW_ROWS, width)? * 4.0)?, (random(2, FEW_ROWS, width + 19)? * 4.0)?);
    Ok(move |_: &Range<usize>| {
        let halves = Tensor::cat(&[padded(&gate)?, padded(&up.narrow(1, 0, width)?)?], 1)?;
        let of_halves = backend.act_and_mul_halves_of(&backend.operand_of(&halves)?, width, activation)?;
        let mut of_rows = backend.empty_operand()?;
        backend.act_and_mul(
            activation,
            &backend.upload(&gate)?,
            (&backend.upload(&up)?, 11),
            &mut of_rows,
        )?;
        let mut sigmoid_gated = backend.operand_of(&gate)?;
        for gates_width in [width, 1] {
            backend.sigmoid_gate(&mut sigmoid_gated, &backend.upload(&random(3, FEW_ROWS, gates_width)?)?)?;
        }
        [of_halves, of_rows, sigmoid_gated].iter().map(|x| backend.operand_values(x)).collect()
    })
}
