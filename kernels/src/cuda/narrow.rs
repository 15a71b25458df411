//! Dense matmuls and embeddings with narrow weights.
//!
//! Few rows wait for memory, so our kernel unpacks the weights inside the product. Many rows are worth cuBLAS,
//! for which the weights are unpacked into bf16 a slice at a time.

use anyhow::{Result, ensure};
use candle_core::Tensor;

use super::buffer::Address;
use super::context::{Cuda, NarrowWorkspace};
use super::gpu::{Gpu, Kernel};
use super::matmul::{BLOCK_K, BLOCK_M, BLOCK_N, MatmulArgs, Output, OutputArgs, Target, kernel};
use super::matrix::{Matrix, Operand, Rows};
use super::routes::{Operation, Route};
use super::rowwise::{ROW_THREADS, strips};
use super::weights::{LayoutArgs, NarrowWeights, Weights};
use crate::Step;
use crate::narrow::PACK;

const PACK_THREADS: u32 = 64;
/// An unpacked slice takes at most this much, or else one block of rows.
const SLICE_BYTES: usize = 64 << 20;
/// A split of the depth has at least this many steps, so that filling its pipeline is a small part of it.
const LEAST_SPLIT_STEPS: usize = 4;

#[repr(C)]
struct DequantizeArgs {
    matrix: Address,
    tokens: Address,
    out: Address,
    layout: LayoutArgs,
    packs: u32,
    scale: f32,
}

#[repr(C)]
#[derive(Default)]
pub struct ReorderArgs {
    x: Address,
    order: Address,
    pub orders: Address,
    pub assignments: Address,
    out: Address,
    fan_out: u32,
    width: u32,
}

#[repr(C)]
struct SumSplitsArgs {
    partials: Address,
    output: OutputArgs,
    rows: u32,
    outputs: u32,
    splits: u32,
}

impl ReorderArgs {
    /// Writes `fan_out` rows for each of `x`, whose width is whole chunks.
    ///
    /// # Safety
    ///
    /// Each order must list the columns of `x`. With a table of them, each row of `out` must have an assignment.
    pub unsafe fn launch(self, gpu: &Gpu, x: &Operand, fan_out: usize, out: &mut Operand) -> Result<()> {
        out.reshape(gpu, x.count * fan_out, x.width)?;
        let args = Self {
            x: x.address(),
            out: out.address(),
            fan_out: fan_out as u32,
            width: x.width as u32,
            ..self
        };
        // SAFETY: `out` has just been sized, and the rest is the caller's.
        unsafe { gpu.launch(Kernel::new("reorder_columns", ROW_THREADS), strips(out.count, out.width), args) }
    }
}

impl NarrowWeights {
    /// # Safety
    ///
    /// `out` must have room for `count` rows, and each must be one of the matrix: by its token, or from `first` on.
    unsafe fn launch_dequantize(
        &self,
        gpu: &Gpu,
        (first, count): (usize, usize),
        tokens: (Address, f32),
        out: Address,
    ) -> Result<()> {
        let packs = self.layout.inputs / PACK;
        let args = DequantizeArgs {
            matrix: self.words.address_of(first * self.layout.row_words()),
            tokens: tokens.0,
            out,
            layout: self.layout.into(),
            packs: packs as u32,
            scale: tokens.1,
        };
        let grid = [count, packs.div_ceil(PACK_THREADS as usize)];
        // SAFETY: passed on from the caller.
        unsafe { gpu.launch(Kernel::new("dequantize_rows", PACK_THREADS), grid, args) }
    }

    pub fn embed(
        &self,
        (gpu, route): (&Gpu, Route),
        step: &Step<Cuda>,
        scale: f32,
        out: &mut Rows,
    ) -> Result<()> {
        let Step { batch, plan, .. } = step;
        ensure!(
            batch.rows.iter().all(|row| (row.token as usize) < self.count),
            "a token lies outside the model's {} embeddings",
            self.count
        );
        if route == Route::Portable {
            let rows = batch.rows.iter().map(|row| self.read(gpu, row.token as usize, 1));
            return out
                .write(gpu, &(Tensor::cat(&rows.collect::<Result<Vec<_>>>()?, 0)? * f64::from(scale))?);
        }
        out.reshape(gpu, plan.tokens.count, self.layout.inputs)?;
        // SAFETY: every token is a row of the table, and `out` has a row for each.
        unsafe {
            self.launch_dequantize(gpu, (0, out.count), (plan.address(plan.tokens), scale), out.address())
        }
    }

