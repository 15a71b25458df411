//! Mamba-2's scan. Its state's elements evolve apart, so a few stay in registers through a chunk of rows. Each
//! still meets the rows in order, and each output sums its keys in order, so chunks change no bit. The matmul form
//! of the scan (SSD) would round differently wherever a sequence is cut.

use std::array::from_fn;
use std::ops::Range;

use crate::Recurrence;
use crate::cpu::buffer::{Rows, SharedRows};
use crate::cpu::context::Cpu;
use crate::cpu::isa::{Isa, LANES};

/// The state of this many keys takes half of AVX2's registers.
const KEYS: usize = 4;
/// The keys and queries of this many rows stay in the L1 cache.
const CHUNK_ROWS: usize = 32;

/// Advances the strip of the state that has these value columns, and writes them in each row of `out`.
///
/// # Safety
/// Nothing else may use those rows and columns of `out` meanwhile.
#[inline(always)]
pub unsafe fn scan<I: Isa>(
    isa: I,
    (x, rows): (&Rows, Range<usize>),
    layer: &Recurrence<Cpu>,
    columns: &Range<usize>,
    strip: &mut [f32],
    out: &SharedRows,
) {
    // SAFETY: passed on from the caller.
    let mut write =
        |row: usize, sums: &[f32; LANES]| unsafe { out.part(row, columns.clone()) }.copy_from_slice(sums);
    if rows.len() == 1 {
        return scan_chunk::<I, 1>(isa, (x, rows), layer, columns.start, strip, &mut write);
    }
    for first in rows.clone().step_by(CHUNK_ROWS) {
        let chunk = first..rows.end.min(first + CHUNK_ROWS);
        scan_chunk::<I, CHUNK_ROWS>(isa, (x, chunk), layer, columns.start, strip, &mut write);
    }
}

/// What one row gives a strip. Each vector fills one cache line.
#[repr(C, align(64))]
struct Token<'a> {
    /// The values, multiplied by the write strength.
    written: [f32; LANES],
    sums: [f32; LANES],
    decay: f32,
    queries: &'a [[f32; KEYS]],
    keys: &'a [[f32; KEYS]],
}

#[inline(always)]
fn scan_chunk<I: Isa, const ROWS: usize>(
    isa: I,
    (x, rows): (&Rows, Range<usize>),
    Recurrence { shape, skips, .. }: &Recurrence<Cpu>,
    column: usize,
    strip: &mut [f32],
    write: &mut impl FnMut(usize, &[f32; LANES]),
) {
    let head = column / shape.value_size;
    let key_start = head / (shape.value_heads / shape.key_heads) * shape.key_size;
    let blocks = strip.as_chunks_mut::<LANES>().0.as_chunks_mut::<KEYS>().0;
    let mut tokens: [Token; ROWS] = from_fn(
        #[inline(always)]
        |index| {
            let row = x.row(rows.start + index.min(rows.len() - 1));
            let values = row[2 * shape.key_width() + column..].as_chunks::<LANES>().0[0];
            if ROWS > 1 {
                // Rows lie too far apart for the hardware to fetch the next chunk's.
                for column in [
                    2 * shape.key_width() + column,
                    shape.channels() + head,
                    shape.channels() + shape.value_heads + head,
                ] {
                    isa.prefetch(row.as_ptr().wrapping_add(ROWS * x.stride() + column).cast());
                }
            }
            let (strength, skip) = (row[shape.channels() + head], skips[head]);
            Token {
                written: values.map(|value| value * strength),
                sums: values.map(|value| value * skip),
                decay: row[shape.channels() + shape.value_heads + head],
                queries: &row[key_start..].as_chunks().0[..blocks.len()],
                keys: &row[shape.key_width() + key_start..].as_chunks().0[..blocks.len()],
            }
        },
    );
    let tokens = &mut tokens[..if ROWS == 1 { 1 } else { rows.len() }];
    for (block, lines) in blocks.iter_mut().enumerate() {
        let mut state = [isa.splat(0.0); KEYS];
        for key in 0..KEYS {
            state[key] = isa.load(&lines[key]);
        }
        for Token { written, sums, decay, queries, keys } in tokens.iter_mut() {
            let (written, decay, mut sum) = (isa.load(written), isa.splat(*decay), isa.load(sums));
            for key in 0..KEYS {
                state[key] = isa.mul_add(written, isa.splat(keys[block][key]), isa.mul(state[key], decay));
                sum = isa.mul_add(state[key], isa.splat(queries[block][key]), sum);
            }
            isa.store(sum, sums);
        }
        for key in 0..KEYS {
            isa.store(state[key], &mut lines[key]);
        }
    }
    for (row, token) in rows.zip(tokens) {
        write(row, &token.sums);
    }
}
