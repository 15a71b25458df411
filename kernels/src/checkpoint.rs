//! Memory-mapped safetensors files, read one tensor at a time.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use candle_core::{DType, Device, Tensor};
use memmap2::Mmap;
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};

/// A file starts with its header's length as a `u64`.
const LENGTH_BYTES: usize = 8;

struct Shard {
    path: PathBuf,
    map: Mmap,
    data_start: usize,
}

pub struct Checkpoint {
    shards: Vec<Shard>,
    tensors: HashMap<String, (usize, TensorInfo)>,
}

impl Checkpoint {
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
        let file = File::open(path)?;
        // SAFETY: the map is only read, and only while loading. As with every loader of mapped
        // weights, the file must not be rewritten in that time.
        let map = unsafe { Mmap::map(&file) }?;
        let (header_bytes, metadata) = SafeTensors::read_metadata(&map)?;
        for (name, info) in metadata.tensors() {
            self.tensors.insert(name, (self.shards.len(), info.clone()));
        }
        self.shards.push(Shard { path: path.to_owned(), map, data_start: LENGTH_BYTES + header_bytes });
        Ok(())
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().map(String::as_str)
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.tensors.get(name).map(|(_, info)| info.shape.as_slice())
    }

    pub fn dtype(&self, name: &str) -> Result<DType> {
        let (shard, info) = self.entry(name)?;
        match info.dtype {
            Dtype::BF16 => Ok(DType::BF16),
            Dtype::F16 => Ok(DType::F16),
            Dtype::F32 => Ok(DType::F32),
            Dtype::F8_E4M3 => Ok(DType::F8E4M3),
            Dtype::U8 => Ok(DType::U8),
            other => bail!(
                "{}: tensor {name} is stored as {other:?}; use the model's bf16 checkpoint",
                shard.path.display()
            ),
        }
    }

    pub fn load(&self, name: &str) -> Result<Tensor> {
        let (_, TensorInfo { shape, data_offsets: (start, end), .. }) = self.entry(name)?;
        self.read(name, *start..*end, shape)
    }

    /// One index of the first axis.
    pub fn load_slice(&self, name: &str, index: usize) -> Result<Tensor> {
        let (_, TensorInfo { shape, data_offsets: (start, end), .. }) = self.entry(name)?;
        let count = shape.first().filter(|&&count| index < count);
        let length = (end - start) / count.with_context(|| format!("tensor {name} has no slice {index}"))?;
        self.read(name, start + index * length..start + (index + 1) * length, &shape[1..])
    }

    fn read(&self, name: &str, bytes: Range<usize>, shape: &[usize]) -> Result<Tensor> {
        let (shard, _) = self.entry(name)?;
        let tensor = Tensor::from_raw_buffer(
            &shard.map[shard.data_start..][bytes],
            self.dtype(name)?,
            shape,
            &Device::Cpu,
        )?;
        // Pages left mapped would count against the process beside the backend's own copy.
        #[cfg(unix)]
        // SAFETY: the map is a read-only view of a file, so dropped pages read back the same.
        unsafe {
            shard.map.unchecked_advise(memmap2::UncheckedAdvice::DontNeed).ok();
        }
        Ok(tensor)
    }

    fn entry(&self, name: &str) -> Result<(&Shard, &TensorInfo)> {
        let (shard, info) =
            self.tensors.get(name).with_context(|| format!("the checkpoint has no tensor {name}"))?;
        Ok((&self.shards[*shard], info))
    }
}
