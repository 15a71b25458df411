//! Linear layers: the product cut into cache-sized blocks and spread over the threads.

use std::cell::RefCell;
use std::ops::Range;

use rayon::prelude::*;

use super::buffer::{Rows, SharedRows};
use super::isa::{Isa, LANES};
use super::matrix::Matrix;
use super::product::{MAX_DEPTH, Operand, Sums, TILE_ROWS, multiply};

/// With `MAX_DEPTH` inputs, this many rows fill about half of a 512 KiB L2 cache.
const BLOCK_ROWS: usize = 22 * TILE_ROWS;
/// The widest tile, and so the unit in which columns are dealt out.
const PANEL_GROUP: usize = 4;
const MAX_BLOCK_PANELS: usize = 32;
const TASKS_PER_THREAD: usize = 4;

thread_local! {
    static SCRATCH: RefCell<(Operand, Rows)> = RefCell::default();
}

pub fn linear<I: Isa>(isa: I, x: &Rows, weights: &Matrix, out: &mut Rows) {
    assert_eq!(x.width(), weights.inputs);
    out.reshape(x.count(), weights.outputs);
    if x.count() == 0 {
        return;
    }
    let panels = weights.outputs.div_ceil(LANES);
    let wanted_tasks = TASKS_PER_THREAD * rayon::current_num_threads();
    let block_panels = (panels * x.count().div_ceil(BLOCK_ROWS) / wanted_tasks)
        .next_multiple_of(PANEL_GROUP)
        .clamp(PANEL_GROUP, MAX_BLOCK_PANELS);
    let column_blocks = panels.div_ceil(block_panels);
    // Many threads on a narrow matrix get shorter row blocks, not idle time.
    let row_blocks = x.count().div_ceil(BLOCK_ROWS).max(wanted_tasks / column_blocks);
    let block_rows = x.count().div_ceil(row_blocks).next_multiple_of(TILE_ROWS);
    let row_blocks = x.count().div_ceil(block_rows);

    let out = SharedRows::new(out);
    (0..row_blocks * column_blocks).into_par_iter().with_max_len(1).for_each(|task| {
        let (row, panel) = (task % row_blocks * block_rows, task / row_blocks * block_panels);
        let rows = row..x.count().min(row + block_rows);
        let columns = panel * LANES..weights.outputs.min((panel + block_panels) * LANES);
        SCRATCH.with_borrow_mut(|(operand, sums)| {
            multiply_block(isa, x, rows.clone(), weights, columns.clone(), operand, sums);
            for (row, sums) in rows.zip(sums.iter()) {
                // SAFETY: each task has its own block of rows and columns.
                unsafe { out.part(row, columns.start, columns.len()) }.copy_from_slice(sums);
            }
        });
    });
}

fn multiply_block<I: Isa>(
    isa: I,
    x: &Rows,
    rows: Range<usize>,
    weights: &Matrix,
    columns: Range<usize>,
    operand: &mut Operand,
    sums: &mut Rows,
) {
    operand.reshape(rows.len());
    sums.reshape(rows.len(), columns.len());
    // A group of panels should stay in the L1 cache while the rows pass over it.
    let block_depth = if I::WIDE { MAX_DEPTH / 2 } else { MAX_DEPTH };
    for input in (0..weights.inputs).step_by(block_depth) {
        let depth = block_depth.min(weights.inputs - input);
        isa.enable(
            #[inline(always)]
            || {
                for (index, row) in rows.clone().enumerate() {
                    operand.set::<I>(index, &x.row(row)[input..input + depth]);
                }
            },
        );
        let panels = weights.panels(columns.start / LANES, columns.len().div_ceil(LANES), input, depth);
        let sums = Sums { stride: sums.stride(), values: sums.values_mut(), resume: input > 0 };
        multiply(isa, operand.rows(0, rows.len()), panels, sums);
    }
}
