//! The matmul (GEMM) microkernel, behind linear layers and both matmuls of attention.
//!
//! Each output is a single chain of multiply-adds over its inputs in order. Tiling only decides
//! which chains run side by side, so a row's result never depends on the other rows.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::buffer::{Blocks, Rows};
use super::isa::{Isa, LANES, Line};
use super::packing::{GROUP_PANELS, Strip};

/// The sums of this many rows stay in registers: 12 of AVX2's 16, or 24 of AVX-512's 32.
pub const TILE_ROWS: usize = 6;
/// From this many rows on, a tile of one panel gains by converting its bf16 weights once for all of them.
const WIDENING_ROWS: usize = 4 * TILE_ROWS;
/// This many pairs are converted at a time, which fills half of an L1 cache.
const WIDENED_PAIRS: usize = 128;

/// The left side of a matmul, as rows of operand words.
#[derive(Clone, Copy)]
pub struct Lhs<'a> {
    words: &'a [f32],
    stride: usize,
    rows: usize,
}

impl<'a> Lhs<'a> {
    #[inline(always)]
    pub fn new(words: &'a Rows, rows: Range<usize>, first_word: usize) -> Self {
        let stride = words.stride();
        Self { words: &words.values()[rows.start * stride + first_word..], stride, rows: rows.len() }
    }

    #[inline(always)]
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// A row's words from the first on, and whatever follows them.
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.words[row * self.stride..]
    }
}

/// Where the sums go, and whether they continue from what is there.
pub struct Accumulators<'a> {
    values: &'a mut [f32],
    stride: usize,
    resume: bool,
}

impl<'a> Accumulators<'a> {
    #[inline(always)]
    pub fn new(sums: &'a mut Rows, row: usize, column: usize, resume: bool) -> Self {
        let stride = sums.stride();
        Self { values: &mut sums.values_mut()[row * stride + column..], stride, resume }
    }

    /// Replaces `sums` with what is there, if they continue from it.
    #[inline(always)]
    pub fn load<I: Isa, const PANELS: usize>(&self, isa: I, sums: &mut [[I::Vector; PANELS]]) {
        for (row, sums) in sums.iter_mut().enumerate().filter(|_| self.resume) {
            let values = &self.values[row * self.stride..].as_chunks().0[..PANELS];
            for (sum, values) in sums.iter_mut().zip(values) {
                *sum = isa.load(values);
            }
        }
    }

    #[inline(always)]
    pub fn store<I: Isa, const PANELS: usize>(&mut self, isa: I, sums: &[[I::Vector; PANELS]]) {
        for (row, sums) in sums.iter().enumerate() {
            let values = &mut self.values[row * self.stride..].as_chunks_mut().0[..PANELS];
            for (sum, values) in sums.iter().zip(values) {
                isa.store(*sum, values);
            }
        }
    }
}

/// The memory that a matmul fetches while it computes, which need not be valid.
#[derive(Clone, Copy)]
pub struct Prefetch {
    pub address: *const u8,
    /// The bytes to fetch for each pair of inputs that the matmul has.
    pub pair_bytes: usize,
}

/// The pointers and strides of a column of tiles, after their bounds have been checked.
struct Tiles {
    words: *const f32,
    words_stride: usize,
    lines: *const Line,
    panel_stride: usize,
    pair_stride: usize,
    pairs: usize,
    sums: *mut f32,
    sums_stride: usize,
    resume: bool,
    /// Each tile prefetches a share of the next strip, so memory streams evenly while they compute.
    ahead: *const u8,
    ahead_step: usize,
}

/// Multiplies `lhs` by `strip`, and meanwhile prefetches a strip of the same shape at `ahead`, which need not
/// be valid.
#[inline(always)]
pub fn matmul<I: Isa>(isa: I, lhs: Lhs, strip: Strip, sums: Accumulators, ahead: *const Line) {
    if const { !I::WIDE } && lhs.rows >= WIDENING_ROWS {
        return matmul_widened(isa, lhs, strip, sums, ahead);
    }
    let ahead = Prefetch { address: ahead.cast(), pair_bytes: strip.pair_stride * size_of::<Line>() };
    multiply::<I, false>(isa, lhs, strip, sums, ahead);
}

