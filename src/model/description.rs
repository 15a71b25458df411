//! What the one decoder needs to know about a model, layer by layer.

use ibb_kernels::{Activation, Heads, PAGE_TOKENS};

use crate::engine::PoolCost;

/// Keys and values are stored in bf16.
const CACHE_ELEMENT_BYTES: usize = 2;

#[derive(Clone, Debug)]
pub struct Description {
    pub vocabulary: usize,
    pub hidden: usize,
    pub context: usize,
    pub norm_epsilon: f32,
    pub activation: Activation,
    pub embedding_scale: EmbeddingScale,
    /// A factor on each branch before it joins the residual.
    pub branch_scale: f32,
    pub logit_scale: f32,
    pub logit_cap: Option<f32>,
    pub tied_head: bool,
    /// Whether each branch has a norm after it as well as before it.
    pub norms_after_branches: bool,
    /// Whether queries and keys have a norm for each head, and values a weightless one.
    pub head_norms: bool,
    /// Whether each layer ends by multiplying by its `layer_scalar`.
    pub layer_scalars: bool,
    /// The width of the second embedding that each layer gates in.
    pub per_layer_input: Option<usize>,
    /// The distinct sets of rope frequencies.
    pub ropes: Vec<Vec<f32>>,
    pub layers: Vec<Layer>,
}

#[derive(Clone, Copy, Debug)]
pub enum EmbeddingScale {
    Factor(f32),
    /// The square root of the width, rounded to the weights' number format as in training.
    RootOfWidth,
}

#[derive(Clone, Debug)]
pub struct Layer {
    pub attention: SelfAttention,
    pub mlp: Mlp,
    /// Experts beside the dense MLP.
    pub experts: Option<Mixture>,
}

#[derive(Clone, Debug)]
pub struct SelfAttention {
    pub heads: Heads,
    pub scale: f32,
    pub window: Option<usize>,
    /// An index into [`Description::ropes`].
    pub rope: Option<usize>,
    pub source: KeySource,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum KeySource {
    Projected,
    /// The values come from the keys' projection too.
    KeysAsValues,
    /// Reads the cache of an earlier layer.
    Layer(usize),
}

#[derive(Clone, Copy, Debug)]
pub struct Mlp {
    pub width: usize,
    pub layout: MlpLayout,
}

#[derive(Clone, Copy, Debug)]
pub enum MlpLayout {
    /// `mlp.gate_proj`, `mlp.up_proj` and `mlp.down_proj`.
    Separate,
    /// The names of a matrix that holds the gate and then the up projection, and of the down one.
    Fused { gate_up: &'static str, down: &'static str },
}

#[derive(Clone, Copy, Debug)]
pub struct Mixture {
    pub count: usize,
    pub chosen: usize,
    pub width: usize,
}

impl SelfAttention {
    /// What a page takes in this layer.
    pub fn page_bytes(&self) -> usize {
        if self.owns_cache() { 2 * self.heads.key_width() * CACHE_ELEMENT_BYTES * PAGE_TOKENS } else { 0 }
    }

    pub fn owns_cache(&self) -> bool {
        !matches!(self.source, KeySource::Layer(_))
    }
}

impl Description {
    /// The layers at which another device may take over: a cache stays with all that read it.
    pub fn cuts(&self) -> Vec<usize> {
        let owner = |layer: &Layer| match layer.attention.source {
            KeySource::Layer(owner) => Some(owner),
            KeySource::Projected | KeySource::KeysAsValues => None,
        };
        (1..=self.layers.iter().filter_map(owner).min().unwrap_or(self.layers.len() - 1)).collect()
    }

    /// About the most that a row's activations take, its logits apart.
    pub fn row_bytes(&self) -> usize {
        let layer_inputs = self.per_layer_input.unwrap_or(0) * self.layers.len();
        let values = |Layer { attention: SelfAttention { heads, .. }, mlp, experts }: &Layer| {
            let widest = layer_inputs.max(heads.query_width() + 2 * heads.key_width()).max(self.hidden);
            let experts = experts.map_or(0, |mixture| mixture.chosen * (2 * mixture.width + self.hidden));
            // The buffers of rows change places, so each grows to the widest.
            (6 + self.ropes.len()) * widest + 2 * mlp.width + experts
        };
        self.layers.iter().map(values).max().unwrap_or(0) * size_of::<f32>()
    }

    /// The page pools: first that of the layers which see everything, then one for each window.
    pub fn pools(&self) -> Vec<PoolCost> {
        let mut pools = vec![PoolCost { window: None, page_bytes: 0 }];
        for attention in
            self.layers.iter().map(|layer| &layer.attention).filter(|attention| attention.owns_cache())
        {
            let page_bytes = attention.page_bytes();
            match pools.iter_mut().find(|pool| pool.window == attention.window) {
                Some(pool) => pool.page_bytes += page_bytes,
                None => pools.push(PoolCost { window: attention.window, page_bytes }),
            }
        }
        pools
    }
}
