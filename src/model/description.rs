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
    pub fn owns_cache(&self) -> bool {
        !matches!(self.source, KeySource::Layer(_))
    }
}

impl Description {
    /// The page pools: first that of the layers which see everything, then one for each window.
    pub fn pools(&self) -> Vec<PoolCost> {
        let mut pools = vec![PoolCost { window: None, page_bytes: 0 }];
        for attention in
            self.layers.iter().map(|layer| &layer.attention).filter(|attention| attention.owns_cache())
        {
            let page_bytes = 2 * attention.heads.key_width() * CACHE_ELEMENT_BYTES * PAGE_TOKENS;
            match pools.iter_mut().find(|pool| pool.window == attention.window) {
                Some(pool) => pool.page_bytes += page_bytes,
                None => pools.push(PoolCost { window: attention.window, page_bytes }),
            }
        }
        pools
    }
}
