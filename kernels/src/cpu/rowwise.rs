//! Operations that treat each row alone.

use super::Cpu;
use super::buffer::Rows;
use super::isa::Isa;
use super::math::{activate, sum_of, tanh};
use crate::{Activation, HeadTransform, Norm};

/// Visits every row of `$rows` in parallel, with the instruction set enabled in the body.
macro_rules! each_row {
    ($isa:expr, $rows:expr, |$index:pat_param, $row:ident| $body:block) => {
        $rows.update(&|$index, $row| {
            $isa.enable(
                #[inline(always)]
                || $body,
            )
        })
    };
}

#[inline(always)]
fn normalise(values: &mut [f32], norm: &Norm<Cpu>) {
    for run in values.chunks_mut(norm.width) {
        let factor = 1.0 / (sum_of(run, |value| value * value) / norm.width as f32 + norm.epsilon).sqrt();
        for (value, weight) in run.iter_mut().zip(&norm.weight) {
            *value = *value * factor * weight;
        }
    }
}

#[inline(always)]
fn rotate(heads: &mut [f32], angles: &[f32]) {
    let (cos, sin) = angles.split_at(angles.len() / 2);
    for head in heads.chunks_mut(angles.len()) {
        let (first, second) = head.split_at_mut(cos.len());
        for ((first, second), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
            (*first, *second) = (*first * cos - *second * sin, *second * cos + *first * sin);
        }
    }
}

pub fn norm<I: Isa>(isa: I, x: &Rows, norm: &Norm<Cpu>, out: &mut Rows) {
    out.reshape(x.count(), x.width());
    each_row!(isa, out, |index, row| {
        row.copy_from_slice(x.row(index));
        normalise(row, norm);
    });
}

pub fn add<I: Isa>(isa: I, x: &mut Rows, factor: f32, y: &Rows) {
    assert_eq!((x.count(), x.width()), (y.count(), y.width()));
    each_row!(isa, x, |index, row| {
        for (x, y) in row.iter_mut().zip(y.row(index)) {
            *x += factor * y;
        }
    });
}

pub fn scale<I: Isa>(isa: I, x: &mut Rows, factor: f32, cap: Option<f32>) {
    each_row!(isa, x, |_, row| {
        for x in row {
            *x = match cap {
                Some(cap) => cap * tanh::<I>(*x * (factor / cap)),
                None => *x * factor,
            };
        }
    });
}

pub fn gated<I: Isa>(
    isa: I,
    activation: Activation,
    gate: &Rows,
    (up, up_start): (&Rows, usize),
    width: usize,
    out: &mut Rows,
) {
    out.reshape(gate.count(), width);
    each_row!(isa, out, |index, row| {
        let (gate, up) = (&gate.row(index)[..width], &up.row(index)[up_start..][..width]);
        for (out, (&gate, up)) in row.iter_mut().zip(gate.iter().zip(up)) {
            *out = activate::<I>(activation, gate) * up;
        }
    });
}

pub fn select(x: &Rows, indices: &[u32], out: &mut Rows) {
    out.reshape(indices.len(), x.width());
    out.update(&|index, row| row.copy_from_slice(x.row(indices[index] as usize)));
}

pub fn transform_heads<I: Isa>(isa: I, qkv: &mut Rows, transform: &HeadTransform<Cpu>) {
    let heads = transform.heads;
    each_row!(isa, qkv, |index, row| {
        let (queries, rest) = row.split_at_mut(heads.query_width());
        let (keys, values) = rest.split_at_mut(rest.len() / 2);
        for (part, norm, angles) in [
            (queries, transform.query_norm, transform.angles),
            (keys, transform.key_norm, transform.angles),
            (values, transform.value_norm, None),
        ] {
            if let Some(norm) = norm {
                normalise(part, norm);
            }
            if let Some(angles) = angles {
                rotate(part, angles.row(index));
            }
        }
    });
}
