//! Weight matrices, packed once for the matmul kernels.

use std::sync::{Mutex, OnceLock, PoisonError};

use anyhow::{Result, ensure};
use half::bf16;
use half::slice::HalfBitsSliceExt;

use super::buffer::Lines;
use super::convert::bf16_to_f32;
use super::isa::{LANES, Line};
use super::narrow::{Decode, NarrowStrip, strip_panels, transpose_fp8};
use super::packing::{GROUP_PANELS, Packing};
use super::thread_pool::ThreadPool;
use crate::{Code, HostMatrix, Layout, NarrowMatrix};

/// A line holds one 32-bit word of each of 16 rows of the weights, which are the columns of a panel. A word
/// is two bf16, or part of a narrow row. Columns past the last output are zeros.
pub struct Matrix {
    pub(super) lines: Lines,
    /// There is no layout for bf16.
    pub(super) layout: Option<Layout>,
    /// See [`NarrowMatrix::input_order`].
    pub(super) input_order: Option<Vec<u32>>,
    /// The bias has a value for each column of the panels.
    pub(super) bias: Option<Vec<f32>>,
    pub(super) packing: Packing,
    pub(super) outputs: usize,
    pub(super) inputs: usize,
}

/// Merged gate and up projections. Each panel of the gate is followed by that of the up projection, so one
/// tile has both. `outputs` counts those of the gate.
pub struct GatedMatrix(pub(super) Matrix);

/// Transposes a panel's rows into every `step`th line. It takes a cache line of each row at a time, since
/// rows that are a power of two long would otherwise evict one another from the cache.
fn transpose(rows: &[u32], words: usize, lines: &mut [Line], step: usize) {
    for (lines, first) in lines.chunks_mut(LANES * step).zip((0..words).step_by(LANES)) {
        for (lane, row) in rows.chunks_exact(words).take(LANES).enumerate() {
            for (lines, word) in lines.chunks_mut(step).zip(&row[first..]) {
                lines[0].0[lane] = bytemuck::cast(*word);
            }
        }
    }
}

/// Packs `parts` matrices of `outputs` rows that lie one under the other, taking a panel of each in turn. A
/// thread reads one panel's rows at a time, so they are still in its cache when it packs them. The first
/// `fp8_words` of a row are FP8 codes.
fn pack_rows(
    workers: &ThreadPool,
    packing: Packing,
    (outputs, parts): (usize, usize),
    fp8_words: usize,
    read_rows: &(dyn Fn(usize, &mut [u32]) -> Result<()> + Sync),
) -> Result<Lines> {
    let words = packing.pairs;
    let pack_group = |first: usize, lines: &mut [Line]| {
        let mut rows = vec![0; LANES * words];
        for panel in first..(first + GROUP_PANELS).min(parts * outputs.div_ceil(LANES)) {
            let output = panel / parts * LANES;
            let rows = &mut rows[..LANES.min(outputs - output) * words];
            read_rows(panel % parts * outputs + output, rows)?;
            let start = packing.line(panel, 0);
            let step = packing.line(panel, 1) - start;
            let lines = &mut lines[start - first * words..];
            transpose(rows, words, lines, step);
            lines.iter_mut().step_by(step).take(fp8_words).for_each(transpose_fp8);
        }
        anyhow::Ok(())
    };

    let mut lines = Lines::zeroed(packing.lines())?;
    let groups: Vec<_> = lines.as_mut_slice().chunks_mut(GROUP_PANELS * words).map(Mutex::new).collect();
    let failure = OnceLock::new();
    workers.run(groups.len(), &|group| {
        let mut lines = groups[group].lock().unwrap_or_else(PoisonError::into_inner);
        if let Err(error) = pack_group(group * GROUP_PANELS, &mut lines) {
            failure.get_or_init(|| error);
        }
    });
    drop(groups);
    failure.into_inner().map_or(Ok(lines), Err)
}

