//! Model and data files: from a folder, a bundle, the Hugging Face cache or a download through `hf-hub`.

pub mod bundle;
mod cache;
mod client;
mod content_hash;
mod disk;
mod download;
mod error;
mod gguf;
mod listing;
mod model;
mod names;
mod official;
mod presets;
mod progress;
mod request;
mod snapshot;
mod source;

pub use cache::{cache_dir, own_dir};
pub use disk::check_disk;
pub use error::Unavailable;
pub use model::{ModelFiles, adapter_files};
pub use official::DATASET;
pub use presets::Preset;
pub use progress::{ProgressDisplay, set_progress_display};
pub use source::Source;
