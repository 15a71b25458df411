//! The weights of recurrent layers, with their projections' rows in the order that [`RecurrentShape`] gives.

use std::ops::Range;

use anyhow::Result;
use ibb_kernels::{RecurrentShape, Rule};

use super::{NormSettings, RecurrentVectors, WeightLoader, reordered};
use crate::model::weights::layers::{RecurrentWeights, WeightTypes};
use crate::model::weights::tensors::RowSlice;

/// Consecutive ranges of these lengths.
fn ranges<const N: usize>(lengths: [usize; N]) -> [Range<u32>; N] {
    let mut end = 0;
    lengths.map(|length| {
        end += length as u32;
        end - length as u32..end
    })
}

/// Mamba-2 stores its channels as values, keys and queries.
fn mamba_channels(shape: RecurrentShape) -> Vec<u32> {
    ranges([shape.value_width(), shape.key_width(), shape.key_width()]).into_iter().rev().flatten().collect()
}

impl<P: WeightTypes> WeightLoader<'_, P> {
    fn recurrent_part(&self, module: &str, rows: usize, taken: Option<Vec<u32>>) -> RowSlice {
        RowSlice { taken, ..self.part(&format!("{}.{module}", self.model.names.recurrent), rows) }
    }

    fn recurrent_floats(&mut self, tensor: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.floats(&format!("{}.{tensor}", self.model.names.recurrent), shape)
    }

    /// The rows of the recurrence's inputs, and those of the output's gate.
    fn recurrent_parts(&self, shape: RecurrentShape) -> (Vec<RowSlice>, RowSlice) {
        let RecurrentShape { rule, key_heads, key_size, value_heads, .. } = shape;
        let (channels, values) = (shape.channels(), shape.value_width());
        if rule == Rule::Mamba2 {
            let [gate, convolved, steps] = ranges([values, channels, value_heads]);
            let of = |taken: Vec<u32>| self.recurrent_part("in_proj", steps.end as usize, Some(taken));
            let convolved = mamba_channels(shape).into_iter().map(|channel| convolved.start + channel);
            return (
                vec![of(convolved.chain(steps.clone()).chain(steps.clone()).collect())],
                of(gate.collect()),
            );
        }
        if !self.model.names.is_delta_by_key_head {
            let of = |name: &str, rows: usize| self.recurrent_part(&format!("in_proj_{name}"), rows, None);
            return (vec![of("qkv", channels), of("b", value_heads), of("a", value_heads)], of("z", values));
        }
        // This takes the `wanted` parts from the rows of every key head, which number `step`.
        let of = |module: &str, step: u32, wanted: &[Range<u32>]| {
            let of_heads = |rows: &Range<u32>| {
                let rows = rows.clone();
                (0..key_heads as u32).flat_map(move |head| head * step + rows.start..head * step + rows.end)
            };
            self.recurrent_part(
                module,
                key_heads * step as usize,
                Some(wanted.iter().flat_map(of_heads).collect()),
            )
        };
        let qkvz = ranges([key_size, key_size, values / key_heads, values / key_heads]);
        let logits = ranges([value_heads / key_heads; 2]);
        (
            vec![of("in_proj_qkvz", qkvz[3].end, &qkvz[..3]), of("in_proj_ba", logits[1].end, &logits)],
            of("in_proj_qkvz", qkvz[3].end, &qkvz[3..]),
        )
    }

    pub(super) fn recurrent(&mut self, shape: RecurrentShape) -> Result<RecurrentWeights<P>> {
        const TAPS: usize = RecurrentShape::CONV_KERNEL;
        let (channels, heads, is_mamba) = (shape.channels(), shape.value_heads, shape.rule == Rule::Mamba2);
        let by_channel = self.recurrent_floats("conv1d.weight", &[channels, 1, TAPS])?;
        let order = is_mamba.then(|| mamba_channels(shape));
        let tap =
            |tap: usize| reordered(by_channel[tap..].iter().step_by(TAPS).copied().collect(), order.as_ref());
        let mut of_mamba = |tensor: &str, length: usize| match is_mamba {
            true => self.recurrent_floats(tensor, &[length]),
            false => Ok(vec![0.0; length]),
        };
        let vectors = RecurrentVectors {
            conv_weights: (0..TAPS).flat_map(tap).collect(),
            conv_biases: reordered(of_mamba("conv1d.bias", channels)?, order.as_ref()),
            skips: of_mamba("D", heads)?,
            decay_rates: self.recurrent_floats("A_log", &[heads])?.into_iter().map(libm::expf).collect(),
            decay_biases: self.recurrent_floats("dt_bias", &[heads])?,
        };
        let (weights, width) = match shape.rule {
            Rule::GatedDelta => (shape.value_size, shape.value_size),
            Rule::Mamba2 => (shape.value_width(), shape.value_width() / shape.key_heads),
        };
        // Unlike Qwen3.5's other norms, this one is stored as it is used.
        let norm = self.recurrent_floats("norm.weight", &[weights])?;
        let (parts, gate) = self.recurrent_parts(shape);
        let matrix_input = self.model.matrix_input(self.model.hidden);
        Ok(RecurrentWeights {
            projection: self.source.matrix(&parts, matrix_input)?,
            recurrence: self.source.recurrence(shape, vectors)?,
            norm: self.source.norm(&norm, NormSettings::rms(self.model, width))?,
            gate: self.source.matrix(&[gate], matrix_input)?,
        })
    }
}
