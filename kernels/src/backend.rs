//! The operations that a decoder is made of.

use anyhow::Result;
use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use crate::{
    Batch, ExpertMatrices, Experts, HostMatrix, HostWeights, NarrowMatrix, Recurrence, RecurrentShape, Row,
    SampleRequest, SampledToken, UpProjections,
};

/// An operation ran out of device memory and may succeed with fewer rows. Test for it with
/// `anyhow::Error::is`.
#[derive(Debug)]
pub struct OutOfMemory;

impl std::fmt::Display for OutOfMemory {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        formatter.write_str("the device is out of memory")
    }
}

impl std::error::Error for OutOfMemory {}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Activation {
    Silu,
    GeluTanh,
    /// gpt-oss's SwiGLU: `g · sigmoid(1.702 g) · (u + 1)`, with the gate `g` clamped to at most 7 and the up
    /// projection `u` to ±7.
    SwiGluOai,
    /// `relu(g) · u`. Its MLP has no gate matrix, so `g` is `u`.
    ReluSquared,
}

impl Activation {
    pub const SLOPE: f32 = 1.702;
    pub const LIMIT: f32 = 7.0;

    /// Whether the MLP has a gate matrix beside its up projection.
    pub fn is_gated(self) -> bool {
        self != Self::ReluSquared
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heads {
    pub query: usize,
    pub key_value: usize,
    pub size: usize,
}

impl Heads {
    pub fn query_width(&self) -> usize {
        self.query * self.size
    }

    pub fn key_width(&self) -> usize {
        self.key_value * self.size
    }

    /// The number of query heads that share one KV head (the GQA group size).
    pub fn group(&self) -> usize {
        self.query / self.key_value
    }
}

/// RMSNorm over each run of `width` columns.
pub struct Norm<B: Backend> {
    /// All runs share the weights, except in [`Backend::gated_norm`], where each has its own.
    pub weight: B::Vector,
    pub width: usize,
    pub epsilon: f32,
    /// Whether the mean is subtracted first, which makes it a LayerNorm. Head norms do not support this.
    pub subtract_mean: bool,
}

/// Rotary position embedding (RoPE): each pair of a head's columns is rotated by the position times its
/// frequency.
pub struct Rope<B: Backend> {
    pub frequencies: B::Vector,
    /// A factor on each pair's cosine and sine.
    pub amplitudes: B::Vector,
    pub query_scaling: Option<QueryScaling>,
}

/// Scales queries by `1 + rate · ln(1 + ⌊position / period⌋)`, like Llama 4's attention temperature.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryScaling {
    pub rate: f32,
    pub period: u32,
}

impl QueryScaling {
    pub(crate) fn at(query_scaling: Option<Self>, position: u32) -> f32 {
        query_scaling
            .map_or(1.0, |Self { rate, period }| 1.0 + rate * libm::logf((1 + position / period) as f32))
    }
}

/// The QK-norm and RoPE that are applied to each head between the QKV projection and attention.
pub struct HeadTransform<'a, B: Backend> {
    pub heads: Heads,
    pub query_norm: Option<&'a Norm<B>>,
    pub key_norm: Option<&'a Norm<B>>,
    pub value_norm: Option<&'a Norm<B>>,
    /// The tables from [`Backend::cos_sin`], for the queries and for the keys. The rotation is NeoX style:
    /// column `i` of a head is paired with column `i + size / 2`.
    pub cos_sin: Option<[&'a B::Rows; 2]>,
}

/// Causal paged attention of `rows`, whose page tables (block tables) are in `tables`.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub heads: Heads,
    pub scale: f32,
    pub window: Option<usize>,
    /// In latent attention, the width of the latent. It is the start of the one key, and is also the value.
    pub latent_rank: Option<usize>,
    pub rows: &'a [Row],
    pub tables: &'a [u32],
}

impl Attention<'_> {
    /// The width of one head's output.
    pub fn value_size(&self) -> usize {
        self.latent_rank.unwrap_or(self.heads.size)
    }
}

/// The metadata of one forward pass, on the host and as [`Backend::begin`] laid it out for the device.
pub struct Step<'a, B: Backend> {
    pub batch: &'a Batch,
    pub attentions: &'a [Attention<'a>],
    pub plan: &'a B::Plan,
}

