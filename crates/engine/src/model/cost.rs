//! The FLOPs and the memory traffic of a step, counted from a model's shapes alone. Only matmuls, attention
//! and recurrence count, and only where the result is used.

use std::ops::{Add, Mul};
use std::sync::Arc;

use anyhow::{Result, ensure};
use ibb_files::gguf::Gguf;
use ibb_kernels::{PAGE_TOKENS, Rule};

use super::config::spec::{LatentAttention, Layer, Mixer, ModelSpec};
use super::weights::stats::Tally;
use super::weights::stored_model::StoredModel;
use crate::kv_cache::budget::{PoolCost, PoolKind};

const VALUE_BYTES: usize = 2;
/// No model comes near this size, and below it no sum of sizes overflows.
const MAX_WEIGHT_BYTES: f64 = (1_u64 << 48) as f64;

/// The amounts of a step. They are fractions where the step stands for the mean of many.
#[derive(Clone, Debug, Default)]
pub struct StepShape {
    /// The rows that do not sample.
    pub prompt_rows: f64,
    pub sampled_rows: f64,
    /// What the rows read of each of [`ModelSpec::pools`].
    pub pools: Vec<PoolReads>,
}

/// In the recurrent pool, a sequence's state counts as its one key and its one token.
#[derive(Clone, Copy, Debug, Default)]
pub struct PoolReads {
    /// The keys that the rows attend to, summed over the rows that do not sample.
    pub prompt_keys: f64,
    /// The same sum over the rows that sample.
    pub sampled_keys: f64,
    /// The distinct tokens whose keys and values are read.
    pub tokens: f64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Work {
    pub flops: f64,
    /// The bytes that are read from memory.
    pub bytes: f64,
    /// The narrow weights, which must be unpacked.
    pub quantised: f64,
}

/// The kinds of work that reach different shares of a device's peak.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kernel {
    Matmul,
    Experts,
    Attention,
    Recurrence,
}

/// Some of a model's operations, with the FLOPs that one row takes in them and the bytes of their weights.
#[derive(Clone, Default)]
struct Part {
    matrices: Work,
    /// All experts, as if a row were routed to every one.
    experts: Work,
    /// For each pool, the FLOPs of one query with one key, and the bytes of one token.
    pools: Vec<Work>,
}

#[derive(Clone)]
pub struct Cost {
    pub spec: ModelSpec,
    /// The bytes that the loaded weights take.
    pub weight_bytes: usize,
    /// The bytes of each layer of a model that is split. The first layer includes the embedding, and the last the
    /// head.
    pub layer_bytes: Vec<usize>,
    /// The same two if every weight were in bf16.
    pub plain_bytes: (usize, Vec<usize>),
    pub pools: Vec<PoolCost>,
    /// Each layer's share of a sampled row's matmuls. The last layer includes the head.
    pub layer_shares: Vec<f64>,
    every_row: Part,
    /// What follows the keys and values of the last layer that stores any.
    sampled_only: Part,
    /// The share of a layer's experts that a row is routed to, which is the same in all layers.
    routed_share: f64,
}

impl Add for Work {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            flops: self.flops + other.flops,
            bytes: self.bytes + other.bytes,
            quantised: self.quantised + other.quantised,
        }
    }
}

impl Mul<f64> for Work {
    type Output = Self;

    fn mul(self, factor: f64) -> Self {
        Self { flops: self.flops * factor, bytes: self.bytes * factor, quantised: self.quantised * factor }
    }
}

fn bf16_matrix(inputs: usize, outputs: usize) -> Work {
    Work { flops: 2.0, bytes: VALUE_BYTES as f64, quantised: 0.0 } * inputs as f64 * outputs as f64
}

impl Work {
    /// The same matmuls in the formats of `tally`, on average.
    fn stored_as(self, tally: Option<Tally>) -> Self {
        let Some(Tally { weights: all @ 1.., narrow_weights, bytes }) = tally else { return self };
        let share = self.flops / 2.0 / all as f64;
        Self { bytes: share * bytes as f64, quantised: share * narrow_weights as f64, ..self }
    }
}

