//! The decoder's tensors in a safetensors checkpoint, however it nests them and whatever it stores them as.

use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use candle_core::DType;

use super::formats::safetensors::{Wanted, code_names};
use super::shards::Safetensors;
use super::stored_matrix::StoredMatrix;
use super::tensors::{HEAD, StackSlice, Tensors};
use super::unused;
use crate::model::config::scheme::{Packer, Scheme};
use crate::model::config::spec::ModelSpec;

pub struct CheckpointTensors {
    files: Safetensors,
    /// The prefix of the decoder's tensors. Multimodal checkpoints nest the decoder, each in its own way.
    prefix: String,
    head: String,
    scheme: Arc<Scheme>,
}

impl CheckpointTensors {
    pub fn open(paths: &[PathBuf], model: &ModelSpec) -> Result<Self> {
        let files = Safetensors::open(paths)?;
        let embedding = model.names.embedding;
        let shortest = |tensor: &str| {
            let suffixes = code_names(tensor);
            let prefixes =
                files.names().filter_map(|name| suffixes.iter().find_map(|end| name.strip_suffix(end)));
            prefixes.min_by_key(|prefix| (prefix.len(), *prefix))
        };
        let prefix =
            shortest(embedding).with_context(|| format!("the checkpoint has no tensor {embedding}"))?;
        // The head is beside the decoder or above it. Another part of the model may have a head too.
        let outer = shortest(HEAD).filter(|outer| prefix.starts_with(outer)).unwrap_or_default();
        Ok(Self {
            prefix: prefix.to_owned(),
            head: format!("{outer}{HEAD}"),
            scheme: model.scheme.clone().unwrap_or_default(),
            files,
        })
    }

    /// The format of a tensor, if it is one of plain floats.
    pub fn dtype(&self, name: &str) -> Option<DType> {
        self.files.dtype(&self.full_name(name)).ok()
    }

    fn full_name(&self, name: &str) -> String {
        if name == HEAD { self.head.clone() } else { format!("{}{name}", self.prefix) }
    }

    /// GPTQ's packers give every matrix a bias, which is zeros where the model has none.
    fn is_spare_bias(&self, name: &str) -> Result<bool> {
        let has_codes = |module: &str| self.files.shape(&format!("{module}.qweight")).is_some();
        if !matches!(self.scheme.packer, Packer::Gptq { .. })
            || !name.strip_suffix(".bias").is_some_and(has_codes)
        {
            return Ok(false);
        }
        Ok(self.files.tensor(name)?.floats()?.iter().all(|&value| value == 0.0))
    }
}

impl Tensors for CheckpointTensors {
    fn has(&self, name: &str) -> bool {
        code_names(&self.full_name(name)).iter().any(|name| self.files.shape(name).is_some())
    }

    fn is_transposed_stack(&self, name: &str, [outputs, inputs]: [usize; 2]) -> bool {
        let stored = self.files.shape(&self.full_name(name));
        outputs != inputs && stored.is_some_and(|stored| stored.get(1..) == Some(&[inputs, outputs]))
    }

    fn check(&self, name: &str, expected: &[usize]) -> Result<()> {
        let name = self.full_name(name);
        self.files.dtype(&name)?;
        let shape = self.files.claim(&name).map(|(_, shape)| shape).unwrap_or_default();
        ensure!(shape == expected, "tensor {name} has shape {shape:?}, but config.json implies {expected:?}");
        Ok(())
    }

    fn floats(&self, name: &str, _: &[usize]) -> Result<Vec<f32>> {
        self.files.tensor(&self.full_name(name))?.floats()
    }

    fn matrix(&self, name: &str, shape: [usize; 2], slice: Option<StackSlice>) -> Result<StoredMatrix<'_>> {
        let wanted = Wanted {
            files: &self.files,
            scheme: &self.scheme,
            name: self.full_name(name),
            shape,
            slice: slice.map(|slice| (slice.index, slice.count)),
            is_transposed: slice.is_some_and(|slice| slice.is_transposed),
        };
        if let Some(quantised) = wanted.find()? {
            return Ok(quantised);
        }
        self.check(name, &StackSlice::stored_shape(slice, shape))?;
        Ok(StoredMatrix::floats(shape, move || self.files.tensor(&wanted.name)?.matrix(slice)))
    }

    fn check_all_used(&self, model: &ModelSpec) -> Result<()> {
        let mut left = Vec::new();
        for name in self.files.unclaimed() {
            if !self.is_spare_bias(name)? {
                left.push(name);
            }
        }
        unused::check(&left, &self.prefix, model)
    }
}
