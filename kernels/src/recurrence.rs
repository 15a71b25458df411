//! Recurrent layers: a causal convolution with SiLU, and then a linear recurrence with one state for all that
//! came before.

use serde::{Deserialize, Serialize};

use crate::Backend;

/// How a token changes a head's state `S`. The head's output is then `Sᵀ·query`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Rule {
    /// `S ← decay·S`, then `S ← S + key ⊗ sigmoid(strength)·(value − Sᵀ·key)`, with L2-normalised queries and
    /// keys.
    GatedDelta,
    /// `S ← decay·S + key ⊗ step·value`, where `step` is the softplus in the decay, and `skip·value` joins the
    /// output. Mamba-2 calls the query C, the key B and the value x. The strength's logit is not read.
    Mamba2,
}

/// The heads of a recurrent layer. An input row holds queries, keys and values, then the logit of each value
/// head's write strength, then the logit of each one's decay.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RecurrentShape {
    pub rule: Rule,
    pub key_heads: usize,
    pub key_size: usize,
    pub value_heads: usize,
    pub value_size: usize,
}

impl RecurrentShape {
    /// The kernel size of the causal convolution.
    pub const CONV_KERNEL: usize = 4;
    /// The epsilon of the L2 norm of queries and keys.
    pub(crate) const EPSILON: f32 = 1e-6;

    pub fn key_width(&self) -> usize {
        self.key_heads * self.key_size
    }

    pub fn value_width(&self) -> usize {
        self.value_heads * self.value_size
    }

    /// The number of columns that are convolved: queries, keys and values.
    pub fn channels(&self) -> usize {
        2 * self.key_width() + self.value_width()
    }

    pub fn row_width(&self) -> usize {
        self.channels() + 2 * self.value_heads
    }

    /// The size of the recurrent state, which is a matrix for each value head in the backend's own layout.
    pub(crate) fn matrix_values(&self) -> usize {
        self.value_width() * self.key_size
    }

    /// The size of one state slot: the recurrent state, then the convolution's last inputs.
    pub fn state_values(&self) -> usize {
        self.matrix_values() + (Self::CONV_KERNEL - 1) * self.channels()
    }
}

pub struct Recurrence<B: Backend> {
    pub shape: RecurrentShape,
    /// The convolution's weights as `[CONV_KERNEL, channels]`, the oldest position first.
    pub conv_weights: B::Vector,
    pub conv_biases: B::Vector,
    /// A head's state decays by `exp(-rate · softplus(logit + bias))`.
    pub decay_rates: B::Vector,
    pub decay_biases: B::Vector,
    /// Each value head's factor on the skip connection of [`Rule::Mamba2`].
    pub skips: B::Vector,
}
