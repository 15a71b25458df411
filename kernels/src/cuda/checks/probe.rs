//! Puts values into a backend's own forms and reads them back, by copies alone.

use anyhow::Result;
use candle_core::Tensor;

use crate::cuda::context::Cuda;
use crate::cuda::matmul::Target;
use crate::cuda::matrix::{CHUNK, Matrix, Operand};
use crate::cuda::weights::Weights;
use crate::{Activation, Backend, NarrowRows, Portable, Repeated};

pub trait Probe: Backend<Matrix: Clone, GatedMatrix: Clone, LatentCache = <Self as Backend>::Cache> {
    fn operand_of(&self, values: &Tensor) -> Result<Self::Operand>;
    /// Reads an operand back, with the zeros that pad each row.
    fn operand_values(&self, x: &Self::Operand) -> Result<Tensor>;
    /// Makes a matrix of `count` rows that repeat `block`. The reference keeps the block alone, to save time.
    fn repeated_matrix(&self, block: &Tensor, count: usize) -> Result<Self::Matrix>;
    fn repeated_narrow(&self, block: &NarrowRows, count: usize) -> Result<Self::Matrix>;
    /// Makes a matrix of `values` after `first` rows of zeros.
    fn matrix_from(&self, first: usize, values: &Tensor) -> Result<Self::Matrix>;
    fn cache_from(&self, first: usize, values: &Tensor) -> Result<Self::Cache>;
    fn cache_values(&self, cache: &Self::Cache, first: usize) -> Result<Tensor>;
    /// This and `act_and_mul_halves_of` are the two steps of `linear_gated`.
    fn linear_to_operand(&self, x: &Self::Operand, weights: &Self::Matrix) -> Result<Self::Operand>;
    fn act_and_mul_halves_of(
        &self,
        gate_up: &Self::Operand,
        width: usize,
        activation: Activation,
    ) -> Result<Self::Operand>;
}

/// How many rows of this width to skip: none, or enough to pass 2^32 values.
pub fn skipped_rows(large_offsets: bool, width: usize) -> usize {
    if large_offsets { (1 << 32) / width + 1 } else { 0 }
}

pub fn padded(values: &Tensor) -> Result<Tensor> {
    let width = values.dim(1)?;
    Ok(values.pad_with_zeros(1, 0, width.next_multiple_of(CHUNK) - width)?)
}

impl Probe for Cuda {
    fn operand_of(&self, values: &Tensor) -> Result<Operand> {
        let mut operand = Operand::default();
        operand.write(&self.gpu, values).map(|()| operand)
    }

    fn operand_values(&self, x: &Operand) -> Result<Tensor> {
        x.read(&self.gpu, 0)
    }

    fn repeated_matrix(&self, block: &Tensor, count: usize) -> Result<Weights> {
        let (period, width) = block.dims2()?;
        let mut matrix = Matrix::zeros(&self.gpu, count, width)?;
        for first in (0..count).step_by(period) {
            matrix.write_rows(&self.gpu, first, &block.narrow(0, 0, period.min(count - first))?)?;
        }
        Ok(Weights::Bf16(matrix))
    }

    fn repeated_narrow(&self, block: &NarrowRows, count: usize) -> Result<Weights> {
        self.narrow_matrix(&Repeated { block, first: 0, count })
    }

    fn matrix_from(&self, first: usize, values: &Tensor) -> Result<Weights> {
        self.cache_from(first, values).map(Weights::Bf16)
    }

    fn cache_from(&self, first: usize, values: &Tensor) -> Result<Matrix> {
        let mut matrix = Matrix::zeros(&self.gpu, first + values.dim(0)?, values.dim(1)?)?;
        matrix.write_rows(&self.gpu, first, values).map(|()| matrix)
    }

    fn cache_values(&self, cache: &Self::Cache, first: usize) -> Result<Tensor> {
        cache.read(&self.gpu, first)
    }

    fn linear_to_operand(&self, x: &Operand, weights: &Weights) -> Result<Operand> {
        let mut out = Operand::default();
        self.matmul(x, std::slice::from_ref(weights), Target::Operand(&mut out)).map(|()| out)
    }

    fn act_and_mul_halves_of(
        &self,
        gate_up: &Operand,
        width: usize,
        activation: Activation,
    ) -> Result<Operand> {
        let mut out = Operand::default();
        self.act_and_mul_halves(gate_up, width, activation, &mut out).map(|()| out)
    }
}

impl Probe for Portable {
    fn operand_of(&self, values: &Tensor) -> Result<Tensor> {
        self.upload(values)
    }

    fn operand_values(&self, x: &Tensor) -> Result<Tensor> {
        padded(x)
    }

    fn repeated_matrix(&self, block: &Tensor, _: usize) -> Result<Tensor> {
        self.matrix(block)
    }

    fn repeated_narrow(&self, block: &NarrowRows, _: usize) -> Result<Tensor> {
        self.narrow_matrix(block)
    }

    fn matrix_from(&self, first: usize, values: &Tensor) -> Result<Tensor> {
        self.matrix(&values.pad_with_zeros(0, first, 0)?)
    }

    fn cache_from(&self, first: usize, values: &Tensor) -> Result<Tensor> {
        Ok(self.matrix_from(first, values)?.copy()?)
    }

    fn cache_values(&self, cache: &Tensor, first: usize) -> Result<Tensor> {
        Ok(cache.narrow(0, first, cache.dim(0)? - first)?)
    }

    fn linear_to_operand(&self, x: &Tensor, weights: &Tensor) -> Result<Tensor> {
        let mut out = self.empty()?;
        self.linear(x, weights, &mut out).map(|()| out)
    }

    fn act_and_mul_halves_of(
        &self,
        gate_up: &Tensor,
        width: usize,
        activation: Activation,
    ) -> Result<Tensor> {
        let mut out = self.empty()?;
        self.act_and_mul(activation, &gate_up.narrow(1, 0, width)?, (gate_up, gate_up.dim(1)? / 2), &mut out)
            .map(|()| out)
    }
}
