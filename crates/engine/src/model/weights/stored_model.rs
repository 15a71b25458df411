//! A checkpoint that has been checked against its `ModelSpec`, and is ready to load onto a backend.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use ibb_files::gguf::Gguf;
use ibb_files::hashed::HashedFiles;
use ibb_kernels::{Backend, Experts, HostWeights, Norm, Recurrence, RecurrentShape};

use super::checkpoint::CheckpointTensors;
use super::gguf::{GgufTensors, check_lengths};
use super::layers::{WeightTypes, Weights};
use super::loader::{MatrixInput, MoeVectors, NormSettings, RecurrentVectors, WeightSource};
use super::lora::Adapter;
use super::predicted::PredictedTensors;
use super::stats::{PLAIN_FORMAT, Tally, WeightStats};
use super::stored_matrix::StoredMatrix;
use super::tensors::{ExpertTensors, HEAD, RowSlice, Tensors, gate_first};
use crate::model::config::spec::ModelSpec;
use crate::model::forward::linear::{GatedLinear, Linear};

pub struct StoredModel {
    pub spec: ModelSpec,
    /// The bytes that the loaded weights take.
    pub weight_bytes: usize,
    /// The sizes of each layer of a model that is split. The first layer includes the embedding, and the last
    /// the head.
    pub(in crate::model) layers: Vec<LayerSizes>,
    pub(in crate::model) whole: Tally,
    pub(in crate::model) head: Tally,
    /// The share of the weights in each format, the largest first.
    pub formats: Vec<(&'static str, f64)>,
    /// The number format in which the model was trained, as far as its embedding shows.
    pub dtype: DType,
    /// The files whose digests a run records. Loading fails if one has changed.
    pub hashed: HashedFiles,
    pub(in crate::model) tensors: Box<dyn Tensors>,
}

pub(in crate::model) struct LayerSizes {
    pub all: Tally,
    pub dense: Tally,
    pub experts: Tally,
}

impl StoredModel {
    /// Checks every tensor's presence, shape and type, without reading any.
    pub fn open(spec: ModelSpec, paths: &[PathBuf], adapter: Option<Adapter>) -> Result<Self> {
        let files = CheckpointTensors::open(paths, &spec)?;
        let dtype = files.dtype(spec.names.embedding).unwrap_or(DType::BF16);
        Self::adapted(spec, Box::new(files), dtype, adapter)
    }

    pub fn open_gguf(mut spec: ModelSpec, gguf: &Arc<Gguf>, adapter: Option<Adapter>) -> Result<Self> {
        gguf.check_headers()?;
        check_lengths(gguf)?;
        let tensors = GgufTensors::new(gguf.clone(), &spec);
        tensors.apply_rope_factors(&mut spec)?;
        Self::adapted(spec, Box::new(tensors), DType::BF16, adapter)
    }

    /// Sizes a model whose weights need not be here, by its GGUF headers or else its config. It cannot be loaded.
    pub(in crate::model) fn outline(spec: ModelSpec, gguf: Option<&Arc<Gguf>>) -> Result<Self> {
        let tensors: Box<dyn Tensors> = match gguf {
            Some(gguf) => Box::new(GgufTensors::new(gguf.clone(), &spec)),
            None => Box::new(PredictedTensors::new(&spec.scheme.clone().unwrap_or_default())),
        };
        Self::new(spec, tensors, DType::BF16)
    }

    fn adapted(
        mut spec: ModelSpec,
        base: Box<dyn Tensors>,
        dtype: DType,
        adapter: Option<Adapter>,
    ) -> Result<Self> {
        // `transformers` too leaves a head of its own untied, whatever the config says.
        spec.tied_head &= !base.has(HEAD);
        let tensors = match adapter {
            Some(adapter) => Box::new(adapter.over(base, &mut spec)),
            None => base,
        };
        Self::new(spec, tensors, dtype)
    }

    pub(super) fn new(spec: ModelSpec, tensors: Box<dyn Tensors>, dtype: DType) -> Result<Self> {
        let sizes_of = |layer: usize| {
            let WeightStats { all, dense, experts, .. } =
                WeightStats::of(&spec, layer..layer + 1, &*tensors)?;
            Ok(LayerSizes { all, dense, experts })
        };
        let layers = 0..spec.layers.len();
        let WeightStats { all: whole, head, formats, .. } =
            WeightStats::of(&spec, layers.clone(), &*tensors)?;
        tensors.check_all_used(&spec)?;
        let formats = formats.sorted_by(|_, a, _, b| b.cmp(a));
        Ok(Self {
            formats: formats.map(|(format, count)| (format, count as f64 / whole.weights as f64)).collect(),
            layers: layers.map(sizes_of).collect::<Result<_>>()?,
            weight_bytes: whole.bytes,
            whole,
            head,
            spec,
            dtype,
            hashed: HashedFiles::default(),
            tensors,
        })
    }

    /// The narrow format that has the most weights, if any has some.
    pub fn narrow_format(&self) -> Option<&'static str> {
        self.formats.iter().map(|&(name, _)| name).find(|&name| name != PLAIN_FORMAT)
    }

    pub(in crate::model) fn load<B: Backend>(&self, backend: &B, layers: Range<usize>) -> Result<Weights<B>> {
        let mut loader = BackendSource { model: &self.spec, tensors: &*self.tensors, backend };
        self.hashed.while_unchanged(|| Weights::read(&self.spec, layers, &mut loader))
    }
}

