//! Weights in bf16, packed once for the product kernel.

use anyhow::{Result, ensure};
use candle_core::{CpuStorage, DType, Storage, Tensor};
use half::slice::HalfFloatSliceExt;
use rayon::prelude::*;

use super::buffer::Lines;
use super::isa::LANES;
use super::math::widen;
use super::product::Panels;

/// Panels of 16 outputs, each a line for every two inputs. The last panel is padded with zeros.
pub struct Matrix {
    lines: Lines,
    pub(super) outputs: usize,
    pub(super) inputs: usize,
}

impl Matrix {
    pub(super) fn pack(weights: &Tensor) -> Result<Self> {
        let (outputs, inputs) = weights.dims2()?;
        ensure!(
            outputs > 0 && inputs > 0 && inputs % 2 == 0,
            "a {outputs} x {inputs} matrix cannot be packed in pairs of inputs"
        );
        let weights = weights.to_dtype(DType::BF16)?.contiguous()?;
        let (storage, layout) = weights.storage_and_layout();
        let Storage::Cpu(CpuStorage::BF16(values)) = &*storage else {
            anyhow::bail!("weights for the cpu backend must be in host memory");
        };
        let values: &[u16] = values[layout.start_offset()..][..outputs * inputs].reinterpret_cast();

        let pairs = inputs / 2;
        let mut lines = Lines::zeroed(outputs.div_ceil(LANES) * pairs)?;
        lines.prefer_huge_pages();
        lines.as_mut_slice().par_chunks_mut(pairs).zip(values.par_chunks(LANES * inputs)).for_each(
            |(panel, rows)| {
                for (lane, row) in rows.chunks(inputs).enumerate() {
                    for (line, pair) in panel.iter_mut().zip(row.as_chunks::<2>().0) {
                        line.0[lane] = *pair;
                    }
                }
            },
        );
        Ok(Self { lines, outputs, inputs })
    }

    /// `count` panels from `first`, over `depth` inputs from `input`.
    pub(super) fn panels(&self, first: usize, count: usize, input: usize, depth: usize) -> Panels<'_> {
        let stride = self.inputs / 2;
        Panels {
            lines: &self.lines.as_slice()[first * stride + input / 2..],
            count,
            stride,
            pairs: depth / 2,
        }
    }

    /// Reads one row back, so that a tied embedding needs no second copy.
    pub(super) fn read_row(&self, output: usize, scale: f32, out: &mut [f32]) {
        let panel = self.panels(output / LANES, 1, 0, self.inputs);
        for (pair, line) in out.as_chunks_mut::<2>().0.iter_mut().zip(panel.lines) {
            *pair = line.0[output % LANES].map(|weight| widen(weight) * scale);
        }
    }
}
