//! Linear layers. The matmul is split into tasks for the threads, and each task applies its epilogue while
//! its sums are still in the cache.

use std::cell::RefCell;
use std::ops::Range;

use anyhow::{Result, ensure};

use super::buffer::{Blocks, Rows, SharedRows};
use super::isa::LANES;
use super::math::activate;
use super::matmul::{Accumulators, Lhs, TILE_ROWS, matmul};
use super::matrix::Matrix;
use super::narrow::{self, Decode, strip_panels};
use super::operand::{Operand, fill_words, words_of};
use super::packing::GROUP_PANELS;
use super::thread_pool::ThreadPool;
use crate::Activation;

/// This many rows are enough to hide the reading of the weights. Every operation assigns tasks by rows first,
/// so that a row tends to stay in one core's cache.
const MAX_TASK_ROWS: usize = 22 * TILE_ROWS;
const TASKS_PER_THREAD: usize = 4;
/// The prefetch distance for a single wide tile, which does little but read and is best served by the
/// hardware prefetcher. Longer distances cost up to a third of the bandwidth.
const STREAMING_PREFETCH_LINES: usize = 8;
/// Up to this many rows, a matmul is memory-bound.
const FEW_ROWS: usize = 6 * TILE_ROWS;
/// The sizes of a cache block: the lines of weights that all of a task's rows pass over before the next are
/// begun. With few rows a block fits the L1 cache, so that little is prefetched in vain; with many it fits
/// the L2.
const L1_BLOCK_LINES: usize = 256;
const L2_BLOCK_LINES: usize = 2048;

#[derive(Default)]
struct Scratch {
    sums: Rows,
    narrow: narrow::Scratch,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
    /// An operand in the order of a matrix's columns, on the thread that called the operation.
    static REORDERED: RefCell<Operand> = RefCell::default();
}

/// `count` matmuls, each of a range of the rows of `x` by its own matrix. The matrices have one shape. A
/// dense layer has one, and an MoE layer has one for each active expert.
#[derive(Clone, Copy)]
pub struct GroupedMatmul<'a> {
    pub x: &'a Operand,
    pub count: usize,
    pub part: &'a (dyn Fn(usize) -> (Range<usize>, &'a Matrix) + Sync),
}

/// Splits the rows and the panels among tasks. With many threads and a narrow matrix, tasks get fewer rows,
/// and then fewer panels, down to `min_panels`.
fn partition(rows: usize, panels: usize, min_panels: usize, threads: usize) -> (Blocks, Blocks) {
    let groups = panels.div_ceil(GROUP_PANELS);
    let row_blocks = rows.div_ceil(MAX_TASK_ROWS).max((TASKS_PER_THREAD * threads).div_ceil(groups));
    let rows = Blocks::new(rows, rows.div_ceil(row_blocks).next_multiple_of(TILE_ROWS));
    let mut width = GROUP_PANELS;
    while width > min_panels && rows.count() * panels.div_ceil(width) < threads {
        width /= 2;
    }
    (rows, Blocks::new(panels, width))
}

