//! Tensors that a checkpoint holds and its config has no place for. Passing over one of the text
//! model's would score another model than the one that was trained.

use std::collections::HashSet;

use anyhow::{Result, bail};

use crate::model::config::spec::{Layer, ModelSpec};

/// Words in the names of the modules that read images and sound.
pub const OTHER_TOWERS: [&str; 4] = ["vision", "visual", "audio", "multi_modal"];
/// The starts of the names of the modules that draft later tokens or rate replies.
const OTHER_HEADS: [&str; 6] = ["mtp", "nextn", "medusa", "eagle", "v_head", "value_head"];
/// Modules that tell a layer of multi-token prediction (MTP) from one of the decoder.
const MTP_MODULES: [&str; 2] = ["eh_proj", "enorm"];
/// The ends of the names of buffers that follow from the config, and of the scales of activations
/// and caches, which are not quantised here.
const HARMLESS_ENDS: [&str; 19] = [
    ".inv_freq",
    "_inv_freq",
    ".cos_cached",
    ".sin_cached",
    ".position_ids",
    "input_scale",
    "input_global_scale",
    ".weight_shape",
    "output_scale",
    "activation_scale",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".prob_scale",
    "_scale_ub",
    "_zero_point",
    "_amax",
    ".masked_bias",
];
/// What a layer that reads another's cache may hold all the same.
pub const KEY_MODULES: [&str; 4] = ["k_proj", "v_proj", "k_norm", "v_norm"];

/// The number of a tensor's layer, and its name within that layer.
fn split_layer<'a>(name: &'a str, prefix: &str) -> Option<(usize, &'a str)> {
    let (index, rest) = name.strip_prefix(prefix)?.strip_prefix("layers.")?.split_once('.')?;
    Some((index.parse().ok()?, rest))
}

/// Fails if any of the `unused` tensors belongs to the text model, whose names start with `prefix`.
pub fn check(unused: &[&str], prefix: &str, model: &ModelSpec) -> Result<()> {
    let count = model.stored_layers();
    let layers = unused.iter().filter_map(|name| split_layer(name, prefix));
    let mtp_layers: HashSet<usize> = layers
        .filter(|(index, rest)| *index >= count && MTP_MODULES.iter().any(|module| rest.starts_with(module)))
        .map(|(index, _)| index)
        .collect();
    let is_spare = |(index, rest): (usize, &str)| {
        let shares_cache = model.layers.get(index).is_some_and(|layer| layer.kv_source_layer().is_some());
        let shares_indexer = model.layers.get(index).is_some_and(Layer::borrows_selection);
        mtp_layers.contains(&index)
            || shares_indexer && rest.contains(".indexer.")
            || shares_cache && KEY_MODULES.iter().any(|module| rest.contains(module))
    };
    let matters = |name: &&str| {
        let is_text_model = name.starts_with(prefix) || name.contains("lm_head") || name.contains("layers.");
        let is_known = OTHER_TOWERS.iter().any(|word| name.contains(word))
            || name.split('.').any(|module| OTHER_HEADS.iter().any(|head| module.starts_with(head)))
            || HARMLESS_ENDS.iter().any(|end| name.ends_with(end))
            || split_layer(name, prefix).is_some_and(is_spare);
        is_text_model && !is_known
    };
    let left: Vec<&str> = unused.iter().copied().filter(matters).collect();
    let Some(first) = left.iter().min() else { return Ok(()) };
    let last_layer = left.iter().filter_map(|name| split_layer(name, prefix)).max();
    if let Some((index, rest)) = last_layer.filter(|(index, _)| *index >= count) {
        bail!(
            "`num_hidden_layers` in config.json is {count}, but the weights have {} layers (tensor {prefix}layers.{index}.{rest}); \
             use the config that they were saved with",
            index + 1
        );
    }
    bail!(
        "config.json has no place for tensor {first} (unused tensors of the text model: {}); use the config that the weights were saved with",
        left.len()
    )
}
