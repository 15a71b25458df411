//! Names the tensors that a `ModelSpec` needs, with their shapes. The same traversal checks a checkpoint
//! before a run starts, and loads it.

use std::ops::Range;

use anyhow::Result;
use ibb_kernels::DeltaNetShape;

use super::layers::{
    AttentionWeights, DeltaWeights, InputGate, LayerInputs, LayerWeights, MixerWeights, MlpWeights, MoeNorms,
    MoeWeights, WeightTypes, Weights,
};
use super::tensors::{ExpertTensors, HEAD, RowSlice};
use crate::model::Quantisation;
use crate::model::config::spec::{
    Block, KvSource, Layer, Mixer, Mlp, MlpLayout, ModelSpec, Moe, MoeKind, NormKind, SelfAttention,
};

/// A matrix's number of inputs, and the format that `--quantize` gives it.
pub type MatrixInput = (usize, Option<Quantisation>);

pub trait WeightSource<P: WeightTypes> {
    /// Reads a small tensor as a flat list.
    fn floats(&mut self, name: &str, shape: &[usize]) -> Result<Vec<f32>>;
    /// Loads an embedding table, whose rows may be looked up.
    fn embedding_table(&mut self, name: &str, rows: usize, width: usize) -> Result<P::Table>;
    fn matrix(&mut self, parts: &[RowSlice], matrix_input: MatrixInput) -> Result<P::Matrix>;
    /// Loads a gate's rows and then an up projection's as one matrix.
    fn gated_matrix(&mut self, parts: &[RowSlice], matrix_input: MatrixInput) -> Result<P::GatedMatrix>;
    fn vector(&mut self, values: &[f32]) -> Result<P::Vector>;
    fn norm(&mut self, weight: &[f32], subtract_mean: bool) -> Result<P::Norm>;
    /// Builds a gated delta net from its convolution weights, its decay rates and their biases.
    fn delta(&mut self, shape: DeltaNetShape, vectors: [&[f32]; 3]) -> Result<P::Delta>;
    fn experts(&mut self, tensors: &ExpertTensors, vectors: MoeVectors) -> Result<P::Experts>;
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
            final_norm: loader.norm_if(is_last, "norm")?,
            layers: layers.map(|index| loader.layer(index, &model.layers[index])).collect::<Result<_>>()?,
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

    fn norm_in_order(&mut self, module: &str, width: usize, order: Option<&Vec<u32>>) -> Result<P::Norm> {
        let mut weight = reordered(self.floats(&format!("{module}.weight"), &[width])?, order);
        if self.model.norm == NormKind::RmsPlusOne {
            weight.iter_mut().for_each(|weight| *weight += 1.0);
        }
        self.source.norm(&weight, self.model.norm == NormKind::LayerNorm)
    }

    fn norm(&mut self, module: &str, width: usize) -> Result<P::Norm> {
        self.norm_in_order(module, width, None)
    }

    fn norm_if(&mut self, present: bool, module: &str) -> Result<Option<P::Norm>> {
        present.then(|| self.norm(module, self.model.hidden)).transpose()
    }

    fn layer(&mut self, index: usize, layer: &Layer) -> Result<LayerWeights<P>> {
        self.scope = format!("layers.{index}.");
        let ModelSpec { hidden, block, names, layer_scalars, branch_scale, .. } = *self.model;
        let is_sandwiched = block == Block::Sandwiched;
        let before_mlp = if is_sandwiched { "pre_feedforward_layernorm" } else { "post_attention_layernorm" };
        let (mixer, out, width) = match &layer.mixer {
            Mixer::Attention(attention) => (
                MixerWeights::Attention(self.attention(attention)?),
                names.attention_out,
                attention.heads.query_width(),
            ),
            Mixer::Delta(shape) => {
                (MixerWeights::Delta(self.delta(*shape)?), "linear_attn.out_proj", shape.value_width())
            }
        };
        Ok(LayerWeights {
            before_mixer: self.norm("input_layernorm", hidden)?,
            mixer,
            mixer_out: self.linear(out, hidden, width)?,
            mixer_bias: self
                .model
                .attention
                .output_bias
                .then(|| self.bias(&[self.part(out, hidden)], branch_scale))
                .transpose()?,
            after_mixer: self.norm_if(is_sandwiched, "post_attention_layernorm")?,
            before_mlp: self.norm_if(block != Block::Parallel, before_mlp)?,
            mlp: layer.mlp.map(|mlp| self.mlp(mlp)).transpose()?,
            moe: layer.experts.map(|moe| self.moe(moe)).transpose()?,
            after_mlp: self.norm_if(is_sandwiched, "post_feedforward_layernorm")?,
            input_gate: self.model.per_layer_input.map(|width| self.input_gate(width)).transpose()?,
            scalar: layer_scalars.then(|| self.floats("layer_scalar", &[1])).transpose()?.map(|one| one[0]),
        })
    }

