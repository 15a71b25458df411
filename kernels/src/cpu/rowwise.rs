//! Norms, activations and other operations that treat each row alone.

use std::cell::RefCell;
use std::ops::Range;

use super::buffer::Rows;
use super::context::Cpu;
use super::isa::Isa;
use super::math::{activate, sigmoid, sum_of, tanh};
use super::operand::{Operand, fill_words, read_words};
use super::thread_pool::ThreadPool;
use crate::{Activation, Norm};

thread_local! {
    static ROW: RefCell<Rows> = RefCell::default();
}

/// Visits every row of `$rows` in parallel, with the instruction set enabled in the body and a
/// spare row of `$width` values.
macro_rules! each_row {
    ($isa:expr, $workers:expr, $rows:expr, $width:expr, |$index:pat_param, $row:ident, $spare:pat_param| $body:block) => {
        $rows.update($workers, &|$index, $row| {
            ROW.with_borrow_mut(|spare| {
                spare.reshape(1, $width);
                let $spare = spare.row_mut(0);
                $isa.enable(
                    #[inline(always)]
                    || $body,
                )
            })
        })
    };
}

#[inline(always)]
pub fn normalise(values: &mut [f32], norm: &Norm<Cpu>) {
    for (run, weights) in values.chunks_mut(norm.width).zip(norm.weight.chunks(norm.width).cycle()) {
        if norm.subtract_mean {
            let mean = sum_of(run, |value| value) / norm.width as f32;
            run.iter_mut().for_each(|value| *value -= mean);
        }
        let factor = 1.0 / (sum_of(run, |value| value * value) / norm.width as f32 + norm.epsilon).sqrt();
        for (value, weight) in run.iter_mut().zip(weights) {
            *value = *value * factor * weight;
        }
    }
}

/// Returns `values` or, if there is a norm, their normalised copy in `spare`.
#[inline(always)]
fn normed<'a>(values: &'a [f32], norm: Option<&Norm<Cpu>>, spare: &'a mut [f32]) -> &'a [f32] {
    let Some(norm) = norm else { return values };
    spare.copy_from_slice(values);
    normalise(spare, norm);
    spare
}

pub fn norm<I: Isa>(isa: I, workers: &ThreadPool, x: &mut Rows, columns: Range<usize>, norm: &Norm<Cpu>) {
    each_row!(isa, workers, x, 0, |_, row, _| { normalise(&mut row[columns.clone()], norm) });
}

pub fn gated_norm<I: Isa>(
    isa: I,
    workers: &ThreadPool,
    [x, gate]: [&Rows; 2],
    norm: &Norm<Cpu>,
    out: &mut Operand,
) {
    out.reshape::<I>(x.count(), x.width());
    each_row!(isa, workers, out.words, x.width(), |index, words, spare| {
        activate::<I>(Activation::Silu, gate.row(index), x.row(index), spare);
        normalise(spare, norm);
        fill_words(isa, words, spare);
    });
}

pub fn operand<I: Isa>(isa: I, workers: &ThreadPool, x: &Rows, norm: Option<&Norm<Cpu>>, out: &mut Operand) {
    out.reshape::<I>(x.count(), x.width());
    each_row!(isa, workers, out.words, x.width(), |index, words, spare| {
        fill_words(isa, words, normed(x.row(index), norm, spare));
    });
}

pub fn add<I: Isa>(
    isa: I,
    workers: &ThreadPool,
    x: &mut Rows,
    factor: f32,
    y: &Rows,
    norm: Option<&Norm<Cpu>>,
) {
    assert_eq!((x.count(), x.width()), (y.count(), y.width()));
    each_row!(isa, workers, x, y.width(), |index, row, spare| {
        for (x, y) in row.iter_mut().zip(normed(y.row(index), norm, spare)) {
            *x += factor * y;
        }
    });
}

pub fn add_bias<I: Isa>(isa: I, workers: &ThreadPool, x: &mut Rows, bias: &[f32]) {
    assert_eq!(x.width(), bias.len());
    each_row!(isa, workers, x, 0, |_, row, _| {
        for (x, bias) in row.iter_mut().zip(bias) {
            *x += bias;
        }
    });
}

pub fn scale<I: Isa>(isa: I, workers: &ThreadPool, x: &mut Rows, factor: f32, cap: Option<f32>) {
    each_row!(isa, workers, x, 0, |_, row, _| {
        for x in row {
            *x = match cap {
                Some(cap) => cap * tanh::<I>(*x * (factor / cap)),
                None => *x * factor,
            };
        }
    });
}

pub fn act_and_mul<I: Isa>(
    isa: I,
    workers: &ThreadPool,
    activation: Activation,
    gate: &Rows,
    (up, up_start): (&Rows, usize),
    out: &mut Operand,
) {
    out.reshape::<I>(gate.count(), gate.width());
    each_row!(isa, workers, out.words, gate.width(), |index, words, spare| {
        activate::<I>(activation, gate.row(index), &up.row(index)[up_start..][..gate.width()], spare);
        fill_words(isa, words, spare);
    });
}

pub fn sigmoid_gate<I: Isa>(isa: I, workers: &ThreadPool, x: &mut Operand, gates: &Rows) {
    assert!(gates.count() == x.count() && [1, x.width].contains(&gates.width()));
    let width = x.width;
    each_row!(isa, workers, x.words, width, |index, words, spare| {
        read_words::<I>(words, spare);
        match gates.row(index) {
            &[gate] => spare.iter_mut().for_each(|value| *value *= sigmoid::<I>(gate)),
            gates => spare.iter_mut().zip(gates).for_each(|(value, &gate)| *value *= sigmoid::<I>(gate)),
        }
        fill_words(isa, words, spare);
    });
}

pub fn select(workers: &ThreadPool, x: &Rows, indices: &[u32], out: &mut Rows) {
    out.reshape(indices.len(), x.width());
    out.update(workers, &|index, row| row.copy_from_slice(x.row(indices[index] as usize)));
}
