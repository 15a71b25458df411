//! What the CUDA backend keeps between operations: its device, routes and scratch buffers.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;

use super::buffer::Buffer;
use super::gpu::Gpu;
use super::matmul::keep_sums_in_f32;
use super::matrix::{Matrix, Operand, Rows};
use super::routes::Routes;
use super::sampler::Sampler;

pub struct Cuda {
    pub(super) gpu: Gpu,
    pub(super) routes: Routes,
    /// Whether a row must have the same bits in any batch.
    pub(super) exact: bool,
    workspace: Mutex<Workspace>,
    narrow_workspace: Mutex<NarrowWorkspace>,
}

/// Scratch buffers that are used within one operation, and kept for their allocations.
#[derive(Default)]
pub(super) struct Workspace {
    pub(super) gate_up: Operand,
    pub(super) partial_attention: Buffer<f32>,
    /// The tables of a matmul by head.
    pub(super) head_blocks: Buffer<u32>,
    pub(super) index_scores: Buffer<f32>,
    pub(super) experts: MoeWorkspace,
    pub(super) sampler: Sampler,
}

/// The scratch buffers of a dense matmul with narrow weights.
#[derive(Default)]
pub(super) struct NarrowWorkspace {
    pub(super) reordered: Operand,
    pub(super) dequantized: Matrix,
    pub(super) partials: Rows,
}

/// The scratch buffers of an MoE layer. All but `expert_blocks` have an entry or a row for every assignment
/// of a row to an expert.
#[derive(Default)]
pub struct MoeWorkspace {
    pub(super) assignments: Buffer<u32>,
    pub(super) order: Buffer<u32>,
    pub(super) expert_blocks: Buffer<u32>,
    pub(super) reordered: Operand,
    pub(super) inner: Operand,
    pub(super) outputs: Rows,
}

impl Cuda {
    pub fn new(ordinal: usize, routes: Routes, exact: bool) -> Result<Self> {
        let gpu = Gpu::open(ordinal)?;
        keep_sums_in_f32(&gpu)?;
        Ok(Self { gpu, routes, exact, workspace: Mutex::default(), narrow_workspace: Mutex::default() })
    }

    pub fn free_bytes(&self) -> Result<usize> {
        self.gpu.free_bytes()
    }

    pub(super) fn workspace(&self) -> MutexGuard<'_, Workspace> {
        self.workspace.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn narrow_workspace(&self) -> MutexGuard<'_, NarrowWorkspace> {
        self.narrow_workspace.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
