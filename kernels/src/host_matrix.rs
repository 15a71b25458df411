//! Weights on their way to a backend. A backend reads them a few rows at a time, on several threads, into the
//! place where it needs them, so the host never holds a copy of a whole matrix.

use anyhow::{Result, bail};
use candle_core::{Storage, Tensor, WithDType};
use half::bf16;

use crate::{Backend, NarrowMatrix};

/// A row-major matrix in a file or in the host's memory.
pub trait HostMatrix: Sync {
    /// The numbers of rows and of columns.
    fn dims2(&self) -> Result<(usize, usize)>;
    /// Fills `out` with whole rows, from row `first` on.
    fn read_f32(&self, first: usize, out: &mut [f32]) -> Result<()>;
    /// Does the same, and rounds the values if they are stored in another format.
    fn read_bf16(&self, first: usize, out: &mut [bf16]) -> Result<()>;
}

fn copy_rows<T: WithDType>(matrix: &Tensor, first: usize, out: &mut [T]) -> Result<()> {
    let rows = matrix.narrow(0, first, out.len() / matrix.dim(1)?)?.to_dtype(T::DTYPE)?.contiguous()?;
    let (storage, layout) = rows.storage_and_layout();
    let Storage::Cpu(values) = &*storage else { bail!("weights must be in the host's memory") };
    out.copy_from_slice(&values.as_slice()?[layout.start_offset()..][..rows.elem_count()]);
    Ok(())
}

impl HostMatrix for Tensor {
    fn dims2(&self) -> Result<(usize, usize)> {
        Ok(self.shape().dims2()?)
    }

    fn read_f32(&self, first: usize, out: &mut [f32]) -> Result<()> {
        copy_rows(self, first, out)
    }

    fn read_bf16(&self, first: usize, out: &mut [bf16]) -> Result<()> {
        copy_rows(self, first, out)
    }
}

/// A matrix in the format that a backend is to keep it in.
pub enum HostWeights {
    Bf16(Box<dyn HostMatrix>),
    Narrow(Box<dyn NarrowMatrix>),
}

impl HostWeights {
    pub fn load<B: Backend>(&self, backend: &B) -> Result<B::Matrix> {
        match self {
            Self::Bf16(matrix) => backend.matrix(&**matrix),
            Self::Narrow(matrix) => backend.narrow_matrix(&**matrix),
        }
    }

    /// Loads a gate's rows and then an up projection's.
    pub fn load_gated<B: Backend>(&self, backend: &B) -> Result<B::GatedMatrix> {
        match self {
            Self::Bf16(matrix) => backend.gated_matrix(&**matrix),
            Self::Narrow(matrix) => backend.narrow_gated_matrix(&**matrix),
        }
    }
}
