//! Which tensors a description needs, by name and shape. The same walk checks a checkpoint
//! before a run starts, and loads it.

use std::ops::Range;

use anyhow::Result;

use super::description::{Description, KeySource, Layer, Mixture, MlpLayout};

/// The types that a walk yields.
pub trait Parts {
    type Matrix;
    type GatedMatrix;
    type Norm;
    type Experts;
}

/// For a walk that only looks.
pub struct Nothing;

impl Parts for Nothing {
    type Matrix = ();
    type GatedMatrix = ();
    type Norm = ();
    type Experts = ();
}

/// Names are relative to the decoder's prefix, except for [`HEAD`].
pub trait Source<P: Parts> {
    /// A matrix whose rows are looked up.
    fn table(&mut self, name: &str, rows: usize, width: usize) -> Result<P::Matrix> {
        self.matrix(&[(name.to_owned(), rows)], width)
    }
    /// The named matrices, each with its number of rows, stacked into one.
    fn matrix(&mut self, parts: &[(String, usize)], inputs: usize) -> Result<P::Matrix>;
    /// Likewise, for a gate's rows and then an up projection's.
    fn gated_matrix(&mut self, parts: &[(String, usize)], inputs: usize) -> Result<P::GatedMatrix>;
    /// The weight is `factor` times the named vector, or times ones.
    fn norm(&mut self, name: Option<&str>, width: usize, factor: f32) -> Result<P::Norm>;
    fn experts(&mut self, tensors: &ExpertTensors) -> Result<P::Experts>;
    fn scalar(&mut self, name: &str) -> Result<f32>;
}

pub const EMBEDDING: &str = "embed_tokens.weight";
pub const HEAD: &str = "lm_head.weight";

/// Names and shapes of experts stacked along their first axis.
pub struct ExpertTensors {
    pub gate_up: (String, [usize; 3]),
    pub down: (String, [usize; 3]),
    pub scales: (String, [usize; 1]),
    pub chosen: usize,
}

/// Of some consecutive layers, with what precedes the model's first or follows its last.
pub struct Weights<P: Parts> {
    pub embedding: Option<P::Matrix>,
    pub layer_inputs: Option<LayerInputs<P>>,
    pub final_norm: Option<P::Norm>,
    /// Absent too when the embedding is here and serves as the head.
    pub head: Option<P::Matrix>,
    pub layers: Vec<LayerWeights<P>>,
}

/// Makes the second embedding, a slice of which goes to each layer.
pub struct LayerInputs<P: Parts> {
    pub embedding: P::Matrix,
    pub projection: P::Matrix,
    pub norm: P::Norm,
}

pub struct LayerWeights<P: Parts> {
    pub before_attention: P::Norm,
    pub qkv: P::Matrix,
    pub query_norm: Option<P::Norm>,
    pub key_norm: Option<P::Norm>,
    pub value_norm: Option<P::Norm>,
    pub attention_out: P::Matrix,
    pub after_attention: Option<P::Norm>,
    pub before_mlp: P::Norm,
    pub gate_up: P::GatedMatrix,
    pub down: P::Matrix,
    pub mixture: Option<MixtureWeights<P>>,
    pub after_mlp: Option<P::Norm>,
    pub input_gate: Option<InputGate<P>>,
    pub scalar: Option<f32>,
}

pub struct MixtureWeights<P: Parts> {
    pub after_dense: P::Norm,
    pub before_router: P::Norm,
    pub router: P::Matrix,
    pub before_experts: P::Norm,
    pub experts: P::Experts,
    pub after_experts: P::Norm,
}

pub struct InputGate<P: Parts> {
    pub gate: P::Matrix,
    pub projection: P::Matrix,
    pub norm: P::Norm,
}

impl<P: Parts> Weights<P> {
    pub fn read(model: &Description, layers: Range<usize>, source: &mut dyn Source<P>) -> Result<Self> {
        let (is_first, is_last) = (layers.start == 0, layers.end == model.layers.len());
        let mut walk = Walk { model, source, scope: String::new() };
        let layer_inputs = model.per_layer_input.filter(|_| is_first).map(|width| -> Result<_> {
            let all_layers = width * model.layers.len();
            Ok(LayerInputs {
                embedding: walk.source.table(
                    "embed_tokens_per_layer.weight",
                    model.vocabulary,
                    all_layers,
                )?,
                projection: walk.linear("per_layer_model_projection", all_layers, model.hidden)?,
                norm: walk.norm("per_layer_projection_norm", width)?,
            })
        });
        let mut table = |name: &str| walk.source.table(name, model.vocabulary, model.hidden);
        let head = if model.tied_head { (!is_first).then_some(EMBEDDING) } else { Some(HEAD) };
        Ok(Self {
            layer_inputs: layer_inputs.transpose()?,
            embedding: is_first.then(|| table(EMBEDDING)).transpose()?,
            head: head.filter(|_| is_last).map(table).transpose()?,
            final_norm: walk.norm_if(is_last, "norm", model.hidden)?,
            layers: layers.map(|index| walk.layer(index, &model.layers[index])).collect::<Result<_>>()?,
        })
    }
}