    /// Unpacks some rows into `out`. The portable route does so on the host, and puts the columns in the order
    /// of their inputs.
    fn dequantize(
        &self,
        (gpu, route): (&Gpu, Route),
        first: usize,
        count: usize,
        out: &mut Matrix,
    ) -> Result<()> {
        if route == Route::Portable {
            return out.write(gpu, &self.read(gpu, first, count)?);
        }
        out.reshape(gpu, count, self.layout.inputs)?;
        // SAFETY: the caller's rows are the matrix's, and `out` has just been sized.
        unsafe { self.launch_dequantize(gpu, (first, count), (0, 1.0), out.address()) }
    }
}

impl Cuda {
    /// Multiplies at most one block of rows. The outputs alone would not give every multiprocessor a block, so the
    /// depth is split too.
    fn unpacking_matmul(
        &self,
        x: &Operand,
        weights: &Weights,
        output: &Output,
        partials: &mut Rows,
    ) -> Result<()> {
        let (gpu, (outputs, inputs)) = (&self.gpu, weights.shape());
        let steps = inputs.div_ceil(BLOCK_K);
        let wanted = gpu.resident_blocks(kernel(Route::TensorCore, true))? / outputs.div_ceil(BLOCK_N);
        let split_steps = steps.div_ceil(wanted.max(1)).max(LEAST_SPLIT_STEPS);
        let splits = steps.div_ceil(split_steps);
        if splits == 1 {
            // SAFETY: there are no expert blocks.
            return unsafe { MatmulArgs::new(x, 1, weights, output)?.launch(gpu, Route::TensorCore, 1) };
        }
        let of_splits = Target::Rows(partials).prepare(gpu, splits * x.count, outputs)?;
        let mut args = MatmulArgs::new(x, 1, weights, &of_splits)?;
        args.split_steps = split_steps as u32;
        // SAFETY: there are no expert blocks, and the output has the rows of every split.
        unsafe { args.launch(gpu, Route::TensorCore, splits) }?;
        let args = SumSplitsArgs {
            partials: partials.address(),
            output: output.args(x.count, outputs)?,
            rows: x.count as u32,
            outputs: outputs as u32,
            splits: splits as u32,
        };
        // SAFETY: the matmul has written all the partial sums, and `args` checked the output's shape.
        unsafe { gpu.launch(Kernel::new("sum_splits", ROW_THREADS), strips(x.count, outputs), args) }
    }

    pub(super) fn narrow_matmul(&self, x: &Operand, weights: &NarrowWeights, output: &Output) -> Result<()> {
        let (gpu, route) = (&self.gpu, self.routes.of(Operation::Dequantize));
        ensure!(x.width == weights.layout.inputs, "a product's operands have different widths");
        let NarrowWorkspace { reordered, dequantized, partials } = &mut *self.narrow_workspace();
        let mut x = x;
        if let Some(order) = weights.input_order.as_ref().filter(|_| route != Route::Portable) {
            // SAFETY: the order has an entry for each of the matrix's inputs.
            unsafe {
                ReorderArgs { order: order.address(), ..ReorderArgs::default() }.launch(gpu, x, 1, reordered)
            }?;
            x = reordered;
        }
        // The number of rows must not choose the kernel if a row's bits are to be the same in any batch.
        if route == Route::TensorCore && x.count <= BLOCK_M && !self.exact {
            return self.unpacking_matmul(x, &Weights::Narrow(weights.clone()), output, partials);
        }
        let slices = (weights.count * x.width * size_of::<u16>()).div_ceil(SLICE_BYTES);
        let slice_rows = weights.count.div_ceil(slices).next_multiple_of(BLOCK_N);
        for first in (0..weights.count).step_by(slice_rows) {
            weights.dequantize((gpu, route), first, slice_rows.min(weights.count - first), dequantized)?;
            self.bf16_matmul(x, dequantized, &output.skip_columns(first))?;
        }
        Ok(())
    }
}
