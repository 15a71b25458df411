//! The tensors of a GGUF model, under its own names.

use std::collections::HashSet;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use candle_core::DType;
use ibb_files::gguf::{Gguf, TensorInfo};
use parking_lot::Mutex;

use crate::model::weights::file_tensor::{FileRange, FileTensor};
use crate::model::weights::formats::ggml::{BlockMatrix, BlockType};
use crate::model::weights::stored_matrix::StoredMatrix;

/// The names of the types that are not read, by their numbers.
const OTHER_TYPES: [(u32, &str); 13] = [
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (20, "IQ4_NL"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (23, "IQ4_XS"),
    (29, "IQ1_M"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (43, "F8_E4M3"),
];

#[derive(Clone, Copy)]
enum Kind {
    Floats(DType),
    Blocks(BlockType),
}

impl Kind {
    fn of(name: &str, TensorInfo { shape, ggml_type, .. }: &TensorInfo) -> Result<Self> {
        Ok(match (ggml_type, BlockType::numbered(*ggml_type)) {
            (0, _) => Self::Floats(DType::F32),
            (1, _) => Self::Floats(DType::F16),
            (30, _) => Self::Floats(DType::BF16),
            (_, Some(kind)) => {
                let is_whole = shape.last().is_some_and(|inputs| inputs.is_multiple_of(kind.block_values()));
                ensure!(is_whole, "tensor {name} has shape {shape:?}, which is not whole blocks");
                Self::Blocks(kind)
            }
            (number, None) => {
                let known = OTHER_TYPES.iter().find(|(other, _)| other == number);
                bail!(
                    "tensor {name} is stored as {}, which is not read; choose a file in k-quants (such as Q4_K_M), Q8_0, Q4_0 or MXFP4",
                    known.map_or(format!("type {number}"), |(_, name)| (*name).to_owned())
                )
            }
        })
    }

    fn bytes(self, values: usize) -> usize {
        match self {
            Self::Floats(dtype) => values * dtype.size_in_bytes(),
            Self::Blocks(kind) => kind.bytes(values),
        }
    }
}

/// Refuses a model that has a tensor in a format that is not read.
pub fn check_types(model: &Gguf) -> Result<()> {
    model.tensors.iter().try_for_each(|(name, (_, info))| Kind::of(name, info).map(drop))
}

/// Fails if a part ends before one of its tensors does.
pub fn check_lengths(model: &Gguf) -> Result<()> {
    let lengths =
        model.parts.iter().map(|part| Ok(part.path.metadata()?.len())).collect::<Result<Vec<_>>>()?;
    for (name, (part, info)) in &model.tensors {
        let bytes = Kind::of(name, info)?.bytes(info.shape.iter().product());
        let end = model.parts[*part].data_start.saturating_add(info.offset).saturating_add(bytes as u64);
        ensure!(
            end <= lengths[*part],
            "{} is not a whole GGUF file: it ends before its tensor {name} does; download or copy it again",
            model.parts[*part].path.display()
        );
    }
    Ok(())
}

pub struct GgufFile {
    pub model: Arc<Gguf>,
    used: Mutex<HashSet<String>>,
}

impl GgufFile {
    pub fn new(model: Arc<Gguf>) -> Self {
        Self { model, used: Mutex::default() }
    }

    pub fn shape(&self, name: &str) -> Option<&[usize]> {
        self.model.tensors.get(name).map(|(_, info)| info.shape.as_slice())
    }

    pub fn unused(&self) -> Vec<&str> {
        let used = self.used.lock();
        self.model.tensors.keys().filter(|name| !used.contains(*name)).map(String::as_str).collect()
    }

    /// Finds a tensor, or one expert's slice of it, as a matrix with rows of `inputs` values. Axes of length one
    /// may be missing.
    pub fn matrix(&self, name: &str, expert: Option<usize>, inputs: usize) -> Result<StoredMatrix<'_>> {
        let (part, info) =
            self.model.tensors.get(name).with_context(|| format!("the file has no tensor {name}"))?;
        let kind = Kind::of(name, info)?;
        let count = expert.map_or(1, |_| info.shape.first().copied().unwrap_or(0));
        let index = expert.unwrap_or(0);
        ensure!(
            info.shape.last() == Some(&inputs) && index < count && (expert.is_none() || info.shape.len() > 1),
            "tensor {name} has shape {:?}, but the file's keys imply rows of {inputs}",
            info.shape
        );
        self.used.lock().insert(name.to_owned());
        let shape = [info.shape.iter().product::<usize>() / count / inputs, inputs];
        let part = &self.model.parts[*part];
        let start = part.data_start.saturating_add(info.offset);
        let range = move || {
            anyhow::Ok(FileRange::open(&part.path, start)?.skip(index * kind.bytes(shape[0] * inputs)))
        };
        Ok(match kind {
            Kind::Floats(dtype) => {
                StoredMatrix::floats(shape, move || Ok(Box::new(FileTensor::new(range()?, dtype, &shape))))
            }
            Kind::Blocks(kind) => StoredMatrix::narrow(shape[0], kind.format(inputs), move || {
                Ok(Box::new(BlockMatrix { blocks: range()?, kind, shape }))
            }),
        })
    }
}
