//! The weights and routing rule of a mixture-of-experts (MoE) layer.

use candle_core::Tensor;
use serde::{Deserialize, Serialize};

use crate::{Activation, Backend};

pub struct Experts<B: Backend> {
    pub up: UpProjections<B>,
    pub down: Vec<B::Matrix>,
    /// A factor on each expert's routing weight.
    pub scales: Vec<f32>,
    /// Without this bias, the `top_k` highest logits win and are weighted by their softmax. With it, experts
    /// are ranked by `sigmoid(logit) + bias` and weighted by their renormalised sigmoids.
    pub correction_bias: Option<Vec<f32>>,
    /// The biases of the up projections and of the down projections, with a row for each expert.
    pub biases: Option<[Tensor; 2]>,
    pub top_k: usize,
    pub groups: Option<ExpertGroups>,
    pub activation: Activation,
}

/// Group-limited routing: the experts form `count` equal groups, ranked by the sum of their two best scores, and
/// only those of the `kept` best groups can win.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ExpertGroups {
    pub count: usize,
    pub kept: usize,
}

/// Each expert's first matrix, in the form that [its activation](Activation::is_gated) needs.
pub enum UpProjections<B: Backend> {
    Gated(Vec<B::GatedMatrix>),
    Ungated(Vec<B::Matrix>),
}

/// The up projections of a layer's experts, and their down projections.
pub type ExpertMatrices<B> = (UpProjections<B>, Vec<<B as Backend>::Matrix>);

impl<B: Backend> UpProjections<B> {
    pub(crate) fn empty(activation: Activation) -> Self {
        if activation.is_gated() { Self::Gated(Vec::new()) } else { Self::Ungated(Vec::new()) }
    }
}
