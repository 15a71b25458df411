//! A model in llama.cpp's GGUF format, in one file or split over several. Only the headers are read here.

mod header;
mod names;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
pub use header::{Header, TensorInfo};
pub use names::{choose, is_gguf, model_name, parts_of};
use serde_json::Value;

use crate::digest::sha256_hex;
use crate::hashed::FileChanged;
use crate::input::check_not_pointer;

pub struct Gguf {
    pub parts: Vec<Part>,
    /// The first part's keys. An array is an array, and every number a number.
    pub metadata: Value,
    /// The tensors, each with the index of its part.
    pub tensors: BTreeMap<String, (usize, TensorInfo)>,
}

pub struct Part {
    pub path: PathBuf,
    /// The offset from which the tensors' own count.
    pub data_start: u64,
    header_bytes: u64,
    pub header_sha256: String,
}

impl Header {
    pub fn of_file(path: &Path) -> Result<Self> {
        ensure!(path.is_file(), "{} is missing; copy every part of the model", path.display());
        check_not_pointer(path)?;
        Self::read(BufReader::new(File::open(path)?)).with_context(|| {
            format!("{} is not a whole GGUF file; download or copy it again", path.display())
        })
    }
}

impl Gguf {
    /// Opens the model to which `path` belongs. `header_of` may fetch the header of a part that is not here.
    pub fn open(path: &Path, header_of: impl Fn(&Path) -> Result<Header>) -> Result<Self> {
        let mut model = Self { parts: Vec::new(), metadata: Value::Null, tensors: BTreeMap::new() };
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        for path in parts_of(&name).into_iter().map(|part| path.with_file_name(part)) {
            let Header { metadata, tensors, bytes, data_start, sha256 } = header_of(&path)?;
            let index = model.parts.len();
            ensure!(
                metadata["split.no"].as_u64().unwrap_or(0) == index as u64,
                "{} is not part {} of its model; give the parts the names that they were made with",
                path.display(),
                index + 1
            );
            for (name, info) in tensors {
                let repeated =
                    || format!("{} repeats the tensor {name}; copy one model's parts", path.display());
                ensure!(!model.tensors.contains_key(&name), repeated());
                model.tensors.insert(name, (index, info));
            }
            if index == 0 {
                model.metadata = metadata;
            }
            model.parts.push(Part { path, data_start, header_bytes: bytes, header_sha256: sha256 });
        }
        let count = model.metadata["split.count"].as_u64().unwrap_or(1).max(1);
        ensure!(
            count == model.parts.len() as u64,
            "{} is one of {count} parts; give them the names that they were made with, as in NAME-00001-of-{count:05}.gguf",
            path.display()
        );
        Ok(model)
    }

    /// The first part, which has the config, the tokenizer and the template.
    pub fn path(&self) -> &Path {
        &self.parts[0].path
    }

    /// Fails unless every part is here, and starts with the header that was read.
    pub fn check_headers(&self) -> Result<()> {
        for Part { path, header_bytes, header_sha256, .. } in &self.parts {
            let mut header = Vec::new();
            File::open(path)
                .and_then(|file| file.take(*header_bytes).read_to_end(&mut header))
                .with_context(|| format!("cannot read {}", path.display()))?;
            ensure!(sha256_hex(&header) == *header_sha256, FileChanged(path.clone()));
        }
        Ok(())
    }
}
