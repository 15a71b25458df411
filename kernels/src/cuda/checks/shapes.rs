//! The shapes at which the kernels are checked.

use serde::{Deserialize, Serialize};

use crate::{Activation, ExpertGroups, Heads, Layout, RecurrentShape};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MoeShape {
    pub hidden: usize,
    pub width: usize,
    pub count: usize,
    pub top_k: usize,
    pub groups: Option<ExpertGroups>,
    pub has_correction_bias: bool,
    pub has_biases: bool,
    /// The layouts of the gate and up projections, and of the down projections, unless they are bf16.
    pub layouts: [Option<Layout>; 2],
    pub activation: Activation,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LatentShape {
    pub heads: usize,
    pub rank: usize,
    pub rope_size: usize,
    /// The size of a query before it is taken into the latents' space, and of a value after it is taken out.
    pub query_size: usize,
    pub value_size: usize,
    /// The number of positions that a row selects, in sparse attention.
    pub top_k: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IndexerShape {
    pub heads: usize,
    pub size: usize,
    pub top_k: usize,
}

/// The distinct shapes that some models give each operation.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Shapes {
    /// The inputs and outputs of each matrix.
    pub matmuls: Vec<(usize, usize)>,
    /// The width of a row, and of the runs that are normed in it.
    pub norms: Vec<(usize, usize)>,
    pub gates: Vec<(usize, Activation)>,
    /// The heads and the sliding window of each attention.
    pub attentions: Vec<(Heads, Option<usize>)>,
    pub latents: Vec<LatentShape>,
    pub indexers: Vec<IndexerShape>,
    pub recurrences: Vec<RecurrentShape>,
    pub moes: Vec<MoeShape>,
    /// The layout and the outputs of each narrow matrix.
    pub narrow: Vec<(Layout, usize)>,
    pub vocabularies: Vec<usize>,
    /// Whether to put the data of embeddings, caches and states past their 2^32nd value, in up to 16 GiB.
    /// candle's kernels index in 32 bits and cannot pass that test.
    pub large_offsets: bool,
}
