//! A projection as the backend's matmuls: usually one, and more where formats differ or a LoRA stays apart.

use anyhow::{Result, bail};
use ibb_kernels::{Activation, Backend};

pub struct Linear<B: Backend> {
    /// The weights' rows, in one matrix for each format.
    pub parts: Vec<B::Matrix>,
    /// The `a` and `b` of a LoRA that was not merged.
    pub update: Option<[B::Matrix; 2]>,
}

pub enum GatedLinear<B: Backend> {
    Fused(B::GatedMatrix),
    /// The gate and the up projection.
    Apart([Linear<B>; 2]),
    /// An up projection that is its own gate.
    Ungated(Linear<B>),
}

/// The buffers of the projections that take several matmuls.
pub struct Projector<B: Backend> {
    reduced: B::Rows,
    reduced_operand: B::Operand,
    halves: [B::Rows; 2],
}

impl<B: Backend> Projector<B> {
    pub fn new(backend: &B) -> Result<Self> {
        Ok(Self {
            reduced: backend.empty()?,
            reduced_operand: backend.empty_operand()?,
            halves: [backend.empty()?, backend.empty()?],
        })
    }

    /// `out = x · weightsᵀ`.
    pub fn linear(
        &mut self,
        backend: &B,
        x: &B::Operand,
        weights: &Linear<B>,
        out: &mut B::Rows,
    ) -> Result<()> {
        backend.linear_stacked(x, &weights.parts, out)?;
        weights.add_update(backend, x, (&mut self.reduced, &mut self.reduced_operand), 1.0, out)
    }

    /// `sum += factor · x · weightsᵀ`.
    pub fn linear_add(
        &mut self,
        backend: &B,
        x: &B::Operand,
        weights: &Linear<B>,
        factor: f32,
        sum: &mut B::Rows,
    ) -> Result<()> {
        let [matrix] = weights.parts.as_slice() else { bail!("a branch ends in several matrices") };
        backend.linear_add(x, matrix, factor, sum)?;
        weights.add_update(backend, x, (&mut self.reduced, &mut self.reduced_operand), factor, sum)
    }

    /// `out = activation(x · gateᵀ) · (x · upᵀ)`.
    pub fn linear_gated(
        &mut self,
        backend: &B,
        x: &B::Operand,
        weights: &GatedLinear<B>,
        activation: Activation,
        out: &mut B::Operand,
    ) -> Result<()> {
        let halves = match weights {
            GatedLinear::Fused(matrix) => return backend.linear_gated(x, matrix, activation, out),
            GatedLinear::Apart(halves) => halves.as_slice(),
            GatedLinear::Ungated(up) => std::slice::from_ref(up),
        };
        for (weights, out) in halves.iter().zip(&mut self.halves) {
            backend.linear_stacked(x, &weights.parts, out)?;
            weights.add_update(backend, x, (&mut self.reduced, &mut self.reduced_operand), 1.0, out)?;
        }
        backend.act_and_mul(activation, &self.halves[0], (&self.halves[halves.len() - 1], 0), out)
    }
}

impl<B: Backend> Linear<B> {
    fn add_update(
        &self,
        backend: &B,
        x: &B::Operand,
        (reduced, operand): (&mut B::Rows, &mut B::Operand),
        factor: f32,
        sum: &mut B::Rows,
    ) -> Result<()> {
        let Some([a, b]) = &self.update else { return Ok(()) };
        backend.linear(x, a, reduced)?;
        backend.operand(reduced, None, operand)?;
        backend.linear_add(operand, b, factor, sum)
    }
}
