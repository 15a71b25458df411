//! The plumbing that every other crate shares: reading text, whole writes, digests and a model's folder.

pub mod atomic;
pub mod digest;
pub mod gguf;
pub mod hashed;
pub mod input;
mod model_folder;
pub mod names;
pub mod parallel;
pub mod units;

pub use model_folder::{ModelFolder, Role};
