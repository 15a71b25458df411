//! Checks a checkpoint against its `ModelSpec`, and loads it onto a backend.

mod checkpoint;
mod file_tensor;
pub mod formats;
pub mod gguf;
pub mod layers;
mod loader;
pub mod lora;
mod predicted;
#[cfg(feature = "cuda")]
pub mod random;
mod shards;
mod stacked_rows;
pub mod stats;
mod stored_matrix;
pub mod stored_model;
mod tensors;
mod unused;
