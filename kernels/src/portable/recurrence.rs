//! The reference implementation of the recurrent layers, one row at a time.

use anyhow::Result;
use candle_core::Tensor;

use super::activation::sigmoid;
use crate::{Backend, Recurrence, RecurrentShape, Rule, StateRun};

const CONV_STATE_ROWS: usize = RecurrentShape::CONV_KERNEL - 1;

pub fn recurrence(
    x: &Tensor,
    layer: &Recurrence<impl Backend<Vector = Tensor>>,
    states: &Tensor,
    runs: &[StateRun],
) -> Result<Tensor> {
    let mut outputs = Vec::new();
    for StateRun { rows, from, to, .. } in runs {
        let mut state = match from {
            Some(from) => states.get(*from as usize)?.force_contiguous()?,
            None => Tensor::zeros(states.dim(1)?, states.dtype(), states.device())?,
        };
        if !rows.is_empty() {
            state = advance(&x.narrow(0, rows.start, rows.len())?, layer, &state, &mut outputs)?;
        }
        states.slice_set(&state.unsqueeze(0)?, 0, *to as usize)?;
    }
    Ok(Tensor::stack(&outputs, 0)?)
}

fn advance(
    x: &Tensor,
    layer: &Recurrence<impl Backend<Vector = Tensor>>,
    state: &Tensor,
    outputs: &mut Vec<Tensor>,
) -> Result<Tensor> {
    let shape = layer.shape;
    let count = x.dim(0)?;
    let RecurrentShape { rule, key_heads, key_size, value_heads, value_size } = shape;
    let (channels, matrix_values) = (shape.channels(), shape.matrix_values());
    let conv_state =
        state.narrow(0, matrix_values, CONV_STATE_ROWS * channels)?.reshape((CONV_STATE_ROWS, channels))?;
    let inputs = Tensor::cat(&[conv_state, x.narrow(1, 0, channels)?.contiguous()?], 0)?;
    let tap = |tap: usize| {
        inputs.narrow(0, tap, count)?.broadcast_mul(&layer.conv_weights.narrow(
            0,
            tap * channels,
            channels,
        )?)
    };
    let first = tap(0)?.broadcast_add(&layer.conv_biases)?;
    let mixed = (1..RecurrentShape::CONV_KERNEL).try_fold(first, |sum, index| sum + tap(index)?)?.silu()?;

    let by_value_head = |start: usize, delta_factor: f64| {
        let mut heads =
            mixed.narrow(1, start, shape.key_width())?.reshape((count, key_heads, 1, key_size))?;
        if rule == Rule::GatedDelta {
            let lengths = (heads.sqr()?.sum_keepdim(3)? + f64::from(RecurrentShape::EPSILON))?.sqrt()?;
            heads = (heads.broadcast_div(&lengths)? * delta_factor)?;
        }
        let repeated = heads.broadcast_as((count, key_heads, value_heads / key_heads, key_size))?;
        repeated.reshape((count, value_heads, 1, key_size))
    };
    let queries = by_value_head(0, (key_size as f64).sqrt().recip())?;
    let keys = by_value_head(shape.key_width(), 1.0)?;
    let values = mixed.narrow(1, 2 * shape.key_width(), shape.value_width())?.reshape((
        count,
        value_heads,
        value_size,
        1,
    ))?;
    let logits = x.narrow(1, channels + value_heads, value_heads)?.broadcast_add(&layer.decay_biases)?;
    let steps = (logits.relu()? + (logits.abs()?.neg()?.exp()? + 1.0)?.log()?)?;
    let strengths = match rule {
        Rule::GatedDelta => sigmoid(&x.narrow(1, channels, value_heads)?)?,
        Rule::Mamba2 => steps.clone(),
    };
    let strengths = strengths.reshape((count, value_heads, 1, 1))?;
    let decays = steps.broadcast_mul(&layer.decay_rates)?.neg()?.exp()?.reshape(strengths.shape())?;

    let mut matrices = state.narrow(0, 0, matrix_values)?.reshape((value_heads, value_size, key_size))?;
    for row in 0..count {
        let key = keys.get(row)?;
        matrices = matrices.broadcast_mul(&decays.get(row)?)?;
        let value = values.get(row)?;
        let written = match rule {
            Rule::GatedDelta => (&value - matrices.broadcast_mul(&key)?.sum_keepdim(2)?)?,
            Rule::Mamba2 => value.clone(),
        };
        matrices = (matrices + written.broadcast_mul(&strengths.get(row)?)?.broadcast_mul(&key)?)?;
        let mut output = matrices.broadcast_mul(&queries.get(row)?)?.sum_keepdim(2)?;
        if rule == Rule::Mamba2 {
            output = (output + value.broadcast_mul(&layer.skips.reshape(((), 1, 1))?)?)?;
        }
        outputs.push(output.flatten_all()?);
    }
    Ok(Tensor::cat(&[matrices.flatten_all()?, inputs.narrow(0, count, CONV_STATE_ROWS)?.flatten_all()?], 0)?)
}
