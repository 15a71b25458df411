//! A checkpoint that has been checked against its description, and its way onto a backend.

use std::ops::Range;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use ibb_kernels::{Backend, Checkpoint, Experts, Norm};

use super::description::Description;
use super::weights::{EMBEDDING, ExpertTensors, HEAD, Nothing, Parts, Source, Weights};

/// Backends keep matrices in bf16.
const WEIGHT_BYTES: usize = 2;

pub struct StoredModel {
    pub description: Description,
    /// Memory that the loaded weights take.
    pub weight_bytes: usize,
    /// The same for each layer of a model that is split; the first has the embedding, the last the head.
    pub layer_bytes: Vec<usize>,
    /// The number format of the checkpoint.
    pub dtype: DType,
    tensors: Box<dyn Tensors>,
}

/// Gives one tensor at a time, so that loading never holds a whole model on the host.
pub(super) trait Tensors: Send + Sync {
    fn check(&self, name: &str, shape: &[usize]) -> Result<()>;
    fn load(&self, name: &str, shape: &[usize]) -> Result<Tensor>;
}

struct Files {
    checkpoint: Checkpoint,
    /// Multimodal checkpoints nest the decoder, each in its own way.
    prefix: String,
}

impl Files {
    fn full_name(&self, name: &str) -> String {
        if name == HEAD { name.to_owned() } else { format!("{}{name}", self.prefix) }
    }
}

impl Tensors for Files {
    fn check(&self, name: &str, expected: &[usize]) -> Result<()> {
        let name = self.full_name(name);
        self.checkpoint.dtype(&name)?;
        let shape = self.checkpoint.shape(&name).unwrap_or_default();
        ensure!(shape == expected, "tensor {name} has shape {shape:?}, but config.json implies {expected:?}");
        Ok(())
    }

    fn load(&self, name: &str, _: &[usize]) -> Result<Tensor> {
        self.checkpoint.load(&self.full_name(name))
    }
}

impl StoredModel {
    /// Checks every tensor's presence, shape and type, without reading any.
    pub fn open(description: Description, files: &[PathBuf]) -> Result<Self> {
        let checkpoint = Checkpoint::open(files)?;
        let prefix = checkpoint
            .names()
            .filter_map(|name| name.strip_suffix(EMBEDDING))
            .min_by_key(|prefix| (prefix.len(), *prefix));
        let prefix = prefix.with_context(|| format!("the checkpoint has no tensor {EMBEDDING}"))?.to_owned();
        let files = Files { checkpoint, prefix };
        let dtype = files.checkpoint.dtype(&files.full_name(EMBEDDING))?;
        Self::new(description, Box::new(files), dtype)
    }

    pub(super) fn new(description: Description, tensors: Box<dyn Tensors>, dtype: DType) -> Result<Self> {
        let bytes_of = |layers: Range<usize>| {
            let mut survey = Survey { tensors: &*tensors, values: 0 };
            Weights::read(&description, layers, &mut survey).map(|_| survey.values * WEIGHT_BYTES)
        };
        let layers = 0..description.layers.len();
        let weight_bytes = bytes_of(layers.clone())?;
        let layer_bytes = layers.map(|layer| bytes_of(layer..layer + 1)).collect::<Result<_>>()?;
        Ok(Self { description, weight_bytes, layer_bytes, dtype, tensors })
    }

    pub(super) fn load<B: Backend>(&self, backend: &B, layers: Range<usize>) -> Result<Weights<B>> {
        Weights::read(&self.description, layers, &mut Loader { model: self, backend })
    }
}

struct Survey<'a> {
    tensors: &'a dyn Tensors,
    values: usize,
}

impl Survey<'_> {
    fn expect(&mut self, name: &str, shape: &[usize]) -> Result<()> {
        self.tensors.check(name, shape)?;
        self.values += shape.iter().product::<usize>();
        Ok(())
    }
}

impl Source<Nothing> for Survey<'_> {
    fn matrix(&mut self, parts: &[(String, usize)], inputs: usize) -> Result<()> {
        parts.iter().try_for_each(|(name, rows)| self.expect(name, &[*rows, inputs]))
    }

    fn gated_matrix(&mut self, parts: &[(String, usize)], inputs: usize) -> Result<()> {
        self.matrix(parts, inputs)
    }

    fn norm(&mut self, name: Option<&str>, width: usize, _factor: f32) -> Result<()> {
        name.map_or(Ok(()), |name| self.expect(name, &[width]))
    }

    fn experts(&mut self, ExpertTensors { gate_up, down, scales, .. }: &ExpertTensors) -> Result<()> {
        self.expect(&gate_up.0, &gate_up.1)?;
        self.expect(&down.0, &down.1)?;
        self.expect(&scales.0, &scales.1)
    }

    fn scalar(&mut self, name: &str) -> Result<f32> {
        self.expect(name, &[1]).map(|()| 1.0)
    }
}

struct Loader<'a, B> {
    model: &'a StoredModel,
    backend: &'a B,
}

impl<B: Backend> Parts for B {
    type Matrix = B::Matrix;
    type GatedMatrix = B::GatedMatrix;
    type Norm = Norm<B>;
    type Experts = B::Mixture;
}

impl<B: Backend> Loader<'_, B> {
    fn floats(&self, name: &str, width: usize) -> Result<Tensor> {
        Ok(self.model.tensors.load(name, &[width])?.to_dtype(DType::F32)?)
    }

    fn stack(&self, parts: &[(String, usize)], inputs: usize) -> Result<Tensor> {
        let parts = parts.iter().map(|(name, rows)| self.model.tensors.load(name, &[*rows, inputs]));
        Ok(Tensor::cat(&parts.collect::<Result<Vec<_>>>()?, 0)?)
    }

    fn unstack<M>(
        &self,
        (name, shape): &(String, [usize; 3]),
        pack: fn(&B, &Tensor) -> Result<M>,
    ) -> Result<Vec<M>> {
        let stack = self.model.tensors.load(name, shape)?;
        (0..stack.dim(0)?).map(|index| pack(self.backend, &stack.get(index)?)).collect()
    }
}

impl<B: Backend> Source<B> for Loader<'_, B> {
    fn matrix(&mut self, parts: &[(String, usize)], inputs: usize) -> Result<B::Matrix> {
        self.backend.matrix(&self.stack(parts, inputs)?)
    }

    fn gated_matrix(&mut self, parts: &[(String, usize)], inputs: usize) -> Result<B::GatedMatrix> {
        self.backend.gated_matrix(&self.stack(parts, inputs)?)
    }

    fn norm(&mut self, name: Option<&str>, width: usize, factor: f32) -> Result<Norm<B>> {
        let weight = match name {
            Some(name) => self.floats(name, width)?,
            None => Tensor::ones(width, DType::F32, &Device::Cpu)?,
        };
        let weight = self.backend.vector(&(weight * f64::from(factor))?)?;
        Ok(Norm { weight, width, epsilon: self.model.description.norm_epsilon })
    }

    fn experts(&mut self, tensors: &ExpertTensors) -> Result<B::Mixture> {
        self.backend.mixture(Experts {
            gate_up: self.unstack(&tensors.gate_up, B::gated_matrix)?,
            down: self.unstack(&tensors.down, B::matrix)?,
            scales: self.floats(&tensors.scales.0, tensors.scales.1[0])?.to_vec1()?,
            chosen: tensors.chosen,
            activation: self.model.description.activation,
        })
    }

    fn scalar(&mut self, name: &str) -> Result<f32> {
        Ok(self.floats(name, 1)?.squeeze(0)?.to_scalar()?)
    }
}
