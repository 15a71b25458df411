//! Names the tensors that a `ModelSpec` needs, with their shapes. The same traversal checks a checkpoint
//! before a run starts, and loads it.

mod attention;
mod feed_forward;
mod latent;
mod recurrent;

use std::ops::Range;

use anyhow::Result;
use ibb_kernels::RecurrentShape;

use super::layers::{InputGate, LayerInputs, LayerWeights, MixerWeights, WeightTypes, Weights};
use super::tensors::{ExpertTensors, HEAD, RowSlice};
use crate::model::Quantisation;
use crate::model::config::spec::{Block, Layer, Mixer, ModelSpec, NormKind};

/// A matrix's number of inputs, and the format that `--quantize` gives it.
pub type MatrixInput = (usize, Option<Quantisation>);

pub trait WeightSource<P: WeightTypes> {
    /// Reads a small tensor as a flat list.
    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>>;
    /// Loads an embedding table, whose rows may be looked up.
    fn embedding_table(&mut self, name: &str, rows: usize, width: usize) -> Result<P::Table>;
    fn matrix(&mut self, parts: &[RowSlice], matrix_input: MatrixInput) -> Result<P::Matrix>;
    /// Loads a bf16 matrix of `shape`, whose values are worked out from those of a stored one with so many inputs.
    fn derived_matrix(
        &mut self,
        stored: (&RowSlice, usize),
        shape: [usize; 2],
        derive: &dyn Fn(&[f32]) -> Vec<f32>,
    ) -> Result<P::Table>;
    /// Loads a gate's rows, if the model's activation has one, and then an up projection's as one matrix.
    fn gated_matrix(&mut self, parts: &[RowSlice], matrix_input: MatrixInput) -> Result<P::GatedMatrix>;
    fn vector(&mut self, values: &[f32]) -> Result<P::Vector>;
    fn norm(&mut self, weight: &[f32], settings: NormSettings) -> Result<P::Norm>;
    fn recurrence(&mut self, shape: RecurrentShape, vectors: RecurrentVectors) -> Result<P::Recurrence>;
    fn experts(&mut self, tensors: &ExpertTensors, vectors: MoeVectors) -> Result<P::Experts>;
}

/// The rest of an [`ibb_kernels::Norm`].
pub struct NormSettings {
    pub width: usize,
    pub epsilon: f32,
    pub subtract_mean: bool,
}

impl NormSettings {
    fn rms(model: &ModelSpec, width: usize) -> Self {
        Self { width, epsilon: model.norm_epsilon, subtract_mean: false }
    }
}

/// The small tensors of an [`ibb_kernels::Recurrence`].
pub struct RecurrentVectors {
    pub conv_weights: Vec<f32>,
    pub conv_biases: Vec<f32>,
    pub decay_rates: Vec<f32>,
    pub decay_biases: Vec<f32>,
    pub skips: Vec<f32>,
}

/// The small tensors of [`ibb_kernels::Experts`].
pub struct MoeVectors {
    pub scales: Vec<f32>,
    pub correction_bias: Option<Vec<f32>>,
    /// The biases of the gate and up projections and of the down projections, in the checkpoint's layout.
    pub biases: Option<[Vec<f32>; 2]>,
}

impl ModelSpec {
    pub(in crate::model) fn matrix_input(&self, inputs: usize) -> MatrixInput {
        (inputs, self.quantisation.and_then(|format| format.for_rows_of(inputs)))
    }
}

impl<P: WeightTypes> Weights<P> {
    pub fn read(model: &ModelSpec, layers: Range<usize>, source: &mut dyn WeightSource<P>) -> Result<Self> {
        let is_first = layers.start == 0;
        let is_last = layers.end == model.layers.len();
        let mut loader = WeightLoader { model, source, scope: String::new() };
        let layer_inputs = model.per_layer_input.filter(|_| is_first).map(|width| -> Result<_> {
            let all_layers = width * model.layers.len();
            Ok(LayerInputs {
                embedding: loader.source.embedding_table(
                    "embed_tokens_per_layer.weight",
                    model.vocabulary,
                    all_layers,
                )?,
                projection: loader.unquantised_linear("per_layer_model_projection", all_layers)?,
                norm: loader.norm("per_layer_projection_norm", width)?,
            })
        });
        let mut embedding_table =
            |name: &str| loader.source.embedding_table(name, model.vocabulary, model.hidden);
        let head = if model.tied_head { (!is_first).then_some(model.names.embedding) } else { Some(HEAD) };
        Ok(Self {
            layer_inputs: layer_inputs.transpose()?,
            embedding: is_first.then(|| embedding_table(model.names.embedding)).transpose()?,
            head: head.filter(|_| is_last).map(embedding_table).transpose()?,
            final_norm: is_last.then(|| loader.final_norm()).transpose()?,
            layers: layers.map(|index| loader.layer(index, &model.layers[index])).collect::<Result<_>>()?,
            embedding_norm: (is_first && model.embedding_norm)
                .then(|| loader.weightless_norm(model.hidden))
                .transpose()?,
        })
    }
}

struct WeightLoader<'a, P> {
    model: &'a ModelSpec,
    source: &'a mut dyn WeightSource<P>,
    scope: String,
}

fn reordered(values: Vec<f32>, order: Option<&Vec<u32>>) -> Vec<f32> {
    order.map(|order| order.iter().map(|&index| values[index as usize]).collect()).unwrap_or(values)
}

