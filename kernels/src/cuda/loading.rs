//! Puts weights into device memory.

use anyhow::{Result, ensure};
use half::bf16;

use super::buffer::{Buffer, Element};
use super::gpu::Gpu;
use super::matrix::{CHUNK, Matrix};
use super::weights::{GatedMatrix, NarrowWeights, Weights};
use crate::{HostMatrix, HostWeights, NarrowMatrix};

/// Loads a number of matrices of one shape and format into one allocation. A device without memory pools
/// rounds each allocation up to 2 MiB, which would waste gigabytes on a model's thousands of experts.
pub struct Slab<'a> {
    gpu: &'a Gpu,
    count: usize,
    loaded: usize,
    values: Buffer<bf16>,
    words: Buffer<u32>,
    input_orders: Buffer<u32>,
}

/// Returns part `index` of `count`, and allocates them all when one is first asked for.
fn part_of<T: Element>(
    gpu: &Gpu,
    all: &mut Buffer<T>,
    (index, count): (usize, usize),
    length: usize,
) -> Result<Buffer<T>> {
    if all.capacity() == 0 {
        all.reserve(gpu, count * length)?;
    }
    all.part(index * length, length)
}

/// Moves rows of `width` that lie end to end so far apart that they fill `rows`, with zeros between them.
fn spread<T: Element>(rows: &mut [T], width: usize, stride: usize) {
    for row in (0..rows.len() / stride).rev() {
        rows.copy_within(row * width..(row + 1) * width, row * stride);
        rows[row * stride + width..(row + 1) * stride].fill(T::zero());
    }
}

/// Fills `buffer` with `parts` matrices of `rows` rows, each followed by zero rows up to whole chunks. `read`
/// writes rows of `width` end to end, from the given row of all the parts on.
fn fill_padded<T: Element>(
    gpu: &Gpu,
    buffer: &mut Buffer<T>,
    (parts, rows): (usize, usize),
    (width, stride): (usize, usize),
    read: impl Fn(usize, &mut [T]) -> Result<()> + Sync,
) -> Result<()> {
    let padded_rows = rows.next_multiple_of(CHUNK);
    buffer.fill(gpu, 0..parts * padded_rows * stride, stride, |start, out| {
        let (first, end) = (start / stride, (start + out.len()) / stride);
        if padded_rows > rows {
            out.fill(T::zero());
        }
        for part in 0..parts {
            let top = part * padded_rows;
            let present = first.max(top)..end.min(top + rows);
            if present.is_empty() {
                continue;
            }
            let out = &mut out[(present.start - first) * stride..][..present.len() * stride];
            read(part * rows + present.start - top, &mut out[..present.len() * width])?;
            if stride > width {
                spread(out, width, stride);
            }
        }
        Ok(())
    })
}

impl<'a> Slab<'a> {
    pub fn new(gpu: &'a Gpu, count: usize) -> Self {
        Self {
            gpu,
            count,
            loaded: 0,
            values: Buffer::default(),
            words: Buffer::default(),
            input_orders: Buffer::default(),
        }
    }

    /// Loads `parts` matrices that lie one under the other. Their padding rows are counted if there are two.
    fn bf16(&mut self, weights: &dyn HostMatrix, parts: usize) -> Result<Weights> {
        let (rows, width) = weights.dims2()?;
        let (padded_rows, stride) =
            (parts * (rows / parts).next_multiple_of(CHUNK), width.next_multiple_of(CHUNK));
        let mut buffer =
            part_of(self.gpu, &mut self.values, (self.loaded, self.count), padded_rows * stride)?;
        self.loaded += 1;
        fill_padded(self.gpu, &mut buffer, (parts, rows / parts), (width, stride), |first, out| {
            weights.read_bf16(first, out)
        })?;
        Ok(Weights::Bf16(Matrix::in_buffer(buffer, if parts == 1 { rows } else { padded_rows }, width)))
    }

    fn narrow(&mut self, weights: &dyn NarrowMatrix, parts: usize) -> Result<Weights> {
        let (rows, layout) = (weights.rows(), weights.layout());
        ensure!(layout.fits_kernels(), "no kernel takes {layout:?}");
        let (padded_rows, length) = (parts * (rows / parts).next_multiple_of(CHUNK), layout.row_words());
        let place = (self.loaded, self.count);
        self.loaded += 1;
        let mut words = part_of(self.gpu, &mut self.words, place, padded_rows * length)?;
        fill_padded(self.gpu, &mut words, (parts, rows / parts), (length, length), |first, out| {
            weights.read_rows(first, out)
        })?;
        let upload = |order: &[u32]| {
            ensure!(
                order.len() == layout.inputs && order.iter().all(|&input| (input as usize) < order.len()),
                "an order does not fit its matrix"
            );
            let mut buffer = part_of(self.gpu, &mut self.input_orders, place, order.len())?;
            buffer.write(self.gpu, 0, order).map(|()| buffer)
        };
        let input_order = weights.input_order().map(upload).transpose()?;
        Ok(Weights::Narrow(NarrowWeights {
            words,
            layout,
            count: if parts == 1 { rows } else { padded_rows },
            input_order,
        }))
    }

    /// The padding rows are not counted, but [`Weights::with_padding_rows`] gives them back.
    pub fn matrix(&mut self, weights: &dyn HostMatrix) -> Result<Weights> {
        self.bf16(weights, 1)
    }

    pub fn gated_matrix(&mut self, gate_then_up: &dyn HostMatrix) -> Result<GatedMatrix> {
        Ok(GatedMatrix { matrix: self.bf16(gate_then_up, 2)?, width: gate_then_up.dims2()?.0 / 2 })
    }

    pub fn narrow_matrix(&mut self, weights: &dyn NarrowMatrix) -> Result<Weights> {
        self.narrow(weights, 1)
    }

    pub fn narrow_gated_matrix(&mut self, gate_then_up: &dyn NarrowMatrix) -> Result<GatedMatrix> {
        Ok(GatedMatrix { matrix: self.narrow(gate_then_up, 2)?, width: gate_then_up.rows() / 2 })
    }

    pub fn load(&mut self, weights: &HostWeights) -> Result<Weights> {
        match weights {
            HostWeights::Bf16(matrix) => self.matrix(&**matrix),
            HostWeights::Narrow(matrix) => self.narrow_matrix(&**matrix),
        }
    }

    pub fn load_gated(&mut self, gate_then_up: &HostWeights) -> Result<GatedMatrix> {
        match gate_then_up {
            HostWeights::Bf16(matrix) => self.gated_matrix(&**matrix),
            HostWeights::Narrow(matrix) => self.narrow_gated_matrix(&**matrix),
        }
    }
}
