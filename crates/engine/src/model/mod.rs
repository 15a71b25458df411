//! One decoder for all families, built from the `ModelSpec` that each family derives from its
//! `config.json`.

mod config;
mod cost;
mod forward;
pub(crate) mod interface;
#[cfg(feature = "cuda")]
mod shapes;
#[cfg(test)]
mod tests;
mod weights;

use std::sync::Arc;

use anyhow::{Context, Result, bail};
pub use config::families::FAMILIES;
pub use config::families::describe as describe_config;
use config::reader::Config;
use config::scheme::Scheme;
pub use config::spec::{Layer, ModelSpec};
pub use cost::{Cost, Kernel, PoolReads, StepShape, Work};
pub use forward::decoder::Decoder;
pub use forward::pipeline::Pipeline;
use ibb_files::ModelFolder;
#[cfg(feature = "cuda")]
pub use shapes::shapes;
pub use weights::formats::quantisation::Quantisation;
pub use weights::lora::{Adapter, CONFIG as ADAPTER_CONFIG};
#[cfg(feature = "cuda")]
pub use weights::random::generate;
pub use weights::stored_model::StoredModel;

/// Changes whenever equal inputs may give other bits, so that a resumed run never mixes them.
pub const ARITHMETIC_VERSION: u32 = 2;

fn read_spec(files: &ModelFolder) -> Result<ModelSpec> {
    if let Some(gguf) = &files.gguf {
        let spec = describe_config(&config::gguf::config(gguf)?)?;
        return weights::gguf::check_types(gguf).map(|()| spec);
    }
    let mut spec = describe_config(&files.config)?;
    let beside = files.optional_json(ModelFolder::QUANT_CONFIG)?;
    match (&mut spec.scheme, Config(&beside).section("quantization")) {
        (Some(own), Some(beside)) => Arc::make_mut(own).read_cache(beside),
        (None, Some(beside)) => {
            spec.scheme = Some(Arc::new(Scheme::read(beside).context(ModelFolder::QUANT_CONFIG)?));
        }
        (_, None) => {}
    }
    Ok(spec)
}

/// Reads the config alone, so that a model is refused before its weights are downloaded.
pub fn describe(files: &ModelFolder) -> Result<ModelSpec> {
    read_spec(files).with_context(|| {
        format!(
            "{} describes a model that cannot be run; choose another (see docs/models.md)",
            files.config_path().display()
        )
    })
}

/// Rounding twice would put the first format's loss down to the second. FP8 and MXFP4 are how some models are
/// first released, so those may be quantised.
fn describe_as(files: &ModelFolder, quantisation: Option<Quantisation>) -> Result<ModelSpec> {
    let spec = describe(files)?;
    if quantisation.is_some() && (files.gguf.is_some() || spec.scheme.is_some()) {
        let stored = StoredModel::outline(spec.clone(), files.gguf.as_ref())?.narrow_format();
        if let Some(format) = stored.filter(|name| !["fp8", "mxfp4"].contains(name)) {
            bail!(
                "{} is already quantised, to {format}; leave out --quantize or --judge-quantize, or use its bf16 checkpoint",
                files.name
            );
        }
    }
    Ok(ModelSpec { quantisation, ..spec })
}

/// Counts a model's sizes without its weights.
pub fn cost_from_config(files: &ModelFolder, quantisation: Option<Quantisation>) -> Result<Cost> {
    Cost::of_outline(describe_as(files, quantisation)?, files.gguf.as_ref())
        .with_context(|| format!("{} cannot be right; correct its sizes", files.config_path().display()))
}

/// Checks the folder's weights against its config, without reading them.
pub fn open(
    files: &ModelFolder,
    adapter: Option<Adapter>,
    quantisation: Option<Quantisation>,
) -> Result<StoredModel> {
    let spec = describe_as(files, quantisation)?;
    let opened = match &files.gguf {
        Some(gguf) => StoredModel::open_gguf(spec, gguf, adapter),
        None => StoredModel::open(spec, &files.weights()?, adapter),
    };
    opened.with_context(|| {
        format!(
            "the weights of {} cannot be used; check that the model's files are whole and belong together",
            files.name
        )
    })
}
