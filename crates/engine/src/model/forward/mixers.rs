//! How a layer sees earlier positions. Each mixer has two halves: the first updates the layer's state with every
//! row, and the second, which may be left only the rows that sample, writes the input of the output projection.

use std::mem::swap;

use anyhow::{Result, bail};
use ibb_kernels::{Activation, Backend, HeadTransform, Heads, Rule};

use super::layer::{Activations, LayerForward};
use crate::kv_cache::budget::PoolSize;
use crate::model::config::spec::{KvSource, LatentAttention, Mixer, Selection, SelfAttention};
use crate::model::weights::layers::{AttentionWeights, LatentWeights, MixerWeights, RecurrentWeights};

/// What one layer keeps of earlier positions.
pub enum LayerState<B: Backend> {
    /// The layer reads another's KV cache.
    Borrowed,
    Kv(B::Cache),
    Latents {
        latents: B::LatentCache,
        index_keys: Option<B::LatentCache>,
    },
    Recurrent(B::States),
}

impl<B: Backend> LayerState<B> {
    pub fn new(backend: &B, mixer: &Mixer, PoolSize { pages, .. }: PoolSize) -> Result<Self> {
        Ok(match mixer {
            Mixer::Attention(SelfAttention { source: KvSource::Layer(_), .. }) => Self::Borrowed,
            Mixer::Attention(attention) => Self::Kv(backend.cache(attention.heads, pages)?),
            Mixer::Latent(attention) => Self::Latents {
                latents: backend.latent_cache(attention.width(), pages)?,
                index_keys: attention
                    .indexer()
                    .map(|indexer| backend.latent_cache(indexer.size, pages))
                    .transpose()?,
            },
            Mixer::Recurrent(shape) => Self::Recurrent(backend.states(*shape, pages)?),
        })
    }
}

const MISMATCH: &str = "a layer's weights or state are not of its kind";