    /// The rows of the queries, keys and values, and then those of the output's gate.
    fn head_parts(
        &self,
        &SelfAttention { heads, source, .. }: &SelfAttention,
    ) -> (Vec<RowSlice>, Option<RowSlice>) {
        let style = &self.model.attention;
        let size = heads.size;
        let (order, plain): (_, Vec<u32>) = (style.head_order.as_ref(), (0..size as u32).collect());
        // This lists the rows of `count` heads that start `step` rows apart.
        let rows = |start: usize, count: usize, step: usize, order: Option<&Vec<u32>>| {
            let head = |head: usize| {
                order
                    .unwrap_or(&plain)
                    .iter()
                    .map(move |column| (start + head * step) as u32 + column)
                    .collect::<Vec<_>>()
            };
            (0..count).flat_map(head).collect::<Vec<_>>()
        };
        let taking = |module: &str, stored: usize, taken: Vec<u32>| RowSlice {
            taken: (!taken.iter().copied().eq(0..stored as u32)).then_some(taken),
            ..self.part(module, stored)
        };
        let rotated = heads.query + heads.key_value;
        if let Some(module) = self.model.names.fused_qkv {
            let taken =
                [rows(0, rotated, size, order), rows(rotated * size, heads.key_value, size, None)].concat();
            return (vec![taking(module, taken.len(), taken)], None);
        }
        let step = if style.gated { 2 * size } else { size };
        let of_queries = |start: usize, order| {
            taking("self_attn.q_proj", heads.query * step, rows(start, heads.query, step, order))
        };
        let of_keys =
            |module: &str, order| taking(module, heads.key_width(), rows(0, heads.key_value, size, order));
        let mut parts = vec![of_queries(0, order)];
        match source {
            KvSource::Projected => {
                parts.extend([of_keys("self_attn.k_proj", order), of_keys("self_attn.v_proj", None)])
            }
            KvSource::KeysAsValues => {
                parts.extend([order, None].map(|order| of_keys("self_attn.k_proj", order)))
            }
            KvSource::Layer(_) => {}
        }
        (parts, style.gated.then(|| of_queries(size, None)))
    }

    fn attention(&mut self, attention: &SelfAttention) -> Result<AttentionWeights<P>> {
        let style = &self.model.attention;
        let heads = attention.heads;
        let matrix_input = self.model.matrix_input(self.model.hidden);
        let (qkv, gate) = self.head_parts(attention);
        let has_keys = !matches!(attention.source, KvSource::Layer(_));
        let [query_norm, key_norm] = [(0, true), (1, has_keys)].map(|(kind, is_used)| {
            let module = self.model.names.head_norms[kind];
            (style.head_norms && is_used)
                .then(|| self.norm_in_order(module, heads.size, style.head_order.as_ref()))
                .transpose()
        });
        let sinks = style.sinks.then(|| self.floats("self_attn.sinks", &[heads.query])).transpose()?;
        Ok(AttentionWeights {
            qkv: self.source.matrix(&qkv, matrix_input)?,
            qkv_bias: style.qkv_bias.then(|| self.bias(&qkv, 1.0)).transpose()?,
            query_norm: query_norm?,
            key_norm: key_norm?,
            value_norm: (style.value_norm && has_keys)
                .then(|| self.source.norm(&vec![1.0; heads.size], false))
                .transpose()?,
            sinks: sinks.map(|sinks| self.source.vector(&sinks)).transpose()?,
            gate: gate.map(|gate| self.source.matrix(&[gate], matrix_input)).transpose()?,
        })
    }

