//! A model's files. The small ones are on disk once it is located, and the weights when asked for.

use std::ops::Deref;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use ibb_files::ModelFolder;
use ibb_files::gguf::{is_gguf, model_name};
use ibb_files::input::read_json;

use super::disk::check_disk;
use super::gguf;
use super::names::{
    ADAPTER_CONFIG, CONFIG, GENERATION_CONFIG, LICENCE_FILES, QUANT_CONFIG, SMALL_FILES, WEIGHT_INDEX,
    WEIGHTS, parse_hub_id, split_tag,
};
use super::presets::Preset;
use super::snapshot::Snapshot;
use super::source::Source;

/// A model's folder, and where the files that it still lacks come from.
pub struct ModelFiles {
    folder: ModelFolder,
    pub preset: Option<Preset>,
    /// The model's id, with any tag that chose a GGUF file, and its commit, if it came from the Hub.
    pub on_hub: Option<(String, String)>,
    snapshot: Option<Snapshot>,
    source: Source,
    /// The model's folder within the bundle, if it came from one.
    in_bundle: Option<String>,
}

/// The names of all that a run reads from an adapter's folder, and of its licences. A trainer's state is left out.
pub fn adapter_files(dir: &Path) -> Vec<&'static str> {
    // A tokenizer in an older format is refused. If it were left out, the base model's would silently be used.
    let older_tokenizers = ["tokenizer.model", "vocab.json"];
    let names = [CONFIG].into_iter().chain(SMALL_FILES).chain(older_tokenizers).chain(LICENCE_FILES);
    // A broken link counts, so that it is refused and not passed over.
    names.filter(|&name| name != WEIGHT_INDEX && dir.join(name).symlink_metadata().is_ok()).collect()
}

/// Fails if `dir` holds a PEFT adapter and no whole model. A `snapshot` may not have its weights yet.
fn refuse_adapter(name: &str, dir: &Path, snapshot: Option<&Snapshot>) -> Result<()> {
    let is_here = |file: &str| dir.join(file).is_file();
    let may_have =
        |file: &str| is_here(file) || snapshot.is_some_and(|snapshot| !snapshot.is_cached_or_absent(file));
    if !is_here(ADAPTER_CONFIG) || is_here(CONFIG) && (may_have(WEIGHTS) || may_have(WEIGHT_INDEX)) {
        return Ok(());
    }
    let config: serde_json::Value = read_json(&dir.join(ADAPTER_CONFIG))?;
    let base = config["base_model_name_or_path"].as_str().unwrap_or("BASE");
    bail!(
        "{name} is an adapter and no whole model; give `--model {base} --adapter {}`, or for a judge merge it with PEFT",
        dir.display()
    )
}

impl Source {
    /// `name` is a model of the bundle, or else a folder, a GGUF file, a preset, or a hub id with an optional
    /// `@revision`. A `:TAG` chooses among the GGUF models of a folder or a repository.
    pub fn model(&self, name: &str) -> Result<ModelFiles> {
        let is_path = Path::new(name).exists();
        let preset = Preset::named(name).filter(|_| !is_path);
        let id =
            preset.as_ref().map_or(name.to_owned(), |preset| format!("{}@{}", preset.model, preset.revision));
        let (untagged, mut tag) = if is_path { (id.clone(), None) } else { split_tag(&id) };
        let mut dir = PathBuf::from(if preset.is_some() { name } else { &untagged });
        let mut on_hub = None;
        let mut in_bundle = None;
        let mut in_cache = None;
        if let Some(bundle) = &self.bundle {
            bundle.check_run_files(&self.digests)?;
        }
        match self.bundle.as_ref().map(|bundle| (bundle, bundle.model(name).or_else(|| bundle.model(&id)))) {
            Some((bundle, Some(model))) => {
                let is_small = |file: &str| !file.ends_with(".safetensors") && !is_gguf(file);
                bundle.check_part(&model.path, is_small, &self.digests)?;
                dir = bundle.dir.join(&model.path);
                tag = None;
                on_hub = model.id.clone().zip(model.revision.clone());
                in_bundle = Some(model.path.clone());
            }
            _ if dir.is_dir() || is_gguf(name) && dir.is_file() => {}
            Some((bundle, None)) => return Err(bundle.lacks_model(name)),
            None => {
                let Some((id, revision)) =
                    parse_hub_id(&untagged).filter(|_| !is_path && !is_gguf(&untagged) || tag.is_some())
                else {
                    bail!(
                        "the model {name} is neither a folder nor a hub id; give a folder with {CONFIG}, a GGUF file, owner/name[@revision], or a short name from `ibb-local models`"
                    );
                };
                let snapshot = Snapshot::open(id, revision, tag.is_some(), self)?;
                dir = snapshot.dir();
                on_hub =
                    Some((tag.map_or(id.to_owned(), |tag| format!("{id}:{tag}")), snapshot.commit.clone()));
                in_cache = Some(snapshot);
            }
        }
        let folder = match gguf::find(name, &dir, tag, in_cache.as_ref())? {
            Some(gguf) => ModelFolder::of_gguf(name, dir, gguf),
            None => {
                if let Some((snapshot, (id, _))) = in_cache.as_ref().zip(on_hub.as_ref())
                    && !snapshot.is_cached_or_absent(GENERATION_CONFIG)
                {
                    log::warn!(
                        "the cache has no {GENERATION_CONFIG} for {id}. If the model has one, replies may miss their end; `ibb-local pull` settles it."
                    );
                }
                refuse_adapter(name, &dir, in_cache.as_ref())?;
                ModelFolder::open(name, dir)?
            }
        };
        Ok(ModelFiles { folder, preset, on_hub, snapshot: in_cache, source: self.clone(), in_bundle })
    }
}