/// Converts one panel to f32 a block at a time, and multiplies by that.
#[inline(never)]
fn matmul_widened<I: Isa>(isa: I, lhs: Lhs, strip: Strip, sums: Accumulators, ahead: *const Line) {
    assert!(!I::PAIRED && (strip.panels, strip.pair_stride) == (1, 1));
    let mut buffer = [[MaybeUninit::<Line>::uninit(); 2]; WIDENED_PAIRS];
    let blocks = Blocks::new(strip.pairs, WIDENED_PAIRS);
    for pairs in (0..blocks.count()).map(|block| blocks.get(block)) {
        let (lines, widened) = (&strip.lines[pairs.clone()], &mut buffer[..pairs.len()]);
        isa.enable(
            #[inline(always)]
            || {
                for (line, widened) in lines.iter().zip(widened.iter_mut()) {
                    for (input, widened) in widened.iter_mut().enumerate() {
                        let mut values = [0.0; LANES];
                        isa.store(isa.weights(line, input), &mut values);
                        widened.write(bytemuck::cast(values));
                    }
                }
            },
        );
        // SAFETY: the loop has written both lines of every pair.
        let widened = unsafe { widened.as_flattened().assume_init_ref() };
        matmul_unpacked(
            isa,
            Lhs { words: &lhs.words[2 * pairs.start..], ..lhs },
            (widened, 1, pairs.len()),
            Accumulators { values: sums.values, stride: sums.stride, resume: sums.resume || pairs.start > 0 },
            Prefetch { address: ahead.wrapping_add(pairs.start).cast(), pair_bytes: size_of::<Line>() },
        );
    }
}

/// Multiplies by weights that are ready for [`Isa::accumulate`], with a line of each panel for every operand
/// word.
#[inline(always)]
pub fn matmul_unpacked<I: Isa>(
    isa: I,
    lhs: Lhs,
    (lines, panels, pairs): (&[Line], usize, usize),
    sums: Accumulators,
    ahead: Prefetch,
) {
    let strip = Strip { lines, panels, pairs, panel_stride: 1, pair_stride: panels };
    if const { I::PAIRED } {
        multiply::<I, false>(isa, lhs, strip, sums, ahead);
    } else {
        multiply::<I, true>(isa, lhs, strip, sums, ahead);
    }
}

/// With `F32`, a line has the f32 weights of one input, so a pair takes two steps of the strip's stride.
#[inline(always)]
fn multiply<I: Isa, const F32: bool>(isa: I, lhs: Lhs, strip: Strip, sums: Accumulators, ahead: Prefetch) {
    let Strip { panels, pairs, panel_stride, pair_stride, .. } = strip;
    let rows = lhs.rows;
    let words = if I::PAIRED { pairs } else { 2 * pairs };
    assert!(rows > 0 && pairs > 0 && (rows - 1) * lhs.stride + words <= lhs.words.len());
    assert!(matches!((panels, panel_stride, pair_stride), (1 | 2, ..) | (GROUP_PANELS, 1, GROUP_PANELS)));
    let steps = if F32 { 2 * pairs } else { pairs };
    assert!(!F32 || (!I::PAIRED && (panel_stride, pair_stride) == (1, panels)));
    assert!((panels - 1) * panel_stride + (steps - 1) * pair_stride < strip.lines.len());
    assert!((rows - 1) * sums.stride + panels * LANES <= sums.values.len());

    let count = rows.div_ceil(TILE_ROWS);
    let mut tiles = Tiles {
        words: lhs.words.as_ptr(),
        words_stride: lhs.stride,
        lines: strip.lines.as_ptr(),
        panel_stride,
        pair_stride,
        pairs,
        sums: sums.values.as_mut_ptr(),
        sums_stride: sums.stride,
        resume: sums.resume,
        ahead: ahead.address,
        ahead_step: ahead.pair_bytes.div_ceil(count),
    };
    // Heights differ by one at most: a tile of one or two rows would wait on its own sums.
    let (short, tall) = (rows / count, rows % count);
    for (height, count) in [(short + 1, tall), (short, count - tall)] {
        // SAFETY: the heights add up to the rows, and the shape is that which the assertions checked.
        unsafe {
            match (panels, height) {
                _ if count == 0 => {}
                (GROUP_PANELS, _) if const { I::WIDE } => {
                    tiles.run_of_height::<I, F32, GROUP_PANELS>(isa, height, count)
                }
                (2, 1) if const { !F32 } => tiles.run::<I, F32, 1, 2>(isa, count),
                (2, 2) if const { !F32 } => tiles.run::<I, F32, 2, 2>(isa, count),
                (1, _) => tiles.run_of_height::<I, F32, 1>(isa, height, count),
                _ => unreachable!("the strip was cut for other rows or another instruction set"),
            }
        }
    }
}

