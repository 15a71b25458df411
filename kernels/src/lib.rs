//! The decoder's operations and their implementations. All of the project's unsafe code is here.
//!
//! This crate is internal to `ibb-local` and makes no promise of a stable interface.
#![doc(hidden)]

mod backend;
mod batch;
mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod experts;
mod heap;
mod host_matrix;
mod narrow;
mod portable;
mod recurrence;
mod routing;
mod sampling;

pub use backend::{
    Activation, Attention, Backend, HeadTransform, Heads, Norm, OutOfMemory, QueryScaling, ResidualAdd, Rope,
    Step,
};
pub use batch::{Batch, PAGE_TOKENS, PageCopy, PoolBatch, Row, SlotWrite, StateRun};
pub use cpu::{Cpu, Roofline, SimdLevel, ThreadPool};
pub use experts::{ExpertGroups, ExpertMatrices, Experts, UpProjections};
pub use heap::release_freed_memory;
pub use host_matrix::{HostMatrix, HostWeights};
pub use narrow::{Code, Dequantized, Layout, NarrowMatrix, NarrowRows, Number, Offset, Repeated, RowWriter};
pub use portable::Portable;
pub use recurrence::{Recurrence, RecurrentShape, Rule};
pub use sampling::{SampleRequest, SampledToken, SamplingParams};
