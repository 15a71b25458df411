//! Opens a model's folder for the other crates, and refuses one that leaves open what to score.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use ibb_chat::{Chat, ChatOptions, Sandbox};
use ibb_engine::model::{self, ADAPTER_CONFIG, Adapter, Quantisation, StoredModel};
use ibb_files::Role;
use ibb_hub::{ModelFiles, Source};

const WEIGHTS: &str = "model.safetensors";
const WEIGHT_INDEX: &str = "model.safetensors.index.json";

/// Finds a model that is to be used with `adapter`. Only its small files are downloaded.
pub fn locate(source: &Source, name: &str, adapter: Option<&Path>) -> Result<ModelFiles> {
    let files = source.model(name)?;
    check(&files, adapter).map(|()| files)
}

fn check(files: &ModelFiles, adapter: Option<&Path>) -> Result<()> {
    // `transformers` applies such an adapter and vLLM does not, and the weights may have it merged already.
    if let Some(config) = files.optional(ADAPTER_CONFIG)? {
        let (own, dir) = (files.dir.canonicalize()?, files.dir.display());
        ensure!(
            adapter.is_some_and(|adapter| adapter.canonicalize().is_ok_and(|adapter| adapter == own)),
            "{} lies beside the model's own weights; give `--adapter {dir}` to apply that adapter to the candidate, \
             or move the file away if the weights have it merged",
            config.display()
        );
    }
    // Saving over an earlier checkpoint leaves both. `transformers` reads the one file, and vLLM the shards.
    if files.has(WEIGHTS) {
        let index = files.optional_json(WEIGHT_INDEX)?;
        let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
        let mut shards = shards.filter_map(|shard| shard.as_str());
        ensure!(
            !shards.any(|shard| shard != WEIGHTS && files.has(shard)),
            "{} has both {WEIGHTS} and the shards of {WEIGHT_INDEX}; move the older weights away, or give a folder with one of the two",
            files.name
        );
    }
    Ok(())
}

/// Reads the template and the tokenizer, with the defaults of the model's preset.
pub fn load_chat(
    files: &ModelFiles,
    adapter: Option<&Path>,
    options: &ChatOptions,
    role: Role,
) -> Result<Chat> {
    let preset_tools_in_prompt = files.preset.as_ref().is_some_and(|preset| preset.tool_format.is_some());
    let options = ChatOptions { preset_tools_in_prompt, ..options.clone() };
    let program = std::env::current_exe().context("cannot find this program's own file")?;
    Chat::load(files, adapter, &options, role, Some(Sandbox { program }))
}

/// Downloads the weights if need be, and checks them against the config without reading them.
pub fn open_weights(
    files: &ModelFiles,
    adapter: Option<Adapter>,
    quantisation: Option<Quantisation>,
) -> Result<StoredModel> {
    model::describe(files)?;
    files.fetch_weights()?;
    check(files, adapter.as_ref().map(|adapter| adapter.folder.as_path()))?;
    model::open(files, adapter, quantisation)
}
