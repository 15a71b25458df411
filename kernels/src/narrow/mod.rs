//! Narrow weights: the packed form into which every quantised format is converted, with its values unchanged.
//!
//! A weight is `scale · code + offset`, in f32. A group of consecutive inputs of one row shares the scale and
//! the offset.

mod layout;
mod number;
mod random;
mod row;

use anyhow::Result;
use half::bf16;
use half::slice::HalfFloatSliceExt;
pub use layout::{Code, Layout, Offset};
pub(crate) use layout::{PACK, RUN, Sections};
pub(crate) use number::FP4_VALUES;
pub use number::Number;
pub use random::Repeated;
pub use row::RowWriter;

use crate::HostMatrix;

/// A narrow matrix in a file or in the host's memory.
pub trait NarrowMatrix: Sync {
    fn rows(&self) -> usize;
    fn layout(&self) -> Layout;
    /// The input that each column belongs to, if the columns were sorted into their groups (GPTQ's
    /// activation order).
    fn input_order(&self) -> Option<&[u32]> {
        None
    }
    /// Overwrites `out` with whole rows, from row `first` on.
    fn read_rows(&self, first: usize, out: &mut [u32]) -> Result<()>;
}

/// A narrow matrix in the host's memory.
pub struct NarrowRows {
    pub layout: Layout,
    pub words: Vec<u32>,
    pub input_order: Option<Vec<u32>>,
}

impl NarrowMatrix for NarrowRows {
    fn rows(&self) -> usize {
        self.words.len() / self.layout.row_words()
    }

    fn layout(&self) -> Layout {
        self.layout
    }

    fn input_order(&self) -> Option<&[u32]> {
        self.input_order.as_deref()
    }

    fn read_rows(&self, first: usize, out: &mut [u32]) -> Result<()> {
        out.copy_from_slice(&self.words[first * self.layout.row_words()..][..out.len()]);
        Ok(())
    }
}

/// The values of a narrow matrix, with the columns in the order of their inputs.
pub struct Dequantized<M>(pub M);

impl<'a, M: std::ops::Deref<Target = dyn NarrowMatrix + 'a> + Sync> HostMatrix for Dequantized<M> {
    fn dims2(&self) -> Result<(usize, usize)> {
        Ok((self.0.rows(), self.0.layout().inputs))
    }

    fn read_f32(&self, first: usize, out: &mut [f32]) -> Result<()> {
        let (layout, order) = (self.0.layout(), self.0.input_order());
        let mut words = vec![0; out.len() / layout.inputs * layout.row_words()];
        self.0.read_rows(first, &mut words)?;
        for (row, out) in words.chunks(layout.row_words()).zip(out.chunks_mut(layout.inputs)) {
            layout.dequantize(row, |column, value| {
                out[order.map_or(column, |order| order[column] as usize)] = value;
            });
        }
        Ok(())
    }

    fn read_bf16(&self, first: usize, out: &mut [bf16]) -> Result<()> {
        let mut values = vec![0.0; out.len()];
        self.read_f32(first, &mut values).map(|()| out.convert_from_f32_slice(&values))
    }
}
