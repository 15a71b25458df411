//! The gated delta rule. A row's write depends on the whole state, so rows are taken one at a time.

use std::ops::Range;

use crate::RecurrentShape;
use crate::cpu::isa::{Isa, LANES};

/// This many independent sums are enough to hide the latency of a multiply-add.
const SUMS: usize = 4;

#[inline(always)]
pub fn scan_row<I: Isa>(
    isa: I,
    row: &[f32],
    shape: RecurrentShape,
    columns: &Range<usize>,
    strip: &mut [f32],
    out: &mut [f32],
) {
    let head = columns.start / shape.value_size;
    let key_start = head / (shape.value_heads / shape.key_heads) * shape.key_size;
    let [queries, keys] =
        [0, shape.key_width()].map(|start| row[start + key_start..][..shape.key_size].as_chunks::<SUMS>().0);
    let (beta, decay) = (row[shape.channels() + head], row[shape.channels() + shape.value_heads + head]);
    let values = &row[2 * shape.key_width()..][columns.clone()];
    let strip = strip.as_chunks_mut::<LANES>().0.as_chunks_mut::<SUMS>().0;

    let zero = isa.splat(0.0);
    let mut value_error = [0.0; LANES];
    let mut sums = [zero; SUMS];
    for (lines, keys) in strip.iter().zip(keys) {
        for i in 0..SUMS {
            sums[i] = isa.mul_add(isa.load(&lines[i]), isa.splat(keys[i]), sums[i]);
        }
    }
    isa.store(isa.add(isa.add(sums[0], sums[1]), isa.add(sums[2], sums[3])), &mut value_error);
    for (predicted, value) in value_error.iter_mut().zip(values) {
        *predicted = beta * (value - decay * *predicted);
    }

    let value_error = isa.load(&value_error);
    let decay = isa.splat(decay);
    let mut sums = [zero; SUMS];
    for (lines, (keys, queries)) in strip.iter_mut().zip(keys.iter().zip(queries)) {
        for i in 0..SUMS {
            let line =
                isa.mul_add(isa.load(&lines[i]), decay, isa.mul_add(value_error, isa.splat(keys[i]), zero));
            isa.store(line, &mut lines[i]);
            sums[i] = isa.mul_add(line, isa.splat(queries[i]), sums[i]);
        }
    }
    isa.store(isa.add(isa.add(sums[0], sums[1]), isa.add(sums[2], sums[3])), &mut out.as_chunks_mut().0[0]);
}
