//! A model on its way from a name to an engine: [`ModelMetadata`] once its small files are read,
//! [`ResolvedModel`] once its weights are checked and hashed, and [`Deployment`] once it has its
//! share of the machine. The [`ModelHost`] loads a deployment and generates with it.

mod folder;
mod host;
mod limits;
mod metadata;
mod progress;
mod resolved;

pub use folder::{load_chat, locate, open_weights};
pub use host::{Deployment, ModelHost, Phase, UsageSink};
pub use limits::Limits;
pub use metadata::ModelMetadata;
pub use resolved::ResolvedModel;