impl Matrix {
    /// Packs `parts` matrices that lie one under the other.
    pub(super) fn bf16<I: Decode>(
        _: I,
        workers: &ThreadPool,
        weights: &dyn HostMatrix,
        parts: usize,
    ) -> Result<Self> {
        let (rows, inputs) = weights.dims2()?;
        ensure!(
            rows > 0 && rows % parts == 0 && inputs > 0 && inputs % 2 == 0,
            "a {rows} x {inputs} matrix cannot be packed in pairs of inputs"
        );
        let outputs = rows / parts;
        let packing = Packing::new::<I>(parts * outputs.next_multiple_of(LANES), inputs);
        let lines = pack_rows(workers, packing, (outputs, parts), 0, &|first, words| {
            weights.read_bf16(first, bytemuck::cast_slice_mut::<_, u16>(words).reinterpret_cast_mut::<bf16>())
        })?;
        Ok(Self { lines, layout: None, input_order: None, bias: None, packing, outputs, inputs })
    }

    pub(super) fn narrow<I: Decode>(
        _: I,
        workers: &ThreadPool,
        weights: &dyn NarrowMatrix,
        parts: usize,
    ) -> Result<Self> {
        let (rows, layout) = (weights.rows(), weights.layout());
        ensure!(
            rows > 0 && rows % parts == 0 && layout.fits_kernels(),
            "no kernel takes {rows} of {layout:?}"
        );
        let outputs = rows / parts;
        let columns = (parts * outputs.next_multiple_of(LANES)).next_multiple_of(strip_panels::<I>() * LANES);
        let packing = Packing::new::<I>(columns, 2 * layout.row_words());
        let fp8_words = if layout.code == Code::Fp8 { layout.sections().scales } else { 0 };
        let read_rows = |first: usize, words: &mut [u32]| weights.read_rows(first, words);
        Ok(Self {
            lines: pack_rows(workers, packing, (outputs, parts), fp8_words, &read_rows)?,
            layout: Some(layout),
            input_order: weights.input_order().map(Vec::from),
            bias: None,
            packing,
            outputs,
            inputs: layout.inputs,
        })
    }

    /// The strip of a narrow matrix that starts at this panel.
    #[inline(always)]
    pub(super) fn narrow_strip<I: Decode>(&self, panel: usize) -> Option<NarrowStrip<'_>> {
        let words = self.packing.pairs;
        let layout = self.layout.as_ref()?;
        Some(NarrowStrip {
            layout,
            lines: &self.lines.as_slice()[panel * words..][..strip_panels::<I>() * words],
        })
    }

    /// `bias` has a value for each row that the matrix was made from.
    pub(super) fn set_bias(&mut self, bias: &[f32]) {
        let (outputs, parts) = (self.outputs, bias.len() / self.outputs);
        let of_column = |column: usize| {
            let (panel, lane) = (column / LANES, column % LANES);
            let output = panel / parts * LANES + lane;
            if output < outputs { bias[panel % parts * outputs + output] } else { 0.0 }
        };
        self.bias = Some((0..parts * outputs.next_multiple_of(LANES)).map(of_column).collect());
    }

    /// Reads one row back, so that a tied embedding needs no second copy.
    pub(super) fn read_row<I: Decode>(&self, _: I, output: usize, scale: f32, out: &mut [f32]) {
        let panels = strip_panels::<I>();
        if let Some(strip) = self.narrow_strip::<I>(output / LANES / panels * panels) {
            strip.read_column(panels, output % (panels * LANES), out);
            return out.iter_mut().for_each(|value| *value *= scale);
        }
        let lines = self.lines.as_slice();
        for (pair, out) in out.as_chunks_mut::<2>().0.iter_mut().enumerate() {
            *out = lines[self.packing.line(output / LANES, pair)].0[output % LANES]
                .map(|weight| bf16_to_f32(weight) * scale);
        }
    }
}