impl GroupedMatmul<'_> {
    fn shape(&self) -> &Matrix {
        (self.part)(0).1
    }

    /// Copies `x` with each row in the order of its own matrix's columns.
    fn reorder<I: Decode>(&self, workers: &ThreadPool, out: &mut Operand) {
        fn gather<T: bytemuck::Pod>(from: &[f32], order: &[u32], to: &mut [f32]) {
            let from: &[T] = bytemuck::cast_slice(from);
            for (value, &input) in bytemuck::cast_slice_mut(to).iter_mut().zip(order) {
                *value = from[input as usize];
            }
        }
        out.reshape::<I>(self.x.count(), self.x.width);
        out.words.update(workers, &|row, words| {
            let own = (0..self.count).map(self.part).find(|(rows, _)| rows.contains(&row));
            match own.and_then(|(_, weights)| weights.input_order.as_ref()) {
                Some(order) if I::PAIRED => gather::<u16>(self.x.words.row(row), order, words),
                Some(order) => gather::<f32>(self.x.words.row(row), order, words),
                None => words.copy_from_slice(self.x.words.row(row)),
            }
        });
    }

    /// Calls `epilogue` with a row, a panel, and that row's sums from the panel to the task's end. No two
    /// calls overlap.
    #[inline(always)]
    fn compute<I: Decode>(
        &self,
        isa: I,
        workers: &ThreadPool,
        min_panels: usize,
        epilogue: impl Fn(usize, usize, &[f32]) + Sync,
    ) {
        REORDERED.with_borrow_mut(|reordered| {
            let mut x = self.x;
            if (0..self.count).any(|index| (self.part)(index).1.input_order.is_some()) {
                self.reorder::<I>(workers, reordered);
                x = reordered;
            }
            self.run_tasks(isa, workers, x, min_panels, epilogue);
        });
    }

    #[inline(always)]
    fn run_tasks<I: Decode>(
        &self,
        isa: I,
        workers: &ThreadPool,
        x: &Operand,
        min_panels: usize,
        epilogue: impl Fn(usize, usize, &[f32]) + Sync,
    ) {
        let min_panels = self.shape().layout.map_or(min_panels, |_| min_panels.max(strip_panels::<I>()));
        let max_rows = (0..self.count).map(|index| (self.part)(index).0.len()).max().unwrap_or(0);
        let packing = self.shape().packing;
        let threads = workers.threads().div_ceil(self.count);
        let (row_blocks, panel_blocks) = partition(max_rows, packing.panels, min_panels, threads);
        let group_tasks = row_blocks.count() * panel_blocks.count();
        workers.run(self.count * group_tasks, &|task| {
            let ((all_rows, weights), task) = ((self.part)(task / group_tasks), task % group_tasks);
            assert_eq!((weights.inputs, weights.packing.panels), (self.x.width, packing.panels));
            let rows = row_blocks.get(task / panel_blocks.count());
            let panels = panel_blocks.get(task % panel_blocks.count());
            let rows = all_rows.start + rows.start..all_rows.end.min(all_rows.start + rows.end);
            if rows.is_empty() {
                return;
            }
            SCRATCH.with_borrow_mut(|scratch| {
                isa.enable(
                    #[inline(always)]
                    || {
                        matmul_task(isa, (x, 0), rows.clone(), weights, panels.clone(), scratch);
                        for (index, row) in rows.enumerate() {
                            let sums = scratch.sums.row_mut(index);
                            if let Some(bias) = &weights.bias {
                                for (sum, bias) in sums.iter_mut().zip(&bias[panels.start * LANES..]) {
                                    *sum += bias;
                                }
                            }
                            epilogue(row, panels.start, sums);
                        }
                    },
                );
            });
        });
    }

    /// Writes `x · weightsᵀ` to `out`, from a column on.
    pub fn store<I: Decode>(&self, isa: I, workers: &ThreadPool, out: &mut Rows, column: usize) {
        self.combine(
            isa,
            workers,
            (out, column),
            #[inline(always)]
            |_, sum| sum,
        );
    }

    /// `out += factor · x · weightsᵀ`.
    pub fn add<I: Decode>(&self, isa: I, workers: &ThreadPool, factor: f32, out: &mut Rows) {
        assert_eq!((out.count(), out.width()), (self.x.count(), self.shape().outputs));
        self.combine(
            isa,
            workers,
            (out, 0),
            #[inline(always)]
            move |old, sum| old + factor * sum,
        );
    }

    #[inline(always)]
    fn combine<I: Decode>(
        &self,
        isa: I,
        workers: &ThreadPool,
        (out, column): (&mut Rows, usize),
        update: impl Fn(f32, f32) -> f32 + Sync,
    ) {
        let end = column + self.shape().outputs;
        let out = SharedRows::new(out);
        self.compute(
            isa,
            workers,
            1,
            #[inline(always)]
            |row, panel, sums| {
                let start = column + panel * LANES;
                // SAFETY: calls do not overlap.
                let out = unsafe { out.part(row, start..end.min(start + sums.len())) };
                for (out, &sum) in out.iter_mut().zip(sums) {
                    *out = update(*out, sum);
                }
            },
        );
    }

    /// `out = activation(x · gateᵀ) · (x · upᵀ)`, for the matrices inside `GatedMatrix`es.
    pub fn gate<I: Decode>(&self, isa: I, workers: &ThreadPool, activation: Activation, out: &mut Operand) {
        let width = self.shape().outputs;
        out.reshape::<I>(self.x.count(), width);
        let out = SharedRows::new(&mut out.words);
        self.compute(
            isa,
            workers,
            2,
            #[inline(always)]
            |row, panel, sums| {
                let mut gated = [[0.0; LANES]; GROUP_PANELS / 2];
                for (gated, [gate, up]) in gated.iter_mut().zip(sums.as_chunks::<LANES>().0.as_chunks().0) {
                    activate::<I>(activation, gate, up, gated);
                }
                let columns = panel / 2 * LANES..width.min((panel * LANES + sums.len()) / 2);
                let gated = &gated.as_flattened()[..columns.len()];
                // SAFETY: calls do not overlap, and a panel is a whole number of words.
                fill_words(isa, unsafe { out.part(row, words_of::<I>(columns)) }, gated);
            },
        );
    }

    /// `out = activation(y) · y`, where `y = x · weightsᵀ`.
    pub fn activate<I: Decode>(
        &self,
        isa: I,
        workers: &ThreadPool,
        activation: Activation,
        out: &mut Operand,
    ) {
        let width = self.shape().outputs;
        out.reshape::<I>(self.x.count(), width);
        let out = SharedRows::new(&mut out.words);
        self.compute(
            isa,
            workers,
            1,
            #[inline(always)]
            |row, panel, sums| {
                let columns = panel * LANES..width.min(panel * LANES + sums.len());
                let activated = &mut [0.0; GROUP_PANELS * LANES][..columns.len()];
                activate::<I>(activation, sums, sums, activated);
                // SAFETY: calls do not overlap, and a panel is a whole number of words.
                fill_words(isa, unsafe { out.part(row, words_of::<I>(columns)) }, activated);
            },
        );
    }
}

