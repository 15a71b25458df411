//! What the one decoder needs to know about a model, layer by layer.

use std::sync::Arc;

use ibb_kernels::{Activation, ExpertGroups, Heads, PAGE_TOKENS, QueryScaling, RecurrentShape};

use super::names::TensorNames;
use super::scheme::Scheme;
use crate::kv_cache::budget::{PoolCost, PoolKind};
use crate::model::Quantisation;

/// Keys and values are stored in bf16.
const STORED_BYTES: usize = 2;

#[derive(Clone, Debug)]
pub struct ModelSpec {
    pub vocabulary: usize,
    pub hidden: usize,
    pub context: usize,
    pub norm: NormKind,
    pub norm_epsilon: f32,
    /// The kind of the norm before the head, and the epsilon of those after a branch, where they differ.
    pub final_norm: Option<NormKind>,
    pub after_branch_epsilon: Option<f32>,
    pub block: Block,
    pub activation: Activation,
    pub embedding_scale: EmbeddingScale,
    /// Whether the embedding goes through a norm without weights.
    pub embedding_norm: bool,
    /// A factor on each branch before it joins the residual.
    pub branch_scale: f32,
    pub logit_scale: f32,
    pub logit_cap: Option<f32>,
    pub tied_head: bool,
    pub attention: AttentionStyle,
    /// Whether each layer ends by multiplying by its `layer_scalar`.
    pub layer_scalars: bool,
    /// The width of the second embedding that each layer gates in.
    pub per_layer_input: Option<usize>,
    pub names: TensorNames,
    /// How the checkpoint says that it is quantised.
    pub scheme: Option<Arc<Scheme>>,
    /// The format that the layers' matrices are quantised to at load.
    pub quantisation: Option<Quantisation>,
    /// Where the arithmetic knowingly differs from that of `transformers`, as the end of a sentence.
    pub caveat: Option<String>,
    /// The model's distinct rotary embeddings, to which layers refer by index.
    pub ropes: Vec<Rope>,
    pub layers: Vec<Layer>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NormKind {
    Rms,
    /// An RMS norm whose stored weight is one less than the factor, as in Gemma 3.
    RmsPlusOne,
    /// A layer norm without a bias.
    LayerNorm,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Block {
    /// Each branch has a norm before it.
    Sequential,
    /// Each branch has a norm before it and another after it.
    Sandwiched,
    /// Both branches read one norm of the layer's input.
    Parallel,
    /// Like `Sequential`, but the checkpoint counts each branch as a layer, and a mixer may have no MLP after it.
    BranchLayers,
}

#[derive(Clone, Copy, Debug)]
pub enum EmbeddingScale {
    Factor(f32),
    /// The square root of the width, rounded to the weights' number format as in training.
    RootOfWidth,
}

/// The settings that all of a model's attention layers share.
#[derive(Clone, Debug, Default)]
pub struct AttentionStyle {
    pub qk_norm: Option<QkNorm>,
    /// Whether each value head goes through a norm without weights.
    pub value_norm: bool,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub sinks: bool,
    pub gate: Option<OutputGate>,
    /// The order in which the columns of each query and key head are loaded. Backends rotate column `i`
    /// with column `i + size / 2`, and an attention score does not depend on the order.
    pub head_order: Option<Vec<u32>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum QkNorm {
    /// Each query head and key head is normalised.
    ByHead,
    /// The same, without weights.
    Weightless,
    /// All query heads are normalised as one run, and so are all key heads.
    Whole,
}

/// Where the rows of a sigmoid gate on attention's output are stored.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OutputGate {
    AfterEachQuery,
    OwnMatrix,
}

/// The host's copy of an [`ibb_kernels::Rope`].
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub frequencies: Vec<f32>,
    pub amplitudes: Vec<f32>,
    pub query_scaling: Option<QueryScaling>,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub mixer: Mixer,
    /// The dense MLP. In an MoE layer, this is the shared expert.
    pub mlp: Option<Mlp>,
    pub experts: Option<Moe>,
}

/// How a layer sees earlier positions.
#[derive(Clone, Debug)]
pub enum Mixer {
    Attention(SelfAttention),
    Latent(LatentAttention),
    Recurrent(RecurrentShape),
}

#[derive(Clone, Debug)]
pub struct SelfAttention {
    pub heads: Heads,
    pub scale: f32,
    pub window: Option<usize>,
    /// Indices into [`ModelSpec::ropes`], for the queries and for the keys.
    pub rope: Option<[usize; 2]>,
    pub source: KvSource,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KvSource {
    Projected,
    /// The values come from the key projection too.
    KeysAsValues,
    /// The layer reads the KV cache of this earlier layer.
    Layer(usize),
}

/// Multi-head latent attention (MLA). The cache holds one latent of `rank` values for each token, from which all
/// heads' keys and values follow, and one rope key that they share.
#[derive(Clone, Copy, Debug)]
pub struct LatentAttention {
    pub heads: usize,
    /// The rank of the queries' projection, if it is low.
    pub query_rank: Option<usize>,
    pub rank: usize,
    /// The part of a head's query and key that is not rotated.
    pub key_size: usize,
    pub rope_size: usize,
    pub value_size: usize,
    pub scale: f32,
    /// Whether rope pairs each even column with the next.
    pub is_interleaved: bool,
    pub selection: Selection,
}

/// Which of the positions that a row sees it attends to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Selection {
    All,
    Own(Indexer),
    /// Those that the last layer with an indexer chose.
    Earlier {
        top_k: usize,
    },
}

/// The lightning indexer of DeepSeek's sparse attention, which has a key of its own for each token.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Indexer {
    pub heads: usize,
    pub size: usize,
    pub top_k: usize,
    pub is_interleaved: bool,
}