impl<B: Backend> LayerForward<'_, B> {
    /// The first half, for a state in the numbered pool.
    pub fn update_state(
        &mut self,
        (mixer, weights): (&Mixer, &MixerWeights<B>),
        state: &mut LayerState<B>,
        pool: usize,
    ) -> Result<()> {
        match (mixer, weights, state) {
            (Mixer::Attention(attention), MixerWeights::Attention(weights), LayerState::Kv(cache)) => {
                self.project_heads(attention, weights, Some((cache, pool)))
            }
            (Mixer::Attention(attention), MixerWeights::Attention(weights), _) => {
                self.project_heads(attention, weights, None)
            }
            (_, MixerWeights::Latent(weights), LayerState::Latents { latents, index_keys }) => {
                self.store_latents(weights, latents, index_keys.as_mut(), pool)
            }
            (_, MixerWeights::Recurrent(weights), LayerState::Recurrent(states)) => {
                self.advance(weights, states)
            }
            _ => bail!(MISMATCH),
        }
    }

    /// The second half. `index` is that of the layer among the step's attentions, if it has one.
    pub fn mix(
        &mut self,
        (mixer, weights): (&Mixer, &MixerWeights<B>),
        state: &LayerState<B>,
        index: usize,
    ) -> Result<()> {
        match (mixer, weights, state) {
            (_, MixerWeights::Attention(weights), LayerState::Kv(cache)) => {
                self.attend(weights, cache, index)
            }
            (
                Mixer::Latent(attention),
                MixerWeights::Latent(weights),
                LayerState::Latents { latents, index_keys },
            ) => self.attend_latents((attention, weights), latents, index_keys.as_ref(), index),
            (Mixer::Recurrent(shape), MixerWeights::Recurrent(weights), _) => {
                self.gate_recurrent(shape.rule, weights)
            }
            _ => bail!(MISMATCH),
        }
    }

    /// Projects queries, keys and values, and applies rope. `store` is the layer's own KV cache, if it has
    /// one, with its pool.
    fn project_heads(
        &mut self,
        attention: &SelfAttention,
        weights: &AttentionWeights<B>,
        store: Option<(&mut B::Cache, usize)>,
    ) -> Result<()> {
        self.project(&weights.qkv)?;
        let Self { backend, step, activations, .. } = self;
        if let Some(bias) = &weights.qkv_bias {
            backend.add_bias(&mut activations.projected, bias)?;
        }
        for (norm, first) in weights.whole_norms.iter().flatten().zip([0, attention.heads.query_width()]) {
            backend.norm_columns(&mut activations.projected, first, norm)?;
        }
        let transform = HeadTransform {
            heads: attention.heads,
            query_norm: weights.query_norm.as_ref(),
            key_norm: weights.key_norm.as_ref(),
            value_norm: weights.value_norm.as_ref(),
            cos_sin: attention.rope.map(|ropes| ropes.map(|rope| &activations.cos_sin[rope])),
        };
        backend.rope_and_store(
            &mut activations.projected,
            &transform,
            store.map(|(cache, pool)| (cache, *step, pool)),
        )
    }

    fn attend(&mut self, weights: &AttentionWeights<B>, cache: &B::Cache, index: usize) -> Result<()> {
        let Self { backend, step, activations, .. } = self;
        backend.attend(
            &activations.projected,
            cache,
            (step, index),
            weights.sinks.as_ref(),
            &mut activations.inner,
        )?;
        self.sigmoid_gate(weights.gate.as_ref())
    }

    fn store_latents(
        &mut self,
        weights: &LatentWeights<B>,
        latents: &mut B::LatentCache,
        index_keys: Option<&mut B::LatentCache>,
        pool: usize,
    ) -> Result<()> {
        let (backend, pool) = (self.backend, (self.step, pool));
        self.project(&weights.latents)?;
        let Activations { projected, cos_sin, .. } = &mut *self.activations;
        backend.norm_columns(projected, 0, &weights.latent_norm)?;
        backend.store_latent(projected, &cos_sin[LatentAttention::KEY_ROPE], latents, pool)?;
        let Some((indexer, index_keys)) = weights.indexer.as_ref().zip(index_keys) else { return Ok(()) };
        self.project(&indexer.keys)?;
        let Activations { projected, cos_sin, .. } = &mut *self.activations;
        backend.norm(projected, &indexer.key_norm)?;
        backend.add_bias(projected, &indexer.key_bias)?;
        backend.store_latent(projected, &cos_sin[LatentAttention::INDEX_ROPE], index_keys, pool)
    }

    fn attend_latents(
        &mut self,
        (attention, weights): (&LatentAttention, &LatentWeights<B>),
        latents: &B::LatentCache,
        index_keys: Option<&B::LatentCache>,
        index: usize,
    ) -> Result<()> {
        let (backend, planned) = (self.backend, (self.step, index));
        let Activations {
            cos_sin,
            normed,
            projected,
            inner,
            spare,
            reduced,
            latent_queries,
            selection,
            projector,
            ..
        } = &mut *self.activations;
        let mut query_input = &*normed;
        if let Some((reduction, norm)) = &weights.query_reduction {
            projector.linear(backend, normed, reduction, projected)?;
            backend.operand(projected, Some(norm), reduced)?;
            query_input = reduced;
        }
        let rotate = |queries: &mut B::Rows, query: usize, size: usize, rope: usize| {
            let (heads, cos_sin) = (Heads { query, key_value: 1, size }, Some([&cos_sin[rope]; 2]));
            let transform =
                HeadTransform { heads, query_norm: None, key_norm: None, value_norm: None, cos_sin };
            backend.rope_and_store(queries, &transform, None)
        };
        if let (Some(indexer), Some(own), Some(keys)) = (attention.indexer(), &weights.indexer, index_keys) {
            projector.linear(backend, query_input, &own.queries, projected)?;
            rotate(projected, indexer.heads, indexer.size, LatentAttention::INDEX_ROPE)?;
            projector.linear(backend, normed, &own.head_weights, spare)?;
            backend.select_positions([projected, spare], keys, planned, indexer.top_k, selection)?;
        }
        projector.linear(backend, query_input, &weights.queries, projected)?;
        rotate(projected, attention.heads, attention.query_size(), LatentAttention::QUERY_ROPE)?;
        backend.operand(projected, None, inner)?;
        backend.linear_by_head(inner, &weights.to_latents, latent_queries)?;
        let selection = (attention.selection != Selection::All).then_some(&*selection);
        backend.attend_latent(latent_queries, latents, planned, selection, inner)?;
        backend.linear_by_head(inner, &weights.to_values, projected)?;
        backend.operand(projected, None, inner)
    }

    /// Leaves the recurrence's output as the projected rows.
    fn advance(&mut self, weights: &RecurrentWeights<B>, states: &mut B::States) -> Result<()> {
        self.project(&weights.projection)?;
        let Activations { projected, spare, .. } = &mut *self.activations;
        self.backend.recurrence(projected, &weights.recurrence, states, self.step, spare)?;
        swap(projected, spare);
        Ok(())
    }

    fn gate_recurrent(&mut self, rule: Rule, weights: &RecurrentWeights<B>) -> Result<()> {
        let Activations { normed, projected, spare: gate, inner, projector, .. } = &mut *self.activations;
        projector.linear(self.backend, normed, &weights.gate, gate)?;
        match rule {
            Rule::GatedDelta => {
                self.backend.norm(projected, &weights.norm)?;
                self.backend.act_and_mul(Activation::Silu, gate, (projected, 0), inner)
            }
            Rule::Mamba2 => self.backend.gated_norm(projected, gate, &weights.norm, inner),
        }
    }
}
