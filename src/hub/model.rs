//! A model's files, fetched one at a time as they are asked for.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Component, Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::{Context, Result, bail, ensure};
use hf_hub::{HFError, HFRepositorySync, RepoTypeModel};
use serde_json::Value;

use super::client;
use super::presets::Preset;

const CONFIG: &str = "config.json";
const WEIGHTS: &str = "model.safetensors";
const WEIGHT_INDEX: &str = "model.safetensors.index.json";

pub struct ModelFiles {
    /// As the user gave it.
    pub name: String,
    pub config: Value,
    pub preset: Option<Preset>,
    dir: PathBuf,
    remote: Option<Remote>,
}

struct Remote {
    repository: HFRepositorySync<RepoTypeModel>,
    /// All files come from the commit that the config came from.
    commit: String,
    offline: AtomicBool,
}

/// Splits `owner/name[@revision]`.
fn parse_hub_id(name: &str) -> Option<(&str, &str, &str)> {
    let (id, revision) = name.split_once('@').unwrap_or((name, "main"));
    let (owner, repository) = id.split_once('/')?;
    let is_name = |part: &str| {
        !part.is_empty()
            && !part.starts_with('.')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    (is_name(owner) && is_name(repository) && revision.split('/').all(is_name))
        .then_some((owner, repository, revision))
}

/// By the files in a folder, and otherwise by the name.
fn is_gguf(name: &str) -> bool {
    let ends_so = |name: &str| name.to_lowercase().ends_with("gguf");
    match fs::read_dir(name) {
        Ok(entries) => {
            let files: Vec<String> =
                entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
            files.iter().any(|file| ends_so(file)) && !files.iter().any(|file| file.ends_with(".safetensors"))
        }
        Err(_) => name.split([':', '@']).any(ends_so),
    }
}

pub fn read_json(path: &Path) -> Result<Value> {
    let text = fs::read_to_string(path).with_context(|| format!("cannot read {}", path.display()))?;
    serde_json::from_str(text.trim_start_matches('\u{feff}'))
        .with_context(|| format!("{} is not valid JSON; download or copy it again", path.display()))
}

impl ModelFiles {
    /// `name` is a folder, or else a preset, or else a hub id with an optional `@revision`.
    pub fn locate(name: &str) -> Result<Self> {
        let preset = Preset::named(name).filter(|_| !Path::new(name).exists());
        let id =
            preset.as_ref().map_or(name.to_owned(), |preset| format!("{}@{}", preset.model, preset.revision));
        ensure!(
            !is_gguf(name),
            "{name} is in the GGUF format, which is not read; use the model's safetensors checkpoint, with --quantize if it would not fit"
        );
        let (dir, remote) = if Path::new(name).is_dir() {
            (PathBuf::from(name), None)
        } else {
            let Some((owner, repository, revision)) = parse_hub_id(&id).filter(|_| !Path::new(name).exists())
            else {
                bail!(
                    "the model {name} is neither a folder nor a hub id; give a folder with {CONFIG}, owner/name[@revision], or a short name from `ibb-local models`"
                );
            };
            let repository = client::connect()?.model(owner, repository);
            let offline = client::is_offline();
            let config = repository
                .download_file()
                .filename(CONFIG)
                .revision(revision)
                .local_files_only(offline)
                .send();
            let mut dir = config.map_err(|error| client::explain(error, &repository.repo_path(), CONFIG))?;
            dir.pop();
            let commit = dir.file_name().unwrap_or_default().to_string_lossy().into_owned();
            (dir, Some(Remote { repository, commit, offline: offline.into() }))
        };
        let config = dir.join(CONFIG);
        ensure!(config.is_file(), "{name} has no {CONFIG}; give the folder of a Hugging Face checkpoint");
        Ok(Self { name: name.to_owned(), config: read_json(&config)?, preset, dir, remote })
    }

    pub fn config_path(&self) -> PathBuf {
        self.dir.join(CONFIG)
    }

    pub fn commit(&self) -> Option<&str> {
        self.remote.as_ref().map(|remote| remote.commit.as_str())
    }

    /// A name that can be a folder's: the hub id with `_` for `/`, or the folder's own name.
    pub fn plain_name(&self) -> String {
        let folder = || Some(self.dir.canonicalize().ok()?.file_name()?.to_string_lossy().into_owned());
        self.remote.is_none().then(folder).flatten().unwrap_or_else(|| self.name.replace('/', "_"))
    }

    /// `None` if the model has no such file.
    pub fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        let path = self.dir.join(file);
        if path.is_file() {
            return Ok(Some(path));
        }
        let Some(remote) = self.remote.as_ref().filter(|remote| !remote.offline.load(Ordering::Relaxed))
        else {
            return Ok(None);
        };
        match remote.repository.download_file().filename(file).revision(&remote.commit).send() {
            Ok(path) => Ok(Some(path)),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            // Weights are fetched last, so a cache that has them has the rest.
            Err(error) if client::is_unreachable(&error) && self.has_weights() => {
                remote.offline.store(true, Ordering::Relaxed);
                Ok(None)
            }
            Err(error) => Err(client::explain(error, &remote.repository.repo_path(), file)),
        }
    }

    pub fn required(&self, file: &str) -> Result<PathBuf> {
        self.optional(file)?.with_context(|| {
            format!("{} has no {file}; download or copy the whole checkpoint", self.dir.display())
        })
    }

    /// Null if the model has no such file.
    pub fn optional_json(&self, file: &str) -> Result<Value> {
        self.optional(file)?.map_or(Ok(Value::Null), |path| read_json(&path))
    }

    fn has_weights(&self) -> bool {
        [WEIGHTS, WEIGHT_INDEX].iter().any(|file| self.dir.join(file).is_file())
    }

    /// The safetensors files, in the order of their names.
    pub fn weights(&self) -> Result<Vec<PathBuf>> {
        let index =
            if self.dir.join(WEIGHTS).is_file() { Value::Null } else { self.optional_json(WEIGHT_INDEX)? };
        let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
        let mut files: BTreeSet<&str> = shards.filter_map(Value::as_str).collect();
        if files.is_empty() {
            files.insert(WEIGHTS);
        }
        let fetch = |file: &str| {
            let is_inside = Path::new(file).components().all(|part| matches!(part, Component::Normal(_)));
            ensure!(
                is_inside,
                "{} names {file}, which lies outside the model's folder",
                self.dir.join(WEIGHT_INDEX).display()
            );
            if self.remote.is_some() && !client::is_offline() && !self.dir.join(file).is_file() {
                eprintln!("Downloading {file} of {} to {}", self.name, client::cache_dir().display());
            }
            self.required(file).context("weights are read from safetensors files only")
        };
        files.into_iter().map(fetch).collect()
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

    #[test]
    fn hub_ids_are_told_from_paths() {
        assert_eq!(parse_hub_id("a-b/c_4.0"), Some(("a-b", "c_4.0", "main")));
        assert_eq!(parse_hub_id("a/b@refs/pr/3"), Some(("a", "b", "refs/pr/3")));
        for path in ["model", "./model", "../model", "/models/a", "a/b/c", "a/b@", "a/b@../x", "a b/c"] {
            assert_eq!(parse_hub_id(path), None, "{path}");
        }
    }
}
