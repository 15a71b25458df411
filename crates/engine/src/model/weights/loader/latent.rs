//! The weights of latent attention. The matrix that would expand a latent into each head's key and value is
//! absorbed: its keys' half takes the queries into the latents' space, and its values' half takes the output back.

use anyhow::Result;

use super::{NormSettings, WeightLoader, reordered};
use crate::model::config::rope::paired_order;
use crate::model::config::spec::{Indexer, LatentAttention, Selection};
use crate::model::weights::layers::{IndexerWeights, LatentWeights, WeightTypes};
use crate::model::weights::tensors::RowSlice;

/// These norms do not take the model's own epsilon.
const EPSILON: f32 = 1e-6;

/// The rows of `heads` heads, each in the given order.
fn by_head(heads: usize, order: &[u32]) -> Vec<u32> {
    (0..heads as u32).flat_map(|head| order.iter().map(move |row| head * order.len() as u32 + row)).collect()
}

impl LatentAttention {
    fn query_order(&self) -> Vec<u32> {
        paired_order(self.query_size(), self.key_size..self.query_size(), self.is_interleaved)
    }

    fn rope_key_order(&self) -> Vec<u32> {
        paired_order(self.rope_size, 0..self.rope_size, self.is_interleaved)
    }

    /// For each head, the matrix from its query as loaded to one that multiplies a latent and its rope key. Of the
    /// `expansion`, it takes the transpose of the head's key rows, and it passes the rotated columns on.
    fn absorbed_keys(&self, expansion: &[f32]) -> Vec<f32> {
        let (query_order, key_order) = (self.query_order(), self.rope_key_order());
        let mut absorbed = Vec::with_capacity(self.heads * self.width() * self.query_size());
        for head in expansion.chunks((self.key_size + self.value_size) * self.rank) {
            let keys = &head[..self.key_size * self.rank];
            for dimension in 0..self.rank {
                let weight =
                    |&column: &u32| keys.get(column as usize * self.rank + dimension).copied().unwrap_or(0.0);
                absorbed.extend(query_order.iter().map(weight));
            }
            for &rotated in &key_order {
                absorbed.extend(
                    query_order.iter().map(|&column| f32::from(column == self.key_size as u32 + rotated)),
                );
            }
        }
        absorbed
    }

    fn value_rows(&self, expansion: &[f32]) -> Vec<f32> {
        let heads = expansion.chunks((self.key_size + self.value_size) * self.rank);
        heads.flat_map(|head| &head[self.key_size * self.rank..]).copied().collect()
    }
}

impl<P: WeightTypes> WeightLoader<'_, P> {
    fn rows_in_order(&mut self, module: &str, order: Vec<u32>, inputs: usize) -> Result<P::Matrix> {
        let part = RowSlice { taken: Some(order.clone()), ..self.part(module, order.len()) };
        self.source.matrix(&[part], self.model.matrix_input(inputs))
    }

    fn inner_norm(&mut self, module: &str, width: usize) -> Result<P::Norm> {
        let weight = self.norm_weight(module, width)?;
        self.source.norm(&weight, NormSettings { width, epsilon: EPSILON, subtract_mean: false })
    }

    pub(super) fn latent(&mut self, attention: &LatentAttention) -> Result<LatentWeights<P>> {
        let LatentAttention { heads, query_rank, rank, key_size, value_size, .. } = *attention;
        let hidden = self.model.hidden;
        let rope_key = attention.rope_key_order().into_iter().map(|row| rank as u32 + row);
        let reduction = |rank: usize| -> Result<_> {
            Ok((
                self.linear("self_attn.q_a_proj", rank, hidden)?,
                self.inner_norm("self_attn.q_a_layernorm", rank)?,
            ))
        };
        let query_reduction = query_rank.map(reduction).transpose()?;
        let query_module = if query_rank.is_some() { "self_attn.q_b_proj" } else { "self_attn.q_proj" };
        let query_inputs = query_rank.unwrap_or(hidden);
        let expansion = self.part("self_attn.kv_b_proj", heads * (key_size + value_size));
        Ok(LatentWeights {
            latents: self.rows_in_order(
                "self_attn.kv_a_proj_with_mqa",
                (0..rank as u32).chain(rope_key).collect(),
                hidden,
            )?,
            latent_norm: self.inner_norm("self_attn.kv_a_layernorm", rank)?,
            query_reduction,
            queries: self.rows_in_order(
                query_module,
                by_head(heads, &attention.query_order()),
                query_inputs,
            )?,
            to_latents: self.source.derived_matrix(
                (&expansion, rank),
                [heads * attention.width(), attention.query_size()],
                &|expansion| attention.absorbed_keys(expansion),
            )?,
            to_values: self.source.derived_matrix(
                (&expansion, rank),
                [heads * value_size, rank],
                &|expansion| attention.value_rows(expansion),
            )?,
            indexer: match attention.selection {
                Selection::Own(indexer) => Some(self.indexer(indexer, attention.rope_size, query_inputs)?),
                Selection::All | Selection::Earlier { .. } => None,
            },
        })
    }

    fn indexer(
        &mut self,
        indexer: Indexer,
        rope_size: usize,
        query_rank: usize,
    ) -> Result<IndexerWeights<P>> {
        let Indexer { heads, size, is_interleaved, .. } = indexer;
        let order = paired_order(size, 0..rope_size, is_interleaved);
        let weight = reordered(self.floats("self_attn.indexer.k_norm.weight", &[size])?, Some(&order));
        let bias = reordered(self.floats("self_attn.indexer.k_norm.bias", &[size])?, Some(&order));
        Ok(IndexerWeights {
            queries: self.rows_in_order("self_attn.indexer.wq_b", by_head(heads, &order), query_rank)?,
            keys: self.rows_in_order("self_attn.indexer.wk", order, self.model.hidden)?,
            key_norm: self
                .source
                .norm(&weight, NormSettings { width: size, epsilon: EPSILON, subtract_mean: true })?,
            key_bias: self.source.vector(&bias)?,
            head_weights: self.unquantised_linear("self_attn.indexer.weights_proj", heads)?,
        })
    }
}