impl LatentAttention {
    /// Indices into [`ModelSpec::ropes`].
    pub const QUERY_ROPE: usize = 0;
    pub const KEY_ROPE: usize = 1;
    pub const INDEX_ROPE: usize = 2;

    /// The width of a latent with its rope key.
    pub fn width(&self) -> usize {
        self.rank + self.rope_size
    }

    pub fn query_size(&self) -> usize {
        self.key_size + self.rope_size
    }

    pub fn indexer(&self) -> Option<Indexer> {
        let Selection::Own(indexer) = self.selection else { return None };
        Some(indexer)
    }

    pub fn top_k(&self) -> Option<usize> {
        match self.selection {
            Selection::All => None,
            Selection::Own(Indexer { top_k, .. }) | Selection::Earlier { top_k } => Some(top_k),
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Mlp {
    pub width: usize,
    pub layout: MlpLayout,
    /// The name of a one-row matrix whose sigmoid multiplies the output.
    pub gate: Option<&'static str>,
}

#[derive(Clone, Copy, Debug)]
pub enum MlpLayout {
    /// The module that holds `up_proj`, `down_proj` and, if the activation is gated, `gate_proj`.
    Separate(&'static str),
    /// The names of a matrix that holds the gate and then the up projection, and of the down one.
    Fused { gate_up: &'static str, down: &'static str },
}

#[derive(Clone, Copy, Debug)]
pub struct Moe {
    pub count: usize,
    pub top_k: usize,
    pub width: usize,
    pub kind: MoeKind,
    /// A factor on the experts' sum.
    pub factor: f32,
    pub groups: Option<ExpertGroups>,
    /// The width that the residual is projected to before the experts and back from after them, if any.
    pub latent: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MoeKind {
    Softmax,
    /// The router chooses by a sigmoid and a correction bias.
    Sigmoid,
    /// A softmax router, with a scale for each expert and norms around the router, the experts and the MLP
    /// (Gemma 4).
    Normed,
    /// A softmax router, with biases on it and on the experts, whose gate and up rows are interleaved
    /// (gpt-oss).
    Biased,
}

impl Layer {
    pub fn attention(&self) -> Option<&SelfAttention> {
        let Mixer::Attention(attention) = &self.mixer else { return None };
        Some(attention)
    }

    /// The layer whose cache this one reads, if not its own.
    pub fn kv_source_layer(&self) -> Option<usize> {
        let KvSource::Layer(kv_source_layer) = self.attention()?.source else { return None };
        Some(kv_source_layer)
    }

    /// Whether the layer attends to the positions that an earlier one selected.
    pub fn borrows_selection(&self) -> bool {
        matches!(self.mixer, Mixer::Latent(LatentAttention { selection: Selection::Earlier { .. }, .. }))
    }

    /// The pool that the layer reads, and what it adds to each of that pool's pages or slots.
    pub fn cost(&self) -> PoolCost {
        match &self.mixer {
            Mixer::Latent(attention) => {
                let values = attention.width() + attention.indexer().map_or(0, |indexer| indexer.size);
                PoolCost { kind: PoolKind::FullAttention, page_bytes: values * PAGE_TOKENS * STORED_BYTES }
            }
            Mixer::Recurrent(shape) => {
                PoolCost { kind: PoolKind::Recurrent, page_bytes: shape.state_values() * size_of::<f32>() }
            }
            Mixer::Attention(SelfAttention { heads, window, .. }) => {
                let values =
                    if self.kv_source_layer().is_none() { 2 * heads.key_width() * PAGE_TOKENS } else { 0 };
                PoolCost {
                    kind: window.map_or(PoolKind::FullAttention, PoolKind::SlidingWindow),
                    page_bytes: values * STORED_BYTES,
                }
            }
        }
    }

    fn projected_width(&self) -> usize {
        match &self.mixer {
            Mixer::Attention(SelfAttention { heads, .. }) => heads.query_width() + 2 * heads.key_width(),
            Mixer::Latent(attention) => {
                let of_indexer = attention.indexer().map_or(0, |indexer| indexer.heads * indexer.size);
                (attention.heads * attention.query_size().max(attention.value_size)).max(of_indexer)
            }
            Mixer::Recurrent(shape) => shape.row_width(),
        }
    }

    /// The values of a row's queries and outputs in the latents' space, and of its selection.
    fn latent_values(&self) -> usize {
        let Mixer::Latent(attention) = &self.mixer else { return 0 };
        2 * (attention.heads * attention.width() + attention.top_k().unwrap_or(0))
    }

    fn mlp_width(&self) -> usize {
        self.mlp.map_or(0, |mlp| mlp.width)
    }
}

impl ModelSpec {
    pub(super) fn attentions_mut(&mut self) -> impl Iterator<Item = &mut SelfAttention> {
        self.layers.iter_mut().filter_map(|layer| match &mut layer.mixer {
            Mixer::Attention(attention) => Some(attention),
            Mixer::Latent(_) | Mixer::Recurrent(_) => None,
        })
    }

    /// The layers at which a pipeline stage may begin. A KV cache or a selection stays on one device with all the
    /// layers that read it.
    pub fn cuts(&self) -> Vec<usize> {
        let last =
            self.layers.iter().filter_map(Layer::kv_source_layer).min().unwrap_or(self.layers.len() - 1);
        (1..=last).filter(|&index| !self.layers[index].borrows_selection()).collect()
    }

    /// The number of layers that the checkpoint counts before our layer `index`, which may be past the last.
    pub fn stored_layers_before(&self, index: usize) -> usize {
        let has_two = |layer: &&Layer| self.block == Block::BranchLayers && layer.mlp.is_some();
        index + self.layers[..index].iter().filter(has_two).count()
    }

    pub fn stored_layers(&self) -> usize {
        self.stored_layers_before(self.layers.len())
    }

    /// An upper estimate of the bytes that a row's activations take, without its logits.
    pub fn row_bytes(&self) -> usize {
        let layer_inputs = self.per_layer_input.unwrap_or(0) * self.layers.len();
        let values = |layer: &Layer| {
            let widest = layer_inputs.max(layer.projected_width()).max(self.hidden);
            let experts = layer.experts.map_or(0, |moe| moe.top_k * (2 * moe.width + self.hidden));
            // The activation buffers are swapped with each other, so each grows to the widest.
            (6 + self.ropes.len()) * widest + 2 * layer.mlp_width() + experts + layer.latent_values()
        };
        self.layers.iter().map(values).max().unwrap_or(0) * size_of::<f32>()
    }

    /// The KV pools: first that of full attention, then one for each sliding window, then that of recurrent
    /// states.
    pub fn pools(&self) -> Vec<PoolCost> {
        let mut pools = vec![PoolCost { kind: PoolKind::FullAttention, page_bytes: 0 }];
        for cost in self.layers.iter().map(Layer::cost) {
            match pools.iter_mut().find(|pool| pool.kind == cost.kind) {
                Some(pool) => pool.page_bytes += cost.page_bytes,
                None => pools.push(cost),
            }
        }
        pools.sort_by_key(|pool| pool.kind == PoolKind::Recurrent);
        pools
    }
}