    fn delta(&mut self, shape: DeltaNetShape) -> Result<DeltaWeights<P>> {
        let hidden = self.model.hidden;
        let channels = shape.channels();
        let heads = shape.value_heads;
        let parts = [("qkv", channels), ("b", heads), ("a", heads)]
            .map(|(name, rows)| self.part(&format!("linear_attn.in_proj_{name}"), rows));
        let by_channel =
            self.floats("linear_attn.conv1d.weight", &[channels, 1, DeltaNetShape::CONV_KERNEL])?;
        let conv_weights: Vec<f32> = (0..DeltaNetShape::CONV_KERNEL)
            .flat_map(|tap| by_channel[tap..].iter().step_by(DeltaNetShape::CONV_KERNEL))
            .copied()
            .collect();
        let rates: Vec<f32> =
            self.floats("linear_attn.A_log", &[heads])?.into_iter().map(libm::expf).collect();
        let biases = self.floats("linear_attn.dt_bias", &[heads])?;
        // Unlike the family's other norms, this one is stored as it is used.
        let norm = self.floats("linear_attn.norm.weight", &[shape.value_size])?;
        Ok(DeltaWeights {
            projection: self.source.matrix(&parts, self.model.matrix_input(hidden))?,
            rule: self.source.delta(shape, [&conv_weights, &rates, &biases])?,
            norm: self.source.norm(&norm, false)?,
            gate: self.linear("linear_attn.in_proj_z", shape.value_width(), hidden)?,
        })
    }

    fn mlp(&mut self, Mlp { width, layout, gate }: Mlp) -> Result<MlpWeights<P>> {
        let (gate_up, down) = match layout {
            MlpLayout::Separate(module) => (
                ["gate", "up"].map(|name| self.part(&format!("{module}.{name}_proj"), width)).into(),
                format!("{module}.down_proj"),
            ),
            MlpLayout::Fused { gate_up, down } => (vec![self.part(gate_up, 2 * width)], down.to_owned()),
        };
        Ok(MlpWeights {
            gate_up: self.source.gated_matrix(&gate_up, self.model.matrix_input(self.model.hidden))?,
            down: self.linear(&down, self.model.hidden, width)?,
            gate: gate.map(|module| self.unquantised_linear(module, 1)).transpose()?,
        })
    }

    fn moe(&mut self, moe: Moe) -> Result<MoeWeights<P>> {
        let Moe { count, width, kind, .. } = moe;
        let hidden = self.model.hidden;
        let mut vectors = MoeVectors { scales: vec![1.0; count], correction_bias: None, biases: None };
        let (router, experts) = match kind {
            MoeKind::Softmax => ("mlp.gate", "mlp.experts"),
            MoeKind::Sigmoid { factor } => {
                vectors.scales.fill(factor);
                vectors.correction_bias = Some(self.floats(self.model.names.correction_bias, &[count])?);
                ("mlp.gate", "mlp.experts")
            }
            MoeKind::Normed => {
                vectors.scales = self.floats("router.per_expert_scale", &[count])?;
                ("router.proj", "experts")
            }
            MoeKind::Biased => {
                let gate_up = self.floats("mlp.experts.gate_up_proj_bias", &[count, 2 * width])?;
                vectors.biases =
                    Some([gate_up, self.floats("mlp.experts.down_proj_bias", &[count, hidden])?]);
                ("mlp.router", "mlp.experts")
            }
        };
        let tensors = ExpertTensors { module: format!("{}{experts}", self.scope), moe, hidden };
        Ok(MoeWeights {
            router: self.unquantised_linear(router, count)?,
            router_bias: (kind == MoeKind::Biased)
                .then(|| self.bias(&[self.part(router, count)], 1.0))
                .transpose()?,
            experts: self.source.experts(&tensors, vectors)?,
            norms: (kind == MoeKind::Normed).then(|| self.moe_norms()).transpose()?,
        })
    }

    fn moe_norms(&mut self) -> Result<MoeNorms<P>> {
        let hidden = self.model.hidden;
        let mut router_scale = self.floats("router.scale", &[hidden])?;
        router_scale.iter_mut().for_each(|scale| *scale *= 1.0 / (hidden as f32).sqrt());
        Ok(MoeNorms {
            after_dense: self.norm("post_feedforward_layernorm_1", hidden)?,
            before_router: self.source.norm(&router_scale, false)?,
            before_experts: self.norm("pre_feedforward_layernorm_2", hidden)?,
            after_experts: self.norm("post_feedforward_layernorm_2", hidden)?,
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