struct Walk<'a, P> {
    model: &'a Description,
    source: &'a mut dyn Source<P>,
    scope: String,
}

impl<P: Parts> Walk<'_, P> {
    fn name(&self, tensor: &str) -> String {
        format!("{}{tensor}", self.scope)
    }

    fn weights_of(&self, modules: &[(&str, usize)]) -> Vec<(String, usize)> {
        modules.iter().map(|(module, rows)| (self.name(&format!("{module}.weight")), *rows)).collect()
    }

    fn linear(&mut self, module: &str, outputs: usize, inputs: usize) -> Result<P::Matrix> {
        self.source.matrix(&self.weights_of(&[(module, outputs)]), inputs)
    }

    fn norm(&mut self, module: &str, width: usize) -> Result<P::Norm> {
        self.source.norm(Some(&self.name(&format!("{module}.weight"))), width, 1.0)
    }

    fn norm_if(&mut self, present: bool, module: &str, width: usize) -> Result<Option<P::Norm>> {
        present.then(|| self.norm(module, width)).transpose()
    }

    fn layer(&mut self, index: usize, layer: &Layer) -> Result<LayerWeights<P>> {
        self.scope = format!("layers.{index}.");
        let Description { hidden, norms_after_branches, head_norms, .. } = *self.model;
        let heads = layer.attention.heads;
        let (queries, keys) =
            (("self_attn.q_proj", heads.query_width()), ("self_attn.k_proj", heads.key_width()));
        let qkv: &[_] = match layer.attention.source {
            KeySource::Projected => &[queries, keys, ("self_attn.v_proj", heads.key_width())],
            KeySource::KeysAsValues => &[queries, keys, keys],
            KeySource::Layer(_) => &[queries],
        };
        let width = layer.mlp.width;
        let (gate_up, down): (&[_], _) = match layer.mlp.layout {
            MlpLayout::Separate => (&[("mlp.gate_proj", width), ("mlp.up_proj", width)], "mlp.down_proj"),
            MlpLayout::Fused { gate_up, down } => (&[(gate_up, 2 * width)], down),
        };
        let before_mlp =
            if norms_after_branches { "pre_feedforward_layernorm" } else { "post_attention_layernorm" };
        let key_norms = head_norms && layer.attention.owns_cache();
        Ok(LayerWeights {
            before_attention: self.norm("input_layernorm", hidden)?,
            qkv: self.source.matrix(&self.weights_of(qkv), hidden)?,
            query_norm: self.norm_if(head_norms, "self_attn.q_norm", heads.size)?,
            key_norm: self.norm_if(key_norms, "self_attn.k_norm", heads.size)?,
            value_norm: key_norms.then(|| self.source.norm(None, heads.size, 1.0)).transpose()?,
            attention_out: self.linear("self_attn.o_proj", hidden, heads.query_width())?,
            after_attention: self.norm_if(norms_after_branches, "post_attention_layernorm", hidden)?,
            before_mlp: self.norm(before_mlp, hidden)?,
            gate_up: self.source.gated_matrix(&self.weights_of(gate_up), hidden)?,
            down: self.linear(down, hidden, width)?,
            mixture: layer.experts.map(|mixture| self.mixture(mixture)).transpose()?,
            after_mlp: self.norm_if(norms_after_branches, "post_feedforward_layernorm", hidden)?,
            input_gate: self.model.per_layer_input.map(|width| self.input_gate(width)).transpose()?,
            scalar: self
                .model
                .layer_scalars
                .then(|| self.source.scalar(&self.name("layer_scalar")))
                .transpose()?,
        })
    }

    fn mixture(&mut self, Mixture { count, chosen, width }: Mixture) -> Result<MixtureWeights<P>> {
        let hidden = self.model.hidden;
        let tensors = ExpertTensors {
            gate_up: (self.name("experts.gate_up_proj"), [count, 2 * width, hidden]),
            down: (self.name("experts.down_proj"), [count, hidden, width]),
            scales: (self.name("router.per_expert_scale"), [count]),
            chosen,
        };
        Ok(MixtureWeights {
            after_dense: self.norm("post_feedforward_layernorm_1", hidden)?,
            before_router: self.source.norm(
                Some(&self.name("router.scale")),
                hidden,
                1.0 / (hidden as f32).sqrt(),
            )?,
            router: self.linear("router.proj", count, hidden)?,
            before_experts: self.norm("pre_feedforward_layernorm_2", hidden)?,
            experts: self.source.experts(&tensors)?,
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