struct BackendSource<'a, B> {
    model: &'a ModelSpec,
    tensors: &'a dyn Tensors,
    backend: &'a B,
}

impl<B: Backend> WeightTypes for B {
    type Table = B::Matrix;
    type Matrix = Linear<B>;
    type GatedMatrix = GatedLinear<B>;
    type Vector = B::Vector;
    type Norm = Norm<B>;
    type Recurrence = Recurrence<B>;
    type Experts = B::Moe;
}

impl<B: Backend> BackendSource<'_, B> {
    fn linear(&self, matrix: &StoredMatrix, parts: &[HostWeights]) -> Result<Linear<B>> {
        let upload = |[a, b]: [Tensor; 2]| anyhow::Ok([self.backend.matrix(&a)?, self.backend.matrix(&b)?]);
        Ok(Linear {
            parts: parts.iter().map(|part| part.load(self.backend)).collect::<Result<_>>()?,
            update: matrix.open_update()?.map(upload).transpose()?,
        })
    }
}

impl<B: Backend> WeightSource<B> for BackendSource<'_, B> {
    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.tensors.floats(name, shape)
    }

    fn embedding_table(&mut self, name: &str, rows: usize, width: usize) -> Result<B::Matrix> {
        let table = self.tensors.table(name, [rows, width])?.open_plain()?;
        let is_reordered = matches!(&table, HostWeights::Narrow(table) if table.input_order().is_some());
        ensure!(
            !is_reordered || name == HEAD,
            "tensor {name} has its columns in another order, which is not implemented"
        );
        table.load(self.backend)
    }

    fn matrix(&mut self, parts: &[RowSlice], matrix_input: MatrixInput) -> Result<Linear<B>> {
        let matrix = RowSlice::stack(parts, matrix_input, self.tensors)?;
        self.linear(&matrix, &matrix.open()?)
    }

    fn derived_matrix(
        &mut self,
        (part, inputs): (&RowSlice, usize),
        shape: [usize; 2],
        derive: &dyn Fn(&[f32]) -> Vec<f32>,
    ) -> Result<B::Matrix> {
        let stored = RowSlice::stack(std::slice::from_ref(part), (inputs, None), self.tensors)?;
        let mut values = vec![0.0; stored.rows() * inputs];
        stored.open_floats()?.read_f32(0, &mut values)?;
        self.backend.matrix(&Tensor::from_vec(derive(&values), &shape, &Device::Cpu)?)
    }

    fn gated_matrix(&mut self, parts: &[RowSlice], matrix_input: MatrixInput) -> Result<GatedLinear<B>> {
        if !self.model.activation.is_gated() {
            return self.matrix(parts, matrix_input).map(GatedLinear::Ungated);
        }
        let matrix = RowSlice::stack(parts, matrix_input, self.tensors)?;
        if matrix.is_plain()
            && let [both] = matrix.open()?.as_slice()
        {
            return both.load_gated(self.backend).map(GatedLinear::Fused);
        }
        let width = matrix.rows() as u32 / 2;
        let [gate, up] = [0, width].map(|first| {
            let half = matrix.take(&Vec::from_iter(first..first + width));
            self.linear(&half, &half.open()?)
        });
        Ok(GatedLinear::Apart([gate?, up?]))
    }

    fn vector(&mut self, values: &[f32]) -> Result<B::Vector> {
        self.backend.vector(&Tensor::new(values, &Device::Cpu)?)
    }

    fn norm(
        &mut self,
        weight: &[f32],
        NormSettings { width, epsilon, subtract_mean }: NormSettings,
    ) -> Result<Norm<B>> {
        Ok(Norm { weight: self.vector(weight)?, width, epsilon, subtract_mean })
    }

    fn recurrence(&mut self, shape: RecurrentShape, vectors: RecurrentVectors) -> Result<Recurrence<B>> {
        Ok(Recurrence {
            shape,
            conv_weights: self.vector(&vectors.conv_weights)?,
            conv_biases: self.vector(&vectors.conv_biases)?,
            decay_rates: self.vector(&vectors.decay_rates)?,
            decay_biases: self.vector(&vectors.decay_biases)?,
            skips: self.vector(&vectors.skips)?,
        })
    }

    fn experts(
        &mut self,
        tensors: &ExpertTensors,
        MoeVectors { scales, correction_bias, biases }: MoeVectors,
    ) -> Result<B::Moe> {
        let moe = tensors.moe;
        let [gate_up, down] = tensors.matrices(self.model, self.tensors)?;
        let expert = |index: usize| {
            let context = || format!("cannot load {}.{index}", tensors.module);
            Ok([gate_up[index].open_plain().with_context(context)?, down[index].open_plain()?])
        };
        let (up, down) = self.backend.expert_matrices(moe.count, self.model.activation, &expert)?;
        let by_expert = |values: Vec<f32>| Tensor::from_vec(values, (moe.count, ()), &Device::Cpu);
        let biases = biases.map(|[gate_up, down]| {
            let order = Tensor::new(gate_first(moe.width), &Device::Cpu)?;
            anyhow::Ok([by_expert(gate_up)?.index_select(&order, 1)?, by_expert(down)?])
        });
        self.backend.moe(Experts {
            up,
            groups: moe.groups,
            down,
            scales,
            correction_bias,
            biases: biases.transpose()?,
            top_k: moe.top_k,
            activation: self.model.activation,
        })
    }
}
