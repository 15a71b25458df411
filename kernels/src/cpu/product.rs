//! The one matrix product, behind linear layers and both halves of attention.
//!
//! Each output is a single chain of multiply-adds over its inputs in order. Tiling only decides
//! which chains run side by side, so a row's result never depends on the other rows.

use super::buffer::Rows;
use super::isa::{Isa, LANES, Line};
use super::math::narrow;

/// The most inputs in one product, which is also the largest head size.
pub const MAX_DEPTH: usize = 512;
/// Constant, so that a tile reaches its rows by displacement; and an odd number of cache lines,
/// so that they fall in different cache sets.
const OPERAND_STRIDE: usize = MAX_DEPTH + LANES;
/// Rows whose sums stay in registers: 12 of AVX2's 16, or 24 of AVX-512's 32.
pub const TILE_ROWS: usize = 6;

/// The left side of a product, in the form that the instruction set multiplies.
#[derive(Default)]
pub struct Operand(Rows);

impl Operand {
    pub fn reshape(&mut self, rows: usize) {
        self.0.reshape(rows, OPERAND_STRIDE);
    }

    #[inline(always)]
    pub fn set<I: Isa>(&mut self, row: usize, values: &[f32]) {
        let words = self.0.row_mut(row);
        if I::PAIRED {
            for (half, &value) in bytemuck::cast_slice_mut::<f32, u16>(words).iter_mut().zip(values) {
                *half = narrow(value);
            }
        } else {
            words[..values.len()].copy_from_slice(values);
        }
    }

    #[inline(always)]
    pub fn rows(&self, first: usize, count: usize) -> &[f32] {
        &self.0.values()[first * OPERAND_STRIDE..][..count * OPERAND_STRIDE]
    }
}

/// The right side: `count` panels of 16 columns, `stride` lines apart, each `pairs` lines deep.
#[derive(Clone, Copy)]
pub struct Panels<'a> {
    pub lines: &'a [Line],
    pub count: usize,
    pub stride: usize,
    pub pairs: usize,
}

/// Where the sums go, and whether they continue from what is there.
pub struct Sums<'a> {
    pub values: &'a mut [f32],
    pub stride: usize,
    pub resume: bool,
}

/// One tile's view of the product.
#[derive(Clone, Copy)]
struct Tile {
    operand: *const f32,
    lines: *const Line,
    panel_stride: usize,
    pairs: usize,
    sums: *mut f32,
    sums_stride: usize,
    resume: bool,
    /// The tiles over one group of panels each prefetch a share of the next group, so that
    /// memory streams evenly while they compute.
    ahead: *const u8,
    ahead_step: usize,
}

/// Multiplies `operand`, from [`Operand::rows`], by `panels`.
pub fn multiply<I: Isa>(isa: I, operand: &[f32], panels: Panels, sums: Sums) {
    let rows = operand.len() / OPERAND_STRIDE;
    assert!(rows > 0 && panels.count > 0 && 2 * panels.pairs <= MAX_DEPTH);
    assert!((panels.count - 1) * panels.stride + panels.pairs <= panels.lines.len());
    assert!((rows - 1) * sums.stride + panels.count * LANES <= sums.values.len());

    let tiles = rows.div_ceil(TILE_ROWS);
    let (short_height, tall_tiles) = (rows / tiles, rows % tiles);
    let ahead_step = size_of::<Line>().div_ceil(tiles);
    let mut panel = 0;
    while panel < panels.count {
        // Few rows need more columns to hide the latency of a multiply-add.
        let width = match panels.count - panel {
            4.. if I::WIDE => 4,
            2.. if rows <= 2 => 2,
            _ => 1,
        };
        let lines = panels.lines[panel * panels.stride..].as_ptr();
        let mut row = 0;
        for index in 0..tiles {
            let height = short_height + usize::from(index < tall_tiles);
            let next_group = lines.wrapping_add(width * panels.stride).cast::<u8>();
            let tile = Tile {
                operand: operand[row * OPERAND_STRIDE..].as_ptr(),
                lines,
                panel_stride: panels.stride,
                pairs: panels.pairs,
                sums: sums.values[row * sums.stride + panel * LANES..].as_mut_ptr(),
                sums_stride: sums.stride,
                resume: sums.resume,
                ahead: next_group.wrapping_add(index * panels.pairs * ahead_step),
                ahead_step,
            };
            // SAFETY: the tile's rows and panels lie within those that the assertions checked.
            unsafe {
                match (width, height) {
                    (4, _) if I::WIDE => tile.run_rows::<I, 4>(isa, height),
                    (2, 1) => tile.run::<I, 1, 2>(isa),
                    (2, _) => tile.run::<I, 2, 2>(isa),
                    _ => tile.run_rows::<I, 1>(isa, height),
                }
            }
            row += height;
        }
        panel += width;
    }
}

impl Tile {
    /// # Safety
    /// As for [`Self::run`], with `ROWS = height`.
    #[inline(always)]
    unsafe fn run_rows<I: Isa, const PANELS: usize>(&self, isa: I, height: usize) {
        // SAFETY: passed on from the caller.
        unsafe {
            match height {
                1 => self.run::<I, 1, PANELS>(isa),
                2 => self.run::<I, 2, PANELS>(isa),
                3 => self.run::<I, 3, PANELS>(isa),
                4 => self.run::<I, 4, PANELS>(isa),
                5 => self.run::<I, 5, PANELS>(isa),
                _ => self.run::<I, TILE_ROWS, PANELS>(isa),
            }
        }
    }

    /// # Safety
    /// The pointers must be valid for `ROWS` rows and `PANELS` panels of `pairs` lines.
    #[inline(always)]
    #[expect(clippy::needless_range_loop, reason = "constant indices keep the arrays in registers")]
    unsafe fn run<I: Isa, const ROWS: usize, const PANELS: usize>(&self, isa: I) {
        isa.enable(
            #[inline(always)]
            move || {
                let tile = *self;
                let words_per_pair = if I::PAIRED { 1 } else { 2 };
                let place = |row: usize, panel: usize| {
                    tile.sums.wrapping_add(row * tile.sums_stride + panel * LANES).cast::<[f32; LANES]>()
                };
                let zero = isa.load(&[0.0; LANES]);
                let mut sums = [[zero; PANELS]; ROWS];
                // SAFETY: every access is to a row below ROWS, a panel below PANELS and a pair
                // below `pairs`, which the caller vouches for.
                unsafe {
                    if tile.resume {
                        for row in 0..ROWS {
                            for panel in 0..PANELS {
                                sums[row][panel] = isa.load(&*place(row, panel));
                            }
                        }
                    }
                    for pair in 0..tile.pairs {
                        for panel in 0..PANELS {
                            isa.prefetch(tile.ahead.wrapping_add(
                                panel * tile.panel_stride * size_of::<Line>() + pair * tile.ahead_step,
                            ));
                        }
                        for word in 0..words_per_pair {
                            let mut weights = [zero; PANELS];
                            for panel in 0..PANELS {
                                weights[panel] =
                                    isa.weights(&*tile.lines.add(panel * tile.panel_stride + pair), word);
                            }
                            for row in 0..ROWS {
                                let operand =
                                    *tile.operand.add(row * OPERAND_STRIDE + pair * words_per_pair + word);
                                for panel in 0..PANELS {
                                    sums[row][panel] =
                                        isa.accumulate(sums[row][panel], operand, weights[panel]);
                                }
                            }
                        }
                    }
                    for row in 0..ROWS {
                        for panel in 0..PANELS {
                            isa.store(sums[row][panel], &mut *place(row, panel));
                        }
                    }
                }
            },
        );
    }
}