/// A layer's matrices, in bf16.
struct LayerMatrices {
    keys_and_values: Work,
    experts: Work,
    rest: Work,
}

impl LayerMatrices {
    fn of(spec: &ModelSpec, layer: &Layer) -> Self {
        let hidden = spec.hidden;
        // A branch projects the residual `projections` times to its width, and once back.
        let branch = |width: usize, projections: usize| {
            bf16_matrix(hidden, projections * width) + bf16_matrix(width, hidden)
        };
        let (keys_and_values, mixer) = match &layer.mixer {
            Mixer::Attention(attention) => {
                let stored = if layer.kv_source_layer().is_none() { attention.heads.key_width() } else { 0 };
                let projections = 1 + usize::from(spec.attention.gate.is_some());
                (bf16_matrix(hidden, 2 * stored), branch(attention.heads.query_width(), projections))
            }
            Mixer::Latent(attention) => latent_matrices(hidden, attention),
            Mixer::Recurrent(shape) => {
                (bf16_matrix(hidden, shape.row_width()), branch(shape.value_width(), 1))
            }
        };
        let up_matrices = 1 + usize::from(spec.activation.is_gated());
        let others = [
            layer.experts.and_then(|moe| moe.latent).map(|latent| branch(latent, 1)),
            layer.mlp.map(|mlp| branch(mlp.width, up_matrices) + bf16_matrix(hidden, mlp.gate.iter().len())),
            layer.experts.map(|moe| bf16_matrix(hidden, moe.count)),
            spec.per_layer_input.map(|width| branch(width, 1)),
        ];
        Self {
            keys_and_values,
            experts: layer.experts.map_or(Work::default(), |moe| {
                bf16_matrix(moe.latent.unwrap_or(hidden), (up_matrices + 1) * moe.width) * moe.count as f64
            }),
            rest: others.into_iter().flatten().fold(mixer, Work::add),
        }
    }
}

/// The matrices that give what the caches store, and the others.
fn latent_matrices(hidden: usize, attention: &LatentAttention) -> (Work, Work) {
    let LatentAttention { heads, query_rank, rank, value_size, .. } = *attention;
    let (index_heads, index_size) =
        attention.indexer().map_or((0, 0), |indexer| (indexer.heads, indexer.size));
    let others = [
        (hidden, query_rank.unwrap_or(0) + index_heads),
        (query_rank.unwrap_or(hidden), heads * attention.query_size() + index_heads * index_size),
        (attention.query_size(), heads * attention.width()),
        (rank, heads * value_size),
        (heads * value_size, hidden),
    ];
    let others = others.into_iter().map(|(inputs, outputs)| bf16_matrix(inputs, outputs));
    (bf16_matrix(hidden, attention.width() + index_size), others.fold(Work::default(), Work::add))
}

/// What a layer spends on one token of its pool. Sparse attention is counted as if it kept every token, so for
/// contexts longer than its selection this is an upper bound.
fn pool_work(layer: &Layer) -> Work {
    let (multiplications, bytes) = match &layer.mixer {
        Mixer::Attention(attention) => {
            (2 * attention.heads.query_width(), 2 * attention.heads.key_width() * VALUE_BYTES)
        }
        Mixer::Latent(attention) => {
            let of_indexer = attention.indexer().map_or(0, |indexer| indexer.heads * indexer.size);
            (
                attention.heads * (attention.width() + attention.rank) + of_indexer,
                layer.cost().page_bytes / PAGE_TOKENS,
            )
        }
        // A state is read and then written. It is multiplied to update it and for the output, and by the delta rule
        // also to recall a value.
        Mixer::Recurrent(shape) => {
            let uses = 2 + usize::from(shape.rule == Rule::GatedDelta);
            (uses * shape.value_width() * shape.key_size, 2 * layer.cost().page_bytes)
        }
    };
    Work { flops: 2.0 * multiplications as f64, bytes: bytes as f64, quantised: 0.0 }
}

