//! What the CPU backend keeps between operations: its threads and scratch buffers.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;

use super::buffer::Rows;
use super::operand::Operand;
use super::simd_level::SimdLevel;
use super::thread_pool::ThreadPool;
use crate::Row;
use crate::routing::Routing;

pub struct Cpu {
    pub(super) level: SimdLevel,
    pub(super) workers: ThreadPool,
    workspace: Mutex<Workspace>,
}

/// Scratch buffers that are used within one operation, and kept for their allocations.
#[derive(Default)]
pub(super) struct Workspace {
    pub(super) partial_attention: Rows,
    /// The rows and page tables under which sparse attention sees its selections.
    pub(super) virtual_rows: Vec<Row>,
    pub(super) virtual_tables: Vec<u32>,
    pub(super) experts: MoeWorkspace,
}

#[derive(Default)]
pub struct MoeWorkspace {
    pub(super) routing: Routing,
    pub(super) inputs: Operand,
    pub(super) inner: Operand,
    pub(super) outputs: Rows,
}

impl Cpu {
    /// The thread that calls an operation is one of the `threads`.
    pub fn new(level: SimdLevel, threads: usize) -> Result<Self> {
        Ok(Self { level, workers: ThreadPool::new(threads)?, workspace: Mutex::default() })
    }

    /// The same kernels on the current rayon pool, against which our own pool is measured.
    pub fn on_rayon(level: SimdLevel) -> Self {
        Self { level, workers: ThreadPool::rayon(), workspace: Mutex::default() }
    }

    pub(super) fn workspace(&self) -> MutexGuard<'_, Workspace> {
        self.workspace.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
