//! The headers of a checkpoint's safetensors files.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use anyhow::{Context, Result, bail, ensure};
use candle_core::{DType, Tensor};
use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::file_tensor::{FileRange, FileTensor};

/// A file starts with its header's length as a `u64`.
const LENGTH_BYTES: usize = 8;
/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

struct Shard {
    path: PathBuf,
    data_start: u64,
}

pub struct Safetensors {
    shards: Vec<Shard>,
    tensors: HashMap<String, Entry>,
}

struct Entry {
    shard: usize,
    info: TensorInfo,
    is_claimed: AtomicBool,
}

impl Safetensors {
    pub fn open(paths: &[PathBuf]) -> Result<Self> {
        let mut checkpoint = Self { shards: Vec::new(), tensors: HashMap::new() };
        for path in paths {
            checkpoint.add(path).with_context(|| {
                format!("{} is not a whole safetensors file; download or copy it again", path.display())
            })?;
        }
        Ok(checkpoint)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        let (mut file, mut length) = (File::open(path)?, [0; LENGTH_BYTES]);
        file.read_exact(&mut length)?;
        let header_bytes = u64::from_le_bytes(length);
        ensure!(header_bytes <= MAX_HEADER_BYTES, "its header is too large");
        let mut header = vec![0; header_bytes as usize];
        file.read_exact(&mut header)?;
        let metadata: Metadata = serde_json::from_slice(&header)?;
        let data_start = LENGTH_BYTES as u64 + header_bytes;
        let bytes = file.metadata()?.len();
        let expected = data_start.saturating_add(metadata.data_len() as u64);
        ensure!(bytes == expected, "it has {bytes} bytes, and its header implies {expected}");
        for (name, info) in metadata.tensors() {
            self.tensors.insert(
                name,
                Entry { shard: self.shards.len(), info: info.clone(), is_claimed: false.into() },
            );
        }
        self.shards.push(Shard { path: path.to_owned(), data_start });
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|entry| entry.info.shape.as_slice())
    }

    /// Notes that the model has a place for the tensor, and returns its type and shape.
    pub fn claim(&self, name: &str) -> Option<(Dtype, &[usize])> {
        let Entry { info, is_claimed, .. } = self.tensors.get(name)?;
        is_claimed.store(true, Relaxed);
        Some((info.dtype, &info.shape))
    }

    pub fn unclaimed(&self) -> impl Iterator<Item = &str> {
        self.tensors
            .iter()
            .filter(|(_, entry)| !entry.is_claimed.load(Relaxed))
            .map(|(name, _)| name.as_str())
    }

    /// Fails unless the tensor is one of plain floats.
    pub fn dtype(&self, name: &str) -> Result<DType> {
        let (shard, info) = self.entry(name)?;
        match info.dtype {
            Dtype::BF16 => Ok(DType::BF16),
            Dtype::F16 => Ok(DType::F16),
            Dtype::F32 => Ok(DType::F32),
            other => bail!(
                "{}: tensor {name} is stored as {other:?}; use the model's bf16 checkpoint",
                shard.path.display()
            ),
        }
    }

    pub fn range(&self, name: &str) -> Result<FileRange> {
        let (shard, info) = self.entry(name)?;
        FileRange::open(&shard.path, shard.data_start + info.data_offsets.0 as u64)
    }

    pub fn tensor(&self, name: &str) -> Result<FileTensor> {
        Ok(FileTensor::new(self.range(name)?, self.dtype(name)?, &self.entry(name)?.1.shape))
    }

    pub fn load(&self, name: &str) -> Result<Tensor> {
        self.tensor(name)?.load()
    }

    fn entry(&self, name: &str) -> Result<(&Shard, &TensorInfo)> {
        let Entry { shard, info, .. } =
            self.tensors.get(name).with_context(|| format!("the checkpoint has no tensor {name}"))?;
        Ok((&self.shards[*shard], info))
    }
}
