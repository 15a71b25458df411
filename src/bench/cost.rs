//! The arithmetic and the memory traffic that a token needs, counted from a dense model's shapes.
//! Only products count, and only those whose result is used.

use anyhow::{Result, ensure};

use crate::hub::ModelFiles;
use crate::model::{self, Description, StoredModel};

const VALUE_BYTES: usize = 2;

pub struct Cost {
    description: Description,
    pub weight_bytes: usize,
}

impl Cost {
    pub fn of(name: &str) -> Result<Self> {
        Self::new(&model::open(&ModelFiles::locate(name)?)?)
    }

    pub(crate) fn new(stored: &StoredModel) -> Result<Self> {
        let (description, weight_bytes) = (stored.description.clone(), stored.weight_bytes);
        let is_plain = description.layers.iter().all(|layer| {
            layer.experts.is_none() && layer.attention.owns_cache() && layer.attention.window.is_none()
        });
        ensure!(is_plain && description.per_layer_input.is_none(), "only plain dense models are counted");
        Ok(Self { description, weight_bytes })
    }

    /// A token that is not sampled from needs only the keys and values of the last layer.
    pub fn flops(&self, position: usize, is_sampled: bool) -> f64 {
        let Description { hidden, vocabulary, layers, .. } = &self.description;
        let mut products = if is_sampled { hidden * vocabulary } else { 0 };
        for (index, layer) in layers.iter().enumerate() {
            let heads = layer.attention.heads;
            products += 2 * hidden * heads.key_width();
            if is_sampled || index + 1 < layers.len() {
                products += 2 * heads.query_width() * (hidden + position + 1) + 3 * hidden * layer.mlp.width;
            }
        }
        2.0 * products as f64
    }

    /// What a step reads: the weights of every product, and the keys and values of some tokens.
    pub fn step_bytes(&self, tokens: usize) -> f64 {
        let Description { hidden, vocabulary, tied_head, .. } = &self.description;
        let looked_up = if *tied_head { 0 } else { hidden * vocabulary };
        (self.weight_bytes - looked_up * VALUE_BYTES + tokens * self.cache_bytes_per_token()) as f64
    }

    pub fn cache_bytes_per_token(&self) -> usize {
        self.description.layers.iter().map(|layer| 2 * layer.attention.heads.key_width() * VALUE_BYTES).sum()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sampled_token_multiplies_by_each_weight_that_it_reads() {
        let cost = Cost::of(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tiny/llama")).unwrap();
        let Description { hidden, layers, .. } = &cost.description;
        let (heads, count) = (layers[0].attention.heads, layers.len());
        let norms = (2 * count + 1) * hidden;
        let weights = cost.step_bytes(1) as usize / VALUE_BYTES - norms - count * 2 * heads.key_width();
        assert_eq!(cost.flops(9, true) as usize, 2 * (weights + count * 2 * heads.query_width() * 10));
        assert!(cost.flops(9, false) < cost.flops(9, true));
    }
}
