//! A model's files, however they came to be on this machine: a Hugging Face checkpoint, or a GGUF model.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::gguf::{Gguf, Header, is_gguf};
use crate::input::{self, read_json};

const WEIGHTS: &str = "model.safetensors";
const WEIGHT_INDEX: &str = "model.safetensors.index.json";

/// What a model is for. A candidate is given tools, and a judge is not.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Candidate,
    Judge,
}

impl Role {
    /// The flag `--name`, or its twin for the judge.
    pub fn flag(self, name: &str) -> String {
        match self {
            Self::Candidate => format!("--{name}"),
            Self::Judge => format!("--judge-{name}"),
        }
    }
}

pub struct ModelFolder {
    /// The model's name as the user gave it, for messages.
    pub name: String,
    pub dir: PathBuf,
    /// The content of `config.json`, which is null for a GGUF model.
    pub config: Value,
    /// A GGUF model is whole in itself, so no other file of its folder counts.
    pub gguf: Option<Arc<Gguf>>,
}

impl ModelFolder {
    pub const CONFIG: &str = "config.json";

    /// ModelOpt describes its quantisation here, and only sometimes in the config too.
    pub const QUANT_CONFIG: &str = "hf_quant_config.json";

    /// `path` is a checkpoint's folder, or any part of a GGUF model.
    pub fn open(name: &str, path: impl Into<PathBuf>) -> Result<Self> {
        let path = path.into();
        if is_gguf(&path.to_string_lossy()) && !path.is_dir() {
            let gguf = Gguf::open(&path, Header::of_file)?;
            let dir = path.parent().filter(|dir| !dir.as_os_str().is_empty()).unwrap_or(Path::new("."));
            return Ok(Self::of_gguf(name, dir.to_owned(), gguf));
        }
        let folder = Self { name: name.to_owned(), dir: path, config: Value::Null, gguf: None };
        let config = folder.optional(Self::CONFIG)?.with_context(|| {
            format!(
                "{name} has no {}; give the folder of a Hugging Face checkpoint, or a GGUF file",
                Self::CONFIG
            )
        })?;
        Ok(Self { config: read_json(&config)?, ..folder })
    }

    /// The parts of the model lie in `dir` or beneath it.
    pub fn of_gguf(name: &str, dir: PathBuf, gguf: Gguf) -> Self {
        Self { name: name.to_owned(), dir, config: Value::Null, gguf: Some(Arc::new(gguf)) }
    }

    /// The checkpoint's folder, or the first part of a GGUF model.
    pub fn path(&self) -> &Path {
        self.gguf.as_deref().map_or(&self.dir, Gguf::path)
    }

    /// The file that describes the model.
    pub fn config_path(&self) -> PathBuf {
        self.gguf.as_ref().map_or_else(|| self.dir.join(Self::CONFIG), |gguf| gguf.path().to_owned())
    }

    /// Returns `None` if the model has no such file.
    pub fn optional(&self, file: &str) -> Result<Option<PathBuf>> {
        if self.gguf.is_some() { Ok(None) } else { input::optional_file(&self.dir, file) }
    }

    pub fn required(&self, file: &str) -> Result<PathBuf> {
        self.optional(file)?.with_context(|| {
            format!("{} has no {file}; download or copy the whole checkpoint", self.dir.display())
        })
    }

    /// Returns null if the model has no such file.
    pub fn optional_json(&self, file: &str) -> Result<Value> {
        self.optional(file)?.map_or(Ok(Value::Null), |path| read_json(&path))
    }

    /// The names of the weights' files, whether they are here yet or not.
    pub fn weight_names(&self) -> Result<BTreeSet<String>> {
        if let Some(gguf) = &self.gguf {
            let name = |path: &Path| {
                path.strip_prefix(&self.dir).unwrap_or(path).to_string_lossy().replace('\\', "/")
            };
            return Ok(gguf.parts.iter().map(|part| name(&part.path)).collect());
        }
        let index =
            if self.dir.join(WEIGHTS).is_file() { Value::Null } else { self.optional_json(WEIGHT_INDEX)? };
        let shards = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
        let names: BTreeSet<String> = shards.filter_map(Value::as_str).map(str::to_owned).collect();
        if let Some(name) = names.iter().find(|name| !input::stays_inside(name)) {
            bail!(
                "{} names {name}, which lies outside the model's folder",
                self.dir.join(WEIGHT_INDEX).display()
            );
        }
        Ok(if names.is_empty() { [WEIGHTS.to_owned()].into() } else { names })
    }

    /// The weights' files, in the order of their names.
    pub fn weights(&self) -> Result<Vec<PathBuf>> {
        if let Some(gguf) = &self.gguf {
            return Ok(gguf.parts.iter().map(|part| part.path.clone()).collect());
        }
        let find = |name: &String| {
            let path =
                self.required(name).context("weights are read from safetensors and GGUF files only")?;
            input::check_not_pointer(&path).map(|()| path)
        };
        self.weight_names()?.iter().map(find).collect()
    }
}
