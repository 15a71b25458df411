//! A checkpoint that has been checked against its description, and its way onto a backend.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use ibb_kernels::{Backend, Checkpoint, Experts, Norm};

use super::description::Description;
use super::weights::{EMBEDDING, ExpertTensors, HEAD, Parts, Source, Weights};

/// Backends keep matrices in bf16.
const WEIGHT_BYTES: usize = 2;

pub struct StoredModel {
    pub description: Description,
    /// Memory that the loaded weights take.
    pub weight_bytes: usize,
    /// The number format of the checkpoint.
    pub dtype: DType,
    tensors: Tensors,
}

struct Tensors {
    checkpoint: Checkpoint,
    /// Multimodal checkpoints nest the decoder, each in its own way.
    prefix: String,
}

impl Tensors {
    fn full_name(&self, name: &str) -> String {
        if name == HEAD { name.to_owned() } else { format!("{}{name}", self.prefix) }
    }

    fn load(&self, name: &str) -> Result<Tensor> {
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
        let tensors = Tensors { checkpoint, prefix };
        let mut survey = Survey { tensors: &tensors, values: 0 };
        Weights::read(&description, &mut survey)?;
        let dtype = tensors.checkpoint.dtype(&tensors.full_name(EMBEDDING))?;
        Ok(Self { description, weight_bytes: survey.values * WEIGHT_BYTES, dtype, tensors })
    }

    pub(super) fn load<B: Backend>(&self, backend: &B) -> Result<Weights<B>> {
        Weights::read(&self.description, &mut Loader { model: self, backend })
    }
}

struct Survey<'a> {
    tensors: &'a Tensors,
    values: usize,
}

struct Nothing;

impl Parts for Nothing {
    type Matrix = ();
    type GatedMatrix = ();
    type Norm = ();
    type Experts = ();
}

impl Survey<'_> {
    fn expect(&mut self, name: &str, expected: &[usize]) -> Result<()> {
        let name = self.tensors.full_name(name);
        self.tensors.checkpoint.dtype(&name)?;
        let shape = self.tensors.checkpoint.shape(&name).unwrap_or_default();
        ensure!(shape == expected, "tensor {name} has shape {shape:?}, but config.json implies {expected:?}");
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
    type Experts = Experts<B>;
}

impl<B: Backend> Loader<'_, B> {
    fn floats(&self, name: &str) -> Result<Tensor> {
        Ok(self.model.tensors.load(name)?.to_dtype(DType::F32)?)
    }

    fn stack(&self, parts: &[(String, usize)]) -> Result<Tensor> {
        let parts =
            parts.iter().map(|(name, _)| self.model.tensors.load(name)).collect::<Result<Vec<_>>>()?;
        Ok(Tensor::cat(&parts, 0)?)
    }

    fn unstack<M>(&self, name: &str, pack: fn(&B, &Tensor) -> Result<M>) -> Result<Vec<M>> {
        let stack = self.model.tensors.load(name)?;
        (0..stack.dim(0)?).map(|index| pack(self.backend, &stack.get(index)?)).collect()
    }
}

impl<B: Backend> Source<B> for Loader<'_, B> {
    fn matrix(&mut self, parts: &[(String, usize)], _inputs: usize) -> Result<B::Matrix> {
        self.backend.matrix(&self.stack(parts)?)
    }

    fn gated_matrix(&mut self, parts: &[(String, usize)], _inputs: usize) -> Result<B::GatedMatrix> {
        self.backend.gated_matrix(&self.stack(parts)?)
    }

    fn norm(&mut self, name: Option<&str>, width: usize, factor: f32) -> Result<Norm<B>> {
        let weight = match name {
            Some(name) => self.floats(name)?,
            None => Tensor::ones(width, DType::F32, &Device::Cpu)?,
        };
        let weight = self.backend.vector(&(weight * f64::from(factor))?)?;
        Ok(Norm { weight, width, epsilon: self.model.description.norm_epsilon })
    }

    fn experts(&mut self, tensors: &ExpertTensors) -> Result<Experts<B>> {
        Ok(Experts {
            gate_up: self.unstack(&tensors.gate_up.0, B::gated_matrix)?,
            down: self.unstack(&tensors.down.0, B::matrix)?,
            scales: self.floats(&tensors.scales.0)?.to_vec1()?,
            chosen: tensors.chosen,
            activation: self.model.description.activation,
        })
    }

    fn scalar(&mut self, name: &str) -> Result<f32> {
        Ok(self.floats(name)?.squeeze(0)?.to_scalar()?)
    }
}
