//! Launches of `cuda/recurrence.cuh`.

use anyhow::{Result, ensure};

use super::buffer::Address;
use super::context::Cuda;
use super::gpu::{Gpu, Kernel};
use super::matrix::Rows;
use crate::{Recurrence, RecurrentShape, Rule, Step};

const THREADS: usize = 128;
const WARP: usize = 32;
/// A lane of the scan holds the state of up to this many keys.
const LANE_KEYS: usize = 32;

#[repr(C)]
#[derive(Clone, Copy)]
struct RecurrenceArgs {
    x: Address,
    states: Address,
    out: Address,
    conv_weights: Address,
    conv_biases: Address,
    decay_rates: Address,
    decay_biases: Address,
    skips: Address,
    runs: Address,
    chains: Address,
    key_heads: u32,
    key_size: u32,
    value_heads: u32,
    value_size: u32,
    rule: u32,
}

pub fn recurrence(
    gpu: &Gpu,
    x: &mut Rows,
    layer: &Recurrence<Cuda>,
    states: &mut Rows,
    Step { batch, plan, .. }: &Step<Cuda>,
    out: &mut Rows,
) -> Result<()> {
    let Recurrence { shape, conv_weights, conv_biases, decay_rates, decay_biases, skips } = layer;
    let RecurrentShape { rule, key_heads, key_size, value_heads, value_size } = *shape;
    // So many lanes share a value column.
    let (scan, column_lanes) = match rule {
        Rule::GatedDelta => ("gated_delta_scan", 4),
        Rule::Mamba2 => ("mamba2_scan", 8),
    };
    let is_aligned = key_size.is_multiple_of(4 * column_lanes)
        && value_size.is_multiple_of(WARP / column_lanes)
        && value_heads.is_multiple_of(2);
    ensure!(
        is_aligned && key_size <= column_lanes * LANE_KEYS && value_heads.is_multiple_of(key_heads),
        "no kernel takes {shape:?}"
    );
    let channels = shape.channels();
    ensure!(
        [x.width, states.width] == [shape.row_width(), shape.state_values()]
            && [conv_weights.capacity(), conv_biases.capacity()]
                == [RecurrentShape::CONV_KERNEL * channels, channels]
            && [decay_rates, decay_biases, skips].iter().all(|by_head| by_head.capacity() == value_heads),
        "a recurrent layer's parts do not fit its heads"
    );
    ensure!(
        batch.runs.iter().all(|run| run.rows.end <= x.count && (run.to.max(run.from.unwrap_or(0)) as usize) < states.count),
        "a run lies outside its rows or its states"
    );
    out.reshape(gpu, x.count, shape.value_width())?;
    let args = RecurrenceArgs {
        x: x.address(),
        states: states.address(),
        out: out.address(),
        conv_weights: conv_weights.address(),
        conv_biases: conv_biases.address(),
        skips: skips.address(),
        decay_rates: decay_rates.address(),
        decay_biases: decay_biases.address(),
        runs: plan.address(plan.runs),
        chains: plan.address(plan.chains),
        key_heads: key_heads as u32,
        key_size: key_size as u32,
        value_heads: value_heads as u32,
        value_size: value_size as u32,
        rule: rule as u32,
    };
    for (name, units, threads) in [
        ("causal_conv1d", plan.chains.count - 1, shape.channels()),
        ("recurrence_prepare", x.count, (2 * key_heads + 1) * WARP),
        (scan, plan.chains.count - 1, shape.value_width() * column_lanes),
    ] {
        // SAFETY: everything has the shape's sizes, and the runs stay within the rows and the slots.
        unsafe { gpu.launch(Kernel::new(name, THREADS as u32), [units, threads.div_ceil(THREADS)], args) }?;
    }
    Ok(())
}