impl Cost {
    pub fn new(stored: &StoredModel) -> Result<Self> {
        let layers = || stored.layers.iter().map(|layer| layer.all);
        Ok(Self {
            weight_bytes: stored.weight_bytes,
            layer_bytes: layers().map(|layer| layer.bytes).collect(),
            plain_bytes: (stored.whole.plain_bytes(), layers().map(Tally::plain_bytes).collect()),
            ..Self::count(stored.spec.clone(), Some(stored))?
        })
    }

    /// Needs no checkpoint, and takes a quantised one to be as its config says.
    pub fn of_spec(spec: ModelSpec) -> Result<Self> {
        Self::of_outline(spec, None)
    }

    pub(super) fn of_outline(spec: ModelSpec, gguf: Option<&Arc<Gguf>>) -> Result<Self> {
        // This also refuses sizes whose sums would overflow.
        let plain = Self::count(spec, None)?;
        if gguf.is_none() && plain.spec.scheme.is_none() && plain.spec.quantisation.is_none() {
            return Ok(plain);
        }
        Self::new(&StoredModel::outline(plain.spec, gguf)?)
    }

    /// Without `formats` every matrix is in bf16. The sizes leave out norms and biases.
    fn count(spec: ModelSpec, formats: Option<&StoredModel>) -> Result<Self> {
        let pools = spec.pools();
        let last_storing = spec.layers.iter().rposition(|layer| layer.kv_source_layer().is_none());
        let is_paged = |&last: &usize| spec.layers[last].cost().kind != PoolKind::Recurrent;
        let first_sampled_only = last_storing.filter(is_paged).unwrap_or(usize::MAX);
        let moe = spec.layers.iter().find_map(|layer| layer.experts);
        let routed_share = moe.map_or(1.0, |moe| moe.top_k as f64 / moe.count as f64);

        let mut every_row = Part { pools: vec![Work::default(); pools.len()], ..Part::default() };
        let mut sampled_only = every_row.clone();
        let mut bytes = Vec::new();
        let mut flops = Vec::new();
        for (index, layer) in spec.layers.iter().enumerate() {
            let LayerMatrices { keys_and_values, experts, rest } = LayerMatrices::of(&spec, layer);
            let sizes = formats.map(|stored| &stored.layers[index]);
            let [keys_and_values, rest] =
                [keys_and_values, rest].map(|work| work.stored_as(sizes.map(|sizes| sizes.dense)));
            let experts = experts.stored_as(sizes.map(|sizes| sizes.experts));
            every_row.matrices = every_row.matrices + keys_and_values;
            let part = if index < first_sampled_only { &mut every_row } else { &mut sampled_only };
            part.matrices = part.matrices + rest;
            part.experts = part.experts + experts;
            if let Some(pool) = pools.iter().position(|pool| pool.kind == layer.cost().kind) {
                part.pools[pool] = part.pools[pool] + pool_work(layer);
            }
            bytes.push((keys_and_values + experts + rest).bytes);
            flops.push((keys_and_values + experts * routed_share + rest).flops);
        }

        let head = bf16_matrix(spec.hidden, spec.vocabulary).stored_as(formats.map(|stored| stored.head));
        let layer_inputs = spec.per_layer_input.unwrap_or(0) * spec.layers.len();
        let input_projection = bf16_matrix(spec.hidden, layer_inputs);
        every_row.matrices = every_row.matrices + input_projection;
        sampled_only.matrices = sampled_only.matrices + head;
        let last = spec.layers.len() - 1;
        bytes[0] += (head + input_projection + bf16_matrix(spec.vocabulary, layer_inputs)).bytes;
        bytes[last] += head.bytes;
        flops[last] += head.flops;
        let weight_bytes = bytes.iter().sum::<f64>() - if spec.tied_head { head.bytes } else { 0.0 };
        ensure!(weight_bytes < MAX_WEIGHT_BYTES, "its sizes come to more than 256 TiB of weights");
        let all_flops: f64 = flops.iter().sum();
        let layer_bytes = Vec::from_iter(bytes.into_iter().map(|bytes| bytes as usize));
        Ok(Self {
            spec,
            weight_bytes: weight_bytes as usize,
            plain_bytes: (weight_bytes as usize, layer_bytes.clone()),
            layer_bytes,
            pools,
            layer_shares: flops.into_iter().map(|flops| flops / all_flops).collect(),
            every_row,
            sampled_only,
            routed_share,
        })
    }

