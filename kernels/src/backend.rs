//! The operations that a decoder is made of.

use anyhow::Result;
use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use crate::{Batch, Draw, Row};

/// The error, found with `anyhow::Error::is`, of an operation that may succeed with fewer rows.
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

    /// Query heads that read one key head.
    pub fn group(&self) -> usize {
        self.query / self.key_value
    }
}

/// RMS normalisation of each run of `width` columns.
pub struct Norm<B: Backend> {
    pub weight: B::Vector,
    pub width: usize,
    pub epsilon: f32,
}

/// What happens to each head between its projection and attention: its norm, then rope.
pub struct HeadTransform<'a, B: Backend> {
    pub heads: Heads,
    pub query_norm: Option<&'a Norm<B>>,
    pub key_norm: Option<&'a Norm<B>>,
    pub value_norm: Option<&'a Norm<B>>,
    /// From [`Backend::angles`]. Column `i` of a head turns with column `i + size / 2`.
    pub angles: Option<&'a B::Rows>,
}

/// Causal attention of `rows` over their pages.
#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub heads: Heads,
    pub scale: f32,
    pub window: Option<usize>,
    pub rows: &'a [Row],
    pub tables: &'a [u32],
}

/// A step's integers, as the host has them and as [`Backend::begin`] laid them out for the device.
pub struct Step<'a, B: Backend> {
    pub batch: &'a Batch,
    pub attentions: &'a [Attention<'a>],
    pub plan: &'a B::Plan,
}

/// How a branch `y` joins the residual: `x = (x + factor · norm(y)) · scale`.
pub struct Join<'a, B: Backend> {
    pub norm: Option<&'a Norm<B>>,
    pub factor: f32,
    pub scale: f32,
}

/// A mixture of gated feed-forward experts.
pub struct Experts<B: Backend> {
    pub gate_up: Vec<B::GatedMatrix>,
    pub down: Vec<B::Matrix>,
    /// Per expert, a factor on its routing weight.
    pub scales: Vec<f32>,
    pub chosen: usize,
    pub activation: Activation,
}

/// An implementation of the decoder's operations. Every `out` is resized to fit and keeps its
/// allocation from step to step.
pub trait Backend: Send + Sync + Sized + 'static {
    /// Activations: one row a token.
    type Rows: Send + Sync;
    /// Activations in the form that products read, which may be rounded to bf16. The operation
    /// before a product writes this form itself.
    type Operand: Send + Sync;
    /// Weights, `[outputs, inputs]`.
    type Matrix: Send + Sync;
    /// A gate's weights and an up projection's.
    type GatedMatrix: Send + Sync;
    type Vector: Send + Sync;
    /// One layer's pages of keys and values.
    type Cache: Send + Sync;
    type Mixture: Send + Sync;
    /// What the operations of one step need to know of its batch.
    type Plan: Default + Send + Sync;

    fn matrix(&self, weights: &Tensor) -> Result<Self::Matrix>;
    fn gated_matrix(&self, gate_then_up: &Tensor) -> Result<Self::GatedMatrix>;
    fn vector(&self, values: &Tensor) -> Result<Self::Vector>;
    fn mixture(&self, experts: Experts<Self>) -> Result<Self::Mixture>;
    fn cache(&self, heads: Heads, pages: usize) -> Result<Self::Cache>;
    fn empty(&self) -> Result<Self::Rows>;
    fn empty_operand(&self) -> Result<Self::Operand>;
    /// From a matrix on the host.
    fn write(&self, values: &Tensor, out: &mut Self::Rows) -> Result<()>;
    /// To an f32 matrix on the host.
    fn download(&self, x: &Self::Rows) -> Result<Tensor>;

    fn upload(&self, values: &Tensor) -> Result<Self::Rows> {
        let mut rows = self.empty()?;
        self.write(values, &mut rows).map(|()| rows)
    }

    /// Returns once the operations so far are done.
    fn wait(&self) -> Result<()> {
        Ok(())
    }

    /// Frees what operations keep for their own use, after memory has run out.
    fn release_workspace(&self) {}

    /// Starts a step that attends in the given ways. A device gets all of its integers here, at once.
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

    /// `out = x`, or its norm.
    fn operand(&self, x: &Self::Rows, norm: Option<&Norm<Self>>, out: &mut Self::Operand) -> Result<()>;

    /// `out = x · weightsᵀ`.
    fn linear(&self, x: &Self::Operand, weights: &Self::Matrix, out: &mut Self::Rows) -> Result<()>;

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

    fn norm(&self, x: &mut Self::Rows, norm: &Norm<Self>) -> Result<()>;

    /// `x += factor · y`, or the norm of `y`.
    fn add(&self, x: &mut Self::Rows, factor: f32, y: &Self::Rows, norm: Option<&Norm<Self>>) -> Result<()>;

    /// Joins `y` to `x`, and makes the next operand of the sum.
    fn join(
        &self,
        x: &mut Self::Rows,
        y: &Self::Rows,
        join: &Join<Self>,
        next_norm: Option<&Norm<Self>>,
        out: &mut Self::Operand,
    ) -> Result<()> {
        self.add(x, join.factor, y, join.norm)?;
        if join.scale != 1.0 {
            self.scale(x, join.scale, None)?;
        }
        self.operand(x, next_norm, out)
    }

    /// `x *= factor`, then `x = cap · tanh(x / cap)` if there is a cap.
    fn scale(&self, x: &mut Self::Rows, factor: f32, cap: Option<f32>) -> Result<()>;

    /// `out = activation(gate) · up`, with the columns of `up` that start at the given one.
    fn gated(
        &self,
        activation: Activation,
        gate: &Self::Rows,
        up: (&Self::Rows, usize),
        out: &mut Self::Operand,
    ) -> Result<()>;

    /// The rows that sample.
    fn select(&self, x: &Self::Rows, step: &Step<Self>, out: &mut Self::Rows) -> Result<()>;

    /// Per row, the cosines and then the sines of its position times each frequency.
    fn angles(&self, frequencies: &Self::Vector, step: &Step<Self>, out: &mut Self::Rows) -> Result<()>;

    /// Transforms the heads of `qkv` in place. With a cache, a row holds queries, keys and
    /// values, and the numbered pool's writes and copies are applied; without one it holds queries
    /// alone. Only the queries can be read afterwards.
    fn rope_and_store(
        &self,
        qkv: &mut Self::Rows,
        transform: &HeadTransform<Self>,
        store: Option<(&mut Self::Cache, &Step<Self>, usize)>,
    ) -> Result<()>;

    /// The step's attention of that index. The queries are the first columns of `qkv`.
    fn attend(
        &self,
        qkv: &Self::Rows,
        cache: &Self::Cache,
        attention: (&Step<Self>, usize),
        out: &mut Self::Operand,
    ) -> Result<()>;

    /// Sends each row to the experts with the highest `router` logits, and sums their outputs
    /// by the softmax of those logits.
    fn experts(
        &self,
        x: &Self::Operand,
        router: &Self::Rows,
        experts: &Self::Mixture,
        out: &mut Self::Rows,
    ) -> Result<()>;

    /// One token for each row of `logits`.
    fn sample(&self, logits: &Self::Rows, draws: &[Draw]) -> Result<Vec<u32>>;
}
