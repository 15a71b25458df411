//! Model and data files: from a folder, the Hugging Face cache or a download.

mod client;
mod digest;
mod model;
mod official;
mod presets;

pub use digest::{FileDigests, file_digest};
pub use model::{ModelFiles, read_json};
pub use official::{official_cases, official_reference};
pub use presets::Preset;