impl Deref for ModelFiles {
    type Target = ModelFolder;

    fn deref(&self) -> &ModelFolder {
        &self.folder
    }
}

impl ModelFiles {
    /// See [`Source::model`].
    pub fn locate(name: &str) -> Result<Self> {
        Source::new(false, None)?.model(name)
    }

    pub fn commit(&self) -> Option<&str> {
        self.on_hub.as_ref().map(|(_, commit)| commit.as_str())
    }

    /// A name that gives these very files in any working folder, however the Hub has moved on.
    pub fn pinned_name(&self) -> String {
        match &self.on_hub {
            Some((id, commit)) => format!("{id}@{commit}"),
            None if self.in_bundle.is_some() => self.name.clone(),
            None => {
                std::path::absolute(self.path()).map_or(self.name.clone(), |dir| dir.display().to_string())
            }
        }
    }

    /// A name that can be a folder's: the hub id with `_` for `/` and `:`, or the folder's or file's own name.
    pub fn plain_name(&self) -> String {
        let own = || match &self.gguf {
            Some(gguf) => Some(model_name(&gguf.path().file_name()?.to_string_lossy()).to_owned()),
            None => Some(self.dir.canonicalize().ok()?.file_name()?.to_string_lossy().into_owned()),
        };
        self.on_hub.is_none().then(own).flatten().unwrap_or_else(|| self.name.replace(['/', ':'], "_"))
    }

    /// Whether the model has this file, here or still on the Hub.
    pub fn has(&self, name: &str) -> bool {
        let listing = self.snapshot.as_ref().and_then(|snapshot| snapshot.listing.as_ref());
        let is_listed = listing.is_some_and(|listing| listing.files.contains_key(name));
        self.gguf.is_none() && (self.dir.join(name).is_file() || is_listed)
    }

    /// Whether [`Self::fetch_weights`] would have to download a file.
    pub fn awaits_download(&self) -> Result<bool> {
        Ok(self.snapshot.is_some() && self.weight_names()?.iter().any(|name| !self.dir.join(name).is_file()))
    }

    /// The disk space that [`Self::fetch_weights`] would take, as far as it is known.
    pub(super) fn bytes_to_download(&self) -> Result<u64> {
        let Some(snapshot) = &self.snapshot else { return Ok(0) };
        Ok(snapshot.bytes_to_download(&self.weight_names()?))
    }

    /// Returns the weights' files, after downloading missing ones or verifying those of a bundle.
    pub fn fetch_weights(&self) -> Result<Vec<PathBuf>> {
        let names = self.weight_names()?;
        let names: Vec<&str> = names.iter().map(String::as_str).collect();
        if let Some(snapshot) = &self.snapshot {
            check_disk([self])?;
            snapshot.fetch(&names).and_then(|()| snapshot.update_ref())?;
        }
        if let Some((bundle, part)) = self.source.bundle.as_ref().zip(self.in_bundle.as_ref()) {
            bundle.check_part(part, |_| true, &self.source.digests)?;
        }
        self.weights()
    }

    /// Fetches every file that a run reads, and returns their names.
    pub fn needed_files(&self) -> Result<Vec<String>> {
        self.fetch_weights()?;
        let mut names = Vec::from_iter(self.weight_names()?);
        for name in [CONFIG, QUANT_CONFIG].into_iter().chain(SMALL_FILES) {
            names.extend(self.optional(name)?.map(|_| name.to_owned()));
        }
        Ok(names)
    }

    pub fn licences(&self) -> Result<Vec<&'static str>> {
        // The folder of a file that was named alone may hold anything.
        if Path::new(&self.name).is_file() {
            return Ok(Vec::new());
        }
        if let Some(snapshot) = &self.snapshot {
            snapshot.fetch_if_online(&LICENCE_FILES)?;
            if !LICENCE_FILES.iter().all(|name| snapshot.is_cached_or_absent(name)) {
                log::warn!(
                    "the Hub was not asked for the licence files of {}, so some may be missing.",
                    self.name
                );
            }
        }
        Ok(LICENCE_FILES.into_iter().filter(|name| self.dir.join(name).is_file()).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::{Preset, parse_hub_id};

    #[test]
    fn every_preset_names_a_hub_model_and_cannot_be_taken_for_one() {
        assert!(Preset::named("Qwen3.5-9B").is_some_and(|preset| preset.name == "qwen3.5-9b"));
        for Preset { name, model, revision, tool_format, .. } in Preset::all() {
            assert!(parse_hub_id(&name).is_none() && parse_hub_id(&format!("{model}@{revision}")).is_some());
            assert!(tool_format.is_none_or(|format| format == "prompt"));
        }
    }
}