/// How a branch `y` is added to the residual stream: `x = (x + factor · norm(y)) · scale`.
pub struct ResidualAdd<'a, B: Backend> {
    pub norm: Option<&'a Norm<B>>,
    pub factor: f32,
    pub scale: f32,
}

/// An implementation of the decoder's operations. Every `out` is resized to fit and keeps its
/// allocation from step to step.
pub trait Backend: Send + Sync + Sized + 'static {
    /// Activations, with one row for each token.
    type Rows: Send + Sync;
    /// Activations as the input of a matmul, which may be rounded to bf16. The operation before a matmul
    /// writes this form directly.
    type Operand: Send + Sync;
    /// A weight matrix of shape `[outputs, inputs]`.
    type Matrix: Send + Sync;
    /// The merged weights of a gate projection and an up projection.
    type GatedMatrix: Send + Sync;
    type Vector: Send + Sync;
    /// One layer's paged KV cache.
    type Cache: Send + Sync;
    /// A paged cache of one vector for each token: a latent with its rope key, or an indexer's key.
    type LatentCache: Send + Sync;
    /// One recurrent layer's state slots, in f32.
    type States: Send + Sync;
    type Moe: Send + Sync;
    /// The batch's metadata, in the form that the device's kernels read.
    type Plan: Default + Send + Sync;
    /// Activations on their way to another device of this kind. It keeps its allocation from step to step.
    type Handoff: Default + Send + Sync;

    fn matrix(&self, weights: &dyn HostMatrix) -> Result<Self::Matrix>;
    fn gated_matrix(&self, gate_then_up: &dyn HostMatrix) -> Result<Self::GatedMatrix>;
    /// The layout must [fit the kernels](crate::Layout::fits_kernels). A matrix with an order of its inputs
    /// cannot serve as an embedding table.
    fn narrow_matrix(&self, weights: &dyn NarrowMatrix) -> Result<Self::Matrix>;
    fn narrow_gated_matrix(&self, gate_then_up: &dyn NarrowMatrix) -> Result<Self::GatedMatrix>;
    fn vector(&self, values: &Tensor) -> Result<Self::Vector>;
    fn moe(&self, experts: Experts<Self>) -> Result<Self::Moe>;
    fn cache(&self, heads: Heads, pages: usize) -> Result<Self::Cache>;
    fn latent_cache(&self, width: usize, pages: usize) -> Result<Self::LatentCache>;
    fn states(&self, shape: RecurrentShape, slots: usize) -> Result<Self::States>;
    fn empty(&self) -> Result<Self::Rows>;
    fn empty_operand(&self) -> Result<Self::Operand>;
    /// Copies a matrix from the host into `out`.
    fn write(&self, values: &Tensor, out: &mut Self::Rows) -> Result<()>;
    /// Copies `x` to an f32 matrix on the host.
    fn download(&self, x: &Self::Rows) -> Result<Tensor>;

    fn upload(&self, values: &Tensor) -> Result<Self::Rows> {
        let mut rows = self.empty()?;
        self.write(values, &mut rows).map(|()| rows)
    }

    /// Loads a layer's experts one at a time. `expert` gives the up projection of each, after its gate if
    /// `activation` has one, and its down projection. All have one shape and format.
    fn expert_matrices(
        &self,
        count: usize,
        activation: Activation,
        expert: &dyn Fn(usize) -> Result<[HostWeights; 2]>,
    ) -> Result<ExpertMatrices<Self>> {
        let (mut all_up, mut all_down) = (UpProjections::empty(activation), Vec::new());
        for index in 0..count {
            let [up, down] = expert(index)?;
            match &mut all_up {
                UpProjections::Gated(all) => all.push(up.load_gated(self)?),
                UpProjections::Ungated(all) => all.push(up.load(self)?),
            }
            all_down.push(down.load(self)?);
        }
        Ok((all_up, all_down))
    }

    /// Starts to move `x` into `handoff`, and leaves `x` undefined. Later operations may follow at once.
    fn send(&self, x: &mut Self::Rows, handoff: &mut Self::Handoff) -> Result<()>;

    /// Returns once what was sent has arrived, after which [`Self::receive`] does not wait.
    fn wait_for(_: &mut Self::Handoff) -> Result<()> {
        Ok(())
    }

    /// Moves what another device sent into `out`.
    fn receive(&self, handoff: &mut Self::Handoff, out: &mut Self::Rows) -> Result<()>;

    /// Returns once the operations so far are done.
    fn wait(&self) -> Result<()> {
        Ok(())
    }

    /// The device's free memory once the operations so far are done, or `None` if it uses the host's.
    fn free_device_bytes(&self) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Frees the operations' scratch buffers, which have grown to fit the largest step so far.
    fn release_workspace(&self) {}

    /// Starts a forward pass with the given attentions. A device receives all of the pass's metadata here, in
    /// one upload.
    fn begin<'a>(
        &self,
        batch: &'a Batch,
        attentions: &'a [Attention<'a>],
        plan: &'a mut Self::Plan,
    ) -> Result<Step<'a, Self>> {
        Ok(Step { batch, attentions, plan })
    }

    /// Looks up each row's token and multiplies by `scale`.
    fn embed(&self, table: &Self::Matrix, step: &Step<Self>, scale: f32, out: &mut Self::Rows) -> Result<()>;

    /// Writes `x`, normalised if `norm` is given, in the layout that a matmul reads.
    fn operand(&self, x: &Self::Rows, norm: Option<&Norm<Self>>, out: &mut Self::Operand) -> Result<()>;

    /// `out = x · weightsᵀ`.
    fn linear(&self, x: &Self::Operand, weights: &Self::Matrix, out: &mut Self::Rows) -> Result<()> {
        self.linear_stacked(x, std::slice::from_ref(weights), out)
    }

    /// The same for weights whose rows are in several matrices, as when those have different formats.
    fn linear_stacked(&self, x: &Self::Operand, parts: &[Self::Matrix], out: &mut Self::Rows) -> Result<()>;

    /// `sum += factor · x · weightsᵀ`.
    fn linear_add(
        &self,
        x: &Self::Operand,
        weights: &Self::Matrix,
        factor: f32,
        sum: &mut Self::Rows,
    ) -> Result<()>;

    /// `out = activation(x · gateᵀ) · (x · upᵀ)`.
    fn linear_gated(
        &self,
        x: &Self::Operand,
        weights: &Self::GatedMatrix,
        activation: Activation,
        out: &mut Self::Operand,
    ) -> Result<()>;

    /// Multiplies each head of `x` by its own rows of bf16 `weights`. A head is as wide as they are.
    fn linear_by_head(&self, x: &Self::Operand, weights: &Self::Matrix, out: &mut Self::Rows) -> Result<()>;

    fn norm(&self, x: &mut Self::Rows, norm: &Norm<Self>) -> Result<()>;

    /// Normalises the one run that starts at column `first`.
    fn norm_columns(&self, x: &mut Self::Rows, first: usize, norm: &Norm<Self>) -> Result<()>;

    /// `out = norm(x · silu(gate))`. `x` is overwritten.
    fn gated_norm(
        &self,
        x: &mut Self::Rows,
        gate: &Self::Rows,
        norm: &Norm<Self>,
        out: &mut Self::Operand,
    ) -> Result<()>;

    /// `x += factor · y`, or the norm of `y`.
    fn add(&self, x: &mut Self::Rows, factor: f32, y: &Self::Rows, norm: Option<&Norm<Self>>) -> Result<()>;

    /// Adds `y` to the residual `x`, and writes the sum, under `next_norm`, as the next matmul's input.
    fn fused_add_norm(
        &self,
        x: &mut Self::Rows,
        y: &Self::Rows,
        residual: &ResidualAdd<Self>,
        next_norm: Option<&Norm<Self>>,
        out: &mut Self::Operand,
    ) -> Result<()> {
        self.add(x, residual.factor, y, residual.norm)?;
        if residual.scale != 1.0 {
            self.scale(x, residual.scale, None)?;
        }
        self.operand(x, next_norm, out)
    }

    /// Adds `bias` to each row.
    fn add_bias(&self, x: &mut Self::Rows, bias: &Self::Vector) -> Result<()>;

    /// `x *= factor`, then the soft cap `x = cap · tanh(x / cap)` if there is one.
    fn scale(&self, x: &mut Self::Rows, factor: f32, cap: Option<f32>) -> Result<()>;

    /// `out = activation(gate) · up`, where `up` is a matrix and the column of it to start at.
    fn act_and_mul(
        &self,
        activation: Activation,
        gate: &Self::Rows,
        up: (&Self::Rows, usize),
        out: &mut Self::Operand,
    ) -> Result<()>;

    /// `x *= sigmoid(gates)`, with a gate for each column or one for the row.
    fn sigmoid_gate(&self, x: &mut Self::Operand, gates: &Self::Rows) -> Result<()>;

    /// Gathers the rows that need logits.
    fn select(&self, x: &Self::Rows, step: &Step<Self>, out: &mut Self::Rows) -> Result<()>;

    /// Writes RoPE's table: for each row, the cosines and then the sines of its position times each
    /// frequency.
    fn cos_sin(&self, rope: &Rope<Self>, step: &Step<Self>, out: &mut Self::Rows) -> Result<()>;

    /// Applies QK-norm and RoPE to `qkv` in place. With a cache, a row holds queries, keys and values, and
    /// the writes and copies of the numbered pool are applied to the cache. Without one, a row holds queries
    /// alone. Only the queries can be read afterwards.
    ///
    /// A stored value is always finite. Attention weighs the slots that a row does not see by zero,
    /// so a NaN there would reach earlier rows and other sequences. A head whose value is not finite
    /// gets a finite one and a NaN for its key, which reaches exactly the rows that see it.
    fn rope_and_store(
        &self,
        qkv: &mut Self::Rows,
        transform: &HeadTransform<Self>,
        store: Option<(&mut Self::Cache, &Step<Self>, usize)>,
    ) -> Result<()>;

    /// Runs the step's attention of the given index. The queries are the first columns of `qkv`. An attention
    /// sink is one more score in a head's softmax, which has no value.
    fn attend(
        &self,
        qkv: &Self::Rows,
        cache: &Self::Cache,
        attention: (&Step<Self>, usize),
        sinks: Option<&Self::Vector>,
        out: &mut Self::Operand,
    ) -> Result<()>;

    /// Applies RoPE to as many of the last columns of `x` as `cos_sin` has, and then applies the writes and
    /// copies of the numbered pool to the cache. `x` is overwritten. The columns before those are a value, which
    /// is kept finite as in [`Self::rope_and_store`].
    fn store_latent(
        &self,
        x: &mut Self::Rows,
        cos_sin: &Self::Rows,
        cache: &mut Self::LatentCache,
        pool: (&Step<Self>, usize),
    ) -> Result<()>;

    /// The indexer of sparse attention. A row scores each position that it sees in the step's attention of the
    /// given index, by `Σ weight · relu(query · key)` over its heads, and gets the `top_k` best in ascending
    /// order. Ties go to the earlier position. A row that sees no more than that gets `0..top_k`.
    fn select_positions(
        &self,
        queries_and_weights: [&Self::Rows; 2],
        keys: &Self::LatentCache,
        attention: (&Step<Self>, usize),
        top_k: usize,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Runs the step's latent attention of the given index, over all that a row sees or its `selection` of that.
    /// The queries are in the latents' space, and so is the output.
    fn attend_latent(
        &self,
        queries: &Self::Rows,
        cache: &Self::LatentCache,
        attention: (&Step<Self>, usize),
        selection: Option<&Self::Rows>,
        out: &mut Self::Operand,
    ) -> Result<()>;

    /// Advances the states through the step's [`StateRun`](crate::StateRun)s, and writes each row's output.
    /// `x` is overwritten.
    fn recurrence(
        &self,
        x: &mut Self::Rows,
        layer: &Recurrence<Self>,
        states: &mut Self::States,
        step: &Step<Self>,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// Routes each row to its top-k experts by the `router` logits, and sums their weighted outputs.
    fn experts(
        &self,
        x: &Self::Operand,
        router: &Self::Rows,
        experts: &Self::Moe,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// `out = x · headᵀ`, scaled and capped as by [`Self::scale`]. It may only be sampled from or downloaded.
    fn logits(
        &self,
        x: &Self::Operand,
        head: &Self::Matrix,
        (factor, cap): (f32, Option<f32>),
        out: &mut Self::Rows,
    ) -> Result<()> {
        self.linear(x, head, out)?;
        self.scale(out, factor, cap)
    }

    /// Samples a token for each row of `logits`, or gives [`SampledToken::NOT_FINITE`] for it.
    fn sample(&self, logits: &Self::Rows, requests: &[SampleRequest]) -> Result<Vec<SampledToken>>;
}