pub fn linear_by_head<I: Decode>(
    isa: I,
    workers: &ThreadPool,
    x: &Operand,
    weights: &Matrix,
    out: &mut Rows,
) -> Result<()> {
    let heads = x.width / weights.inputs;
    let panels = weights.outputs / heads / LANES;
    ensure!(
        weights.layout.is_none() && heads * panels * LANES == weights.outputs,
        "no kernel takes {heads} heads of {} outputs in all",
        weights.outputs
    );
    out.reshape(x.count(), weights.outputs);
    let out = SharedRows::new(out);
    let row_blocks = Blocks::new(x.count(), MAX_TASK_ROWS);
    workers.run(row_blocks.count() * heads, &|task| {
        let (rows, head) = (row_blocks.get(task / heads), task % heads);
        let own = head * panels..(head + 1) * panels;
        SCRATCH.with_borrow_mut(|scratch| {
            isa.enable(
                #[inline(always)]
                || matmul_task(isa, (x, head * weights.inputs), rows.clone(), weights, own.clone(), scratch),
            );
            for (row, sums) in rows.zip(scratch.sums.iter()) {
                // SAFETY: each task has its own rows and head.
                unsafe { out.part(row, own.start * LANES..own.end * LANES) }.copy_from_slice(sums);
            }
        });
    });
    Ok(())
}

/// Multiplies `rows` of `x` by `panels` of the weights into `scratch.sums`, a cache block at a time. For bf16
/// weights, the inputs may start at a later column of `x`.
#[inline(always)]
fn matmul_task<I: Decode>(
    isa: I,
    (x, first_input): (&Operand, usize),
    rows: Range<usize>,
    weights: &Matrix,
    panels: Range<usize>,
    Scratch { sums, narrow }: &mut Scratch,
) {
    sums.reshape(rows.len(), panels.len() * LANES);
    let is_streaming = I::WIDE && rows.len() <= TILE_ROWS;
    let block_lines = if !is_streaming && rows.len() <= FEW_ROWS { L1_BLOCK_LINES } else { L2_BLOCK_LINES };
    let mut panel = panels.start;
    while panel < panels.end {
        let column = (panel - panels.start) * LANES;
        if let Some(strip) = weights.narrow_strip::<I>(panel) {
            strip.multiply(isa, (&x.words, rows.clone()), (sums, column), narrow);
            panel += strip_panels::<I>();
            continue;
        }
        let whole = weights.packing.strip(weights.lines.as_slice(), panel..panels.end, rows.len());
        let depths = Blocks::new(whole.pairs, block_lines / whole.pair_stride);
        for depth in 0..depths.count() {
            let pairs = depths.get(depth);
            let lhs = Lhs::new(&x.words, rows.clone(), words_of::<I>(0..first_input + 2 * pairs.start).end);
            let strip = whole.over(pairs);
            let ahead = if is_streaming { STREAMING_PREFETCH_LINES } else { strip.pairs * strip.pair_stride };
            let sums = Accumulators::new(sums, 0, column, depth > 0);
            matmul(isa, lhs, strip, sums, strip.lines.as_ptr().wrapping_add(ahead));
        }
        panel += whole.panels;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_narrowest_layer_has_a_task_for_each_of_64_threads() {
        for rows in 1..=1024 {
            for (outputs, min_panels) in [(1024, 1), (2048, 2)] {
                let (row_blocks, panel_blocks) = partition(rows, outputs / LANES, min_panels, 64);
                assert!(row_blocks.count() * panel_blocks.count() >= 64, "{rows} x {outputs}");
            }
        }
    }
}