impl Tiles {
    /// # Safety
    /// As for [`Self::run`], with `ROWS = height`.
    #[inline(always)]
    unsafe fn run_of_height<I: Isa, const F32: bool, const PANELS: usize>(
        &mut self,
        isa: I,
        height: usize,
        count: usize,
    ) {
        // SAFETY: passed on from the caller.
        unsafe {
            match height {
                1 => self.run::<I, F32, 1, PANELS>(isa, count),
                2 => self.run::<I, F32, 2, PANELS>(isa, count),
                3 => self.run::<I, F32, 3, PANELS>(isa, count),
                4 => self.run::<I, F32, 4, PANELS>(isa, count),
                5 => self.run::<I, F32, 5, PANELS>(isa, count),
                _ => self.run::<I, F32, TILE_ROWS, PANELS>(isa, count),
            }
        }
    }

    /// Computes `count` tiles and moves past them. It is never inlined, so that the caller's values do not
    /// compete for its registers.
    ///
    /// # Safety
    /// The pointers must be valid for `count * ROWS` rows and `PANELS` panels of `pairs` pairs.
    #[inline(never)]
    unsafe fn run<I: Isa, const F32: bool, const ROWS: usize, const PANELS: usize>(
        &mut self,
        isa: I,
        count: usize,
    ) {
        isa.enable(
            #[inline(always)]
            move || {
                for _ in 0..count {
                    // SAFETY: passed on from the caller.
                    unsafe { self.tile::<I, F32, ROWS, PANELS>(isa) };
                    self.words = self.words.wrapping_add(ROWS * self.words_stride);
                    self.sums = self.sums.wrapping_add(ROWS * self.sums_stride);
                    self.ahead = self.ahead.wrapping_add(self.pairs * self.ahead_step);
                }
            },
        );
    }

    /// # Safety
    /// The pointers must be valid for `ROWS` rows and `PANELS` panels of `pairs` pairs.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
    unsafe fn tile<I: Isa, const F32: bool, const ROWS: usize, const PANELS: usize>(&self, isa: I) {
        let Self { words, words_stride, mut lines, sums: out, sums_stride, mut ahead, ahead_step, .. } =
            *self;
        let (panel_stride, pair_stride) =
            if F32 || PANELS == GROUP_PANELS { (1, PANELS) } else { (self.panel_stride, self.pair_stride) };
        let words_per_pair = if I::PAIRED { 1 } else { 2 };
        let place = |row: usize, panel: usize| {
            out.wrapping_add(row * sums_stride + panel * LANES).cast::<[f32; LANES]>()
        };
        let zero = isa.splat(0.0);
        let mut sums = [[zero; PANELS]; ROWS];
        // SAFETY: every access is to a row below ROWS, a panel below PANELS and a pair below
        // `pairs`, which the caller vouches for.
        unsafe {
            if self.resume {
                for row in 0..ROWS {
                    for panel in 0..PANELS {
                        sums[row][panel] = isa.load(&*place(row, panel));
                    }
                }
            }
            for pair in 0..self.pairs {
                for panel in 0..PANELS {
                    isa.prefetch(ahead.wrapping_add(panel * panel_stride * size_of::<Line>()));
                }
                ahead = ahead.wrapping_add(ahead_step);
                for word in 0..words_per_pair {
                    let mut weights = [zero; PANELS];
                    for panel in 0..PANELS {
                        weights[panel] = if F32 {
                            isa.load(bytemuck::cast_ref(&*lines.add(word * PANELS + panel)))
                        } else {
                            isa.weights(&*lines.add(panel * panel_stride), word)
                        };
                    }
                    for row in 0..ROWS {
                        let operand = *words.add(row * words_stride + pair * words_per_pair + word);
                        for panel in 0..PANELS {
                            sums[row][panel] = isa.accumulate(sums[row][panel], operand, weights[panel]);
                        }
                    }
                }
                lines = lines.wrapping_add(if F32 { 2 * PANELS } else { pair_stride });
            }
            for row in 0..ROWS {
                for panel in 0..PANELS {
                    isa.store(sums[row][panel], &mut *place(row, panel));
                }
            }
        }
    }
}