impl<P: WeightTypes> WeightLoader<'_, P> {
    fn part(&self, module: &str, rows: usize) -> RowSlice {
        RowSlice { module: format!("{}{module}", self.scope), rows, taken: None }
    }

    fn floats(&mut self, tensor: &str, shape: &[usize]) -> Result<Vec<f32>> {
        self.source.floats(&format!("{}{tensor}", self.scope), shape)
    }

    fn linear(&mut self, module: &str, outputs: usize, inputs: usize) -> Result<P::Matrix> {
        self.source.matrix(&[self.part(module, outputs)], self.model.matrix_input(inputs))
    }

    /// Loads a matrix that reads the residual and that `--quantize` leaves alone.
    fn unquantised_linear(&mut self, module: &str, outputs: usize) -> Result<P::Matrix> {
        self.source.matrix(&[self.part(module, outputs)], (self.model.hidden, None))
    }

    fn bias(&mut self, parts: &[RowSlice], factor: f32) -> Result<P::Vector> {
        let mut values = Vec::new();
        for RowSlice { module, rows, taken } in parts {
            values
                .extend(reordered(self.source.floats(&format!("{module}.bias"), &[*rows])?, taken.as_ref()));
        }
        values.iter_mut().for_each(|value| *value *= factor);
        self.source.vector(&values)
    }

    fn norm_of(&mut self, mut weight: Vec<f32>, kind: NormKind, epsilon: f32) -> Result<P::Norm> {
        if kind == NormKind::RmsPlusOne {
            weight.iter_mut().for_each(|weight| *weight += 1.0);
        }
        self.source.norm(
            &weight,
            NormSettings { width: weight.len(), epsilon, subtract_mean: kind == NormKind::LayerNorm },
        )
    }

    fn norm_weight(&mut self, module: &str, width: usize) -> Result<Vec<f32>> {
        self.floats(&format!("{module}.weight"), &[width])
    }

    fn norm(&mut self, module: &str, width: usize) -> Result<P::Norm> {
        let weight = self.norm_weight(module, width)?;
        self.norm_of(weight, self.model.norm, self.model.norm_epsilon)
    }

    fn weightless_norm(&mut self, width: usize) -> Result<P::Norm> {
        self.norm_of(vec![1.0; width], NormKind::Rms, self.model.norm_epsilon)
    }

    fn final_norm(&mut self) -> Result<P::Norm> {
        let ModelSpec { hidden, norm, final_norm, norm_epsilon, names, .. } = *self.model;
        let weight = self.norm_weight(names.final_norm, hidden)?;
        self.norm_of(weight, final_norm.unwrap_or(norm), norm_epsilon)
    }

    /// The norm after a branch, which only a sandwiched block has.
    fn norm_after(&mut self, module: &str) -> Result<Option<P::Norm>> {
        let ModelSpec { hidden, block, norm, norm_epsilon, after_branch_epsilon, .. } = *self.model;
        let weight = (block == Block::Sandwiched).then(|| self.norm_weight(module, hidden)).transpose()?;
        weight
            .map(|weight| self.norm_of(weight, norm, after_branch_epsilon.unwrap_or(norm_epsilon)))
            .transpose()
    }

    fn layer(&mut self, index: usize, layer: &Layer) -> Result<LayerWeights<P>> {
        let index = self.model.stored_layers_before(index);
        self.scope = format!("layers.{index}.");
        let ModelSpec { hidden, block, names, layer_scalars, branch_scale, ref attention, .. } = *self.model;
        let (before_mixer, before_mlp) = match block {
            Block::Sequential => ("input_layernorm", Some("post_attention_layernorm")),
            Block::Sandwiched => ("input_layernorm", Some("pre_feedforward_layernorm")),
            Block::Parallel => ("input_layernorm", None),
            Block::BranchLayers => ("norm", layer.mlp.map(|_| "norm")),
        };
        let (mixer, out, width) = match &layer.mixer {
            Mixer::Attention(own) => (
                MixerWeights::Attention(self.attention(own)?),
                names.attention_out.to_owned(),
                own.heads.query_width(),
            ),
            Mixer::Latent(own) => (
                MixerWeights::Latent(self.latent(own)?),
                names.attention_out.to_owned(),
                own.heads * own.value_size,
            ),
            Mixer::Recurrent(shape) => (
                MixerWeights::Recurrent(self.recurrent(*shape)?),
                format!("{}.out_proj", names.recurrent),
                shape.value_width(),
            ),
        };
        let before_mixer = self.norm(before_mixer, hidden)?;
        let mixer_out = self.linear(&out, hidden, width)?;
        let mixer_bias =
            attention.output_bias.then(|| self.bias(&[self.part(&out, hidden)], branch_scale)).transpose()?;
        if block == Block::BranchLayers {
            self.scope = format!("layers.{}.", index + 1);
        }
        Ok(LayerWeights {
            before_mixer,
            mixer,
            mixer_out,
            mixer_bias,
            after_mixer: self.norm_after("post_attention_layernorm")?,
            before_mlp: before_mlp.map(|module| self.norm(module, hidden)).transpose()?,
            mlp: layer.mlp.map(|mlp| self.mlp(mlp)).transpose()?,
            moe: layer.experts.map(|moe| self.moe(moe)).transpose()?,
            after_mlp: self.norm_after("post_feedforward_layernorm")?,
            input_gate: self.model.per_layer_input.map(|width| self.input_gate(width)).transpose()?,
            scalar: layer_scalars.then(|| self.floats("layer_scalar", &[1])).transpose()?.map(|one| one[0]),
        })
    }

    fn input_gate(&mut self, width: usize) -> Result<InputGate<P>> {
        let hidden = self.model.hidden;
        Ok(InputGate {
            gate: self.linear("per_layer_input_gate", width, hidden)?,
            projection: self.linear("per_layer_projection", hidden, width)?,
            norm: self.norm("post_per_layer_input_norm", hidden)?,
        })
    }
}
