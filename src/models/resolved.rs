//! A model whose weights are on disk, checked and hashed, but not yet loaded.

use std::path::Path;

use anyhow::{Result, ensure};
use ibb_chat::{Chat, ToolPlace};
use ibb_engine::model::Quantisation;
use ibb_engine::model::{self, Adapter, StoredModel};
use ibb_files::digest::sha256_hex;
use ibb_files::hashed::FileChanged;
use ibb_files::input::{GENERATED_BYTES, read_text};
use ibb_files::units::size_text;
use ibb_hub::Source;
use ibb_pyjson::{Value, object};

use super::folder::open_weights;
use super::metadata::ModelMetadata;
use crate::status_line::while_showing;

pub struct ResolvedModel {
    pub metadata: ModelMetadata,
    pub weights: StoredModel,
    /// The SHA-256 of the weights, any adapter, the config and the tokenizer.
    digests: Value,
    /// How it differs from the released model, as the ends of sentences about it.
    pub departures: Vec<String>,
}

impl ResolvedModel {
    /// Downloads, checks and hashes the weights.
    pub fn new(mut metadata: ModelMetadata, source: &Source) -> Result<Self> {
        let hashed = std::mem::take(&mut metadata.hashed);
        let ModelMetadata { files, chat, adapter, quantisation, .. } = &metadata;
        let quantisation = *quantisation;
        let adapter_files = adapter.as_ref().map(|adapter| Adapter::files(&adapter.folder));
        let adapted = adapter.as_ref().map(|Adapter { folder, trained_on, .. }| {
            let trained_on = trained_on.as_deref().unwrap_or("a model that it does not name");
            format!("has the adapter {}, which was trained on {trained_on}.", folder.display())
        });
        // Weights that cannot be used are refused before the minutes that hashing takes.
        open_weights(files, adapter.clone(), quantisation)?;
        let weights = files.weights()?;
        let bytes: u64 = weights.iter().filter_map(|path| path.metadata().ok()).map(|file| file.len()).sum();
        let activity = format!("Hashing the weights of {} ({})", files.name, size_text(bytes as usize));
        let hashed = hashed.and(while_showing(&activity, || source.digests.hash(&weights))?);
        let (mut model, digests) = hashed.while_unchanged(|| {
            let digest = |path: &Path| match &files.gguf {
                Some(gguf) if gguf.path() == path => Ok(gguf.parts[0].header_sha256.clone()),
                _ => text_digest(path),
            };
            let mut digests = object! {
                "weights_sha256" => source.digests.of_each(&weights)?,
                "config_sha256" => digest(&files.config_path())?,
                "tokenizer_sha256" => digest(&chat.origin.file)?,
            };
            if let Some([config, weights]) = adapter_files {
                digests.set(
                    "adapter_sha256",
                    [vec![text_digest(&config)?], source.digests.of_each(&[weights])?].concat(),
                );
            }
            Ok((model::open(files, adapter.clone(), quantisation)?, digests))
        })?;
        // An index that was rewritten meanwhile could name shards that were not hashed.
        ensure!(files.weights()? == weights, FileChanged(files.dir.clone()));
        model.hashed = hashed;
        let departures = [adapted, format_note(&model), unapplied_note(&model), model.spec.caveat.clone()]
            .into_iter()
            .flatten()
            .chain(chat.notes())
            .collect();
        Ok(Self { metadata, weights: model, digests, departures })
    }

    pub fn name(&self) -> &str {
        &self.metadata.files.name
    }

    pub fn has_weights_of(&self, other: &Self) -> bool {
        self.digests == other.digests && self.weights.spec.quantisation == other.weights.spec.quantisation
    }

    /// The format that `--quantize` gave it, or else the one that most of its narrow weights have. Stored
    /// fingerprints have `bf16` for a safetensors checkpoint in FP8 or MXFP4.
    fn number_format(&self) -> &'static str {
        let is_gguf = self.metadata.files.gguf.is_some();
        let stored = self.weights.narrow_format().filter(|name| is_gguf || !["fp8", "mxfp4"].contains(name));
        self.weights.spec.quantisation.map(Quantisation::name).or(stored).unwrap_or("bf16")
    }

    /// All that decides its replies when it is spoken to through `chat`.
    pub fn identity(&self, chat: &Chat) -> Value {
        let (mut identity, template) = (self.digests.clone(), &chat.template);
        let tokens = template.special_tokens.iter().map(|(name, text)| (name.clone(), text.into()));
        identity.set("template_sha256", sha256_hex(template.source.as_bytes()));
        identity.set("template_tokens", Value::Object(tokens.collect()));
        identity.set("stop_tokens", ibb_pyjson::to_value(&chat.stop_tokens));
        identity.set("number_format", self.number_format());
        identity.set("arithmetic_version", ibb_pyjson::to_value(&model::ARITHMETIC_VERSION));
        // Only when used, so that other runs keep their fingerprints.
        if !template.arguments.is_empty() {
            identity.set("template_arguments", template.arguments.clone());
        }
        if chat.quirks.tool_place == ToolPlace::Prompt {
            identity.set("tool_format", "prompt");
        }
        chat.extra_identity().for_each(|(key, value)| identity.set(key, value));
        identity
    }
}

/// The file's own SHA-256, unless it was saved with another encoding or other line ends.
fn text_digest(path: &Path) -> Result<String> {
    Ok(sha256_hex(read_text(path, GENERATED_BYTES)?.as_bytes()))
}

fn format_note(model: &StoredModel) -> Option<String> {
    let shares = model.formats.iter().map(|(format, share)| format!("{:.0}% {format}", 100.0 * share));
    let shares = Vec::from_iter(shares).join(", ");
    match model.spec.quantisation {
        Some(format) => Some(format!(
            "is quantised to {} ({shares}){}, so its replies are not the bf16 model's.",
            format.name(),
            if model.spec.scheme.is_some() { " from a checkpoint that was already quantised" } else { "" }
        )),
        None => model
            .narrow_format()
            .map(|_| format!("is a quantised checkpoint, and runs in its own formats ({shares}).")),
    }
}

fn unapplied_note(model: &StoredModel) -> Option<String> {
    let scheme = model.spec.scheme.as_ref()?;
    let parts = [(scheme.quantises_activations, "activations"), (scheme.quantises_cache, "KV cache")];
    let parts =
        Vec::from_iter(parts.into_iter().filter(|(is_quantised, _)| *is_quantised).map(|(_, name)| name));
    (!parts.is_empty()).then(|| {
        format!(
            "has a config that asks for its {} to be quantised too. Only its weights are quantised here, so a server's replies may differ.",
            parts.join(" and its ")
        )
    })
}
