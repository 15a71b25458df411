//! Weights in bf16, packed once for the product kernel.

use std::sync::{Mutex, PoisonError};

use anyhow::{Result, ensure};
use candle_core::{CpuStorage, DType, Storage, Tensor};
use half::slice::HalfFloatSliceExt;

use super::buffer::Lines;
use super::crew::Crew;
use super::isa::{Isa, LANES};
use super::math::widen;
use super::packing::{GROUP_PANELS, Packing};

/// Columns past the last output are zeros.
pub struct Matrix {
    pub(super) lines: Lines,
    pub(super) packing: Packing,
    pub(super) outputs: usize,
    pub(super) inputs: usize,
}

/// Each panel of the gate is followed by that of the up projection, so one tile has both.
/// `outputs` counts those of the gate.
pub struct GatedMatrix(pub(super) Matrix);

impl Matrix {
    pub(super) fn pack<I: Isa>(_: I, crew: &Crew, weights: &Tensor) -> Result<Self> {
        Self::pack_stack::<I>(crew, weights, 1)
    }

    /// Packs `parts` matrices that lie one under the other, taking a panel of each in turn.
    fn pack_stack<I: Isa>(crew: &Crew, weights: &Tensor, parts: usize) -> Result<Self> {
        let (rows, inputs) = weights.dims2()?;
        ensure!(
            rows > 0 && rows % parts == 0 && inputs > 0 && inputs % 2 == 0,
            "a {rows} x {inputs} matrix cannot be packed in pairs of inputs"
        );
        let weights = weights.to_dtype(DType::BF16)?.contiguous()?;
        let (storage, layout) = weights.storage_and_layout();
        let Storage::Cpu(CpuStorage::BF16(values)) = &*storage else {
            anyhow::bail!("weights for the cpu backend must be in host memory");
        };
        let values: &[u16] = values[layout.start_offset()..][..rows * inputs].reinterpret_cast();

        let outputs = rows / parts;
        let packing = Packing::new::<I>(parts * outputs.next_multiple_of(LANES), inputs);
        let mut lines = Lines::zeroed(packing.lines())?;
        let groups: Vec<_> =
            lines.as_mut_slice().chunks_mut(GROUP_PANELS * packing.pairs).map(Mutex::new).collect();
        crew.run(groups.len(), &|group| {
            let mut lines = groups[group].lock().unwrap_or_else(PoisonError::into_inner);
            let first = group * GROUP_PANELS;
            for panel in first..packing.panels.min(first + GROUP_PANELS) {
                let part = &values[panel % parts * outputs * inputs..][..outputs * inputs];
                let rows = &part[panel / parts * LANES * inputs..];
                for pair in 0..packing.pairs {
                    let line = &mut lines[packing.line(panel, pair) - first * packing.pairs];
                    for (lane, row) in line.0.iter_mut().zip(rows.chunks(inputs)) {
                        *lane = [row[2 * pair], row[2 * pair + 1]];
                    }
                }
            }
        });
        drop(groups);
        Ok(Self { lines, packing, outputs, inputs })
    }

    /// Reads one row back, so that a tied embedding needs no second copy.
    pub(super) fn read_row(&self, output: usize, scale: f32, out: &mut [f32]) {
        let lines = self.lines.as_slice();
        for (pair, out) in out.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            *out = lines[self.packing.line(output / LANES, pair)].0[output % LANES]
                .map(|weight| widen(weight) * scale);
        }
    }
}

impl GatedMatrix {
    pub(super) fn pack<I: Isa>(_: I, crew: &Crew, gate_then_up: &Tensor) -> Result<Self> {
        Matrix::pack_stack::<I>(crew, gate_then_up, 2).map(Self)
    }
}