    /// Gives `visit` the parts of a step's work, which a device does one after another. A step without
    /// rows stands for the reading of the weights that every step must do.
    pub fn each_work(&self, step: &StepShape, mut visit: impl FnMut(Kernel, Work)) {
        let is_sampling = step.sampled_rows > 0.0 || step.prompt_rows == 0.0;
        let parts = [(&self.every_row, 1.0), (&self.sampled_only, 0.0)];
        for (part, of_prompts) in parts.into_iter().take(1 + usize::from(is_sampling)) {
            let rows = step.sampled_rows + of_prompts * step.prompt_rows;
            visit(Kernel::Matmul, Work { flops: part.matrices.flops * rows, ..part.matrices });
            // This is the expected share of distinct experts, if rows are routed evenly and independently.
            let touched = 1.0 - (1.0 - self.routed_share).powf(rows);
            let flops = part.experts.flops * self.routed_share * rows;
            visit(Kernel::Experts, Work { flops, ..part.experts * touched });
            for ((pool, each), reads) in self.pools.iter().zip(&part.pools).zip(&step.pools) {
                let kernel =
                    if pool.kind == PoolKind::Recurrent { Kernel::Recurrence } else { Kernel::Attention };
                // A prompt's rows read their pages together, so only the rows that sample wait for memory.
                visit(kernel, Work { flops: each.flops * of_prompts * reads.prompt_keys, ..Work::default() });
                visit(kernel, Work { flops: each.flops * reads.sampled_keys, ..*each * reads.tokens });
            }
        }
    }

    /// The work of a step of one row, whose sequence has `tokens` tokens with it.
    fn of_one_row(&self, tokens: usize, is_sampled: bool) -> Work {
        let sampled_rows = f64::from(is_sampled);
        let prompt_rows = 1.0 - sampled_rows;
        let reads = |pool: &PoolCost| {
            let tokens = match pool.kind {
                PoolKind::FullAttention => tokens,
                PoolKind::SlidingWindow(window) => tokens.min(window),
                PoolKind::Recurrent => 1,
            } as f64;
            PoolReads { prompt_keys: prompt_rows * tokens, sampled_keys: sampled_rows * tokens, tokens }
        };
        let step = StepShape { prompt_rows, sampled_rows, pools: self.pools.iter().map(reads).collect() };
        let mut total = Work::default();
        self.each_work(&step, |_, work| total = total + work);
        total
    }

    /// The FLOPs of one token.
    pub fn flops(&self, position: usize, is_sampled: bool) -> f64 {
        self.of_one_row(position + 1, is_sampled).flops
    }

    /// The bytes that a decode step of one sequence reads: the weights of its matmuls, and the keys and
    /// values of its `tokens` tokens.
    pub fn step_bytes(&self, tokens: usize) -> f64 {
        self.of_one_row(tokens, true).bytes
    }

    pub fn cache_bytes_per_token(&self) -> usize {
        let paged = self.pools.iter().filter(|pool| pool.kind != PoolKind::Recurrent);
        paged.map(|pool| pool.page_bytes / PAGE_TOKENS).sum()
    }
}
