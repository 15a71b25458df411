//! One decoder, built from a description that each family derives from its `config.json`.

mod config;
mod decoder;
mod description;
mod families;
mod loading;
mod rope;
#[cfg(test)]
mod tests;
mod weights;

use anyhow::{Context, Result};

use crate::hub::ModelFiles;
pub use decoder::Decoder;
pub use description::Description;
pub use loading::StoredModel;

/// Changes whenever equal inputs may give other bits, so that a resumed run never mixes them.
pub const ARITHMETIC_VERSION: u32 = 2;

/// Reads the config alone, so that a model is refused before its weights are downloaded.
pub fn describe(files: &ModelFiles) -> Result<Description> {
    families::describe(&files.config).with_context(|| {
        format!(
            "{} describes a model that cannot be run; choose another (see docs/models.md)",
            files.config_path().display()
        )
    })
}

/// Fetches the weights if need be, and checks them against the description.
pub fn open(files: &ModelFiles) -> Result<StoredModel> {
    StoredModel::open(describe(files)?, &files.weights()?).with_context(|| {
        format!(
            "the weights of {} cannot be used; check that the model's files are whole and belong together",
            files.name
        )
    })
}
