//! The weights of ordinary attention.

use anyhow::Result;

use super::{WeightLoader, reordered};
use crate::model::config::spec::{KvSource, OutputGate, QkNorm, SelfAttention};
use crate::model::weights::layers::{AttentionWeights, WeightTypes};
use crate::model::weights::tensors::RowSlice;

impl<P: WeightTypes> WeightLoader<'_, P> {
    /// The rows of the queries, keys and values, and then those of the output's gate.
    fn head_parts(
        &self,
        &SelfAttention { heads, source, .. }: &SelfAttention,
    ) -> (Vec<RowSlice>, Option<RowSlice>) {
        let style = &self.model.attention;
        let size = heads.size;
        let (order, plain): (_, Vec<u32>) = (style.head_order.as_ref(), (0..size as u32).collect());
        // This lists the rows of `count` heads that start `step` rows apart.
        let rows = |start: usize, count: usize, step: usize, order: Option<&Vec<u32>>| {
            let head = |head: usize| {
                order
                    .unwrap_or(&plain)
                    .iter()
                    .map(move |column| (start + head * step) as u32 + column)
                    .collect::<Vec<_>>()
            };
            (0..count).flat_map(head).collect::<Vec<_>>()
        };
        let taking = |module: &str, stored: usize, taken: Vec<u32>| RowSlice {
            taken: (!taken.iter().copied().eq(0..stored as u32)).then_some(taken),
            ..self.part(module, stored)
        };
        let rotated = heads.query + heads.key_value;
        if let Some(module) = self.model.names.fused_qkv {
            let taken =
                [rows(0, rotated, size, order), rows(rotated * size, heads.key_value, size, None)].concat();
            return (vec![taking(module, taken.len(), taken)], None);
        }
        let module = |projection: &str| format!("{}.{projection}_proj", self.model.names.attention);
        let step = if style.gate == Some(OutputGate::AfterEachQuery) { 2 * size } else { size };
        let of_queries = |start: usize, order| {
            taking(&module("q"), heads.query * step, rows(start, heads.query, step, order))
        };
        let of_keys = |projection: &str, order| {
            taking(&module(projection), heads.key_width(), rows(0, heads.key_value, size, order))
        };
        let mut parts = vec![of_queries(0, order)];
        match source {
            KvSource::Projected => parts.extend([of_keys("k", order), of_keys("v", None)]),
            KvSource::KeysAsValues => parts.extend([order, None].map(|order| of_keys("k", order))),
            KvSource::Layer(_) => {}
        }
        let gate = style.gate.map(|gate| match gate {
            OutputGate::AfterEachQuery => of_queries(size, None),
            OutputGate::OwnMatrix => self.part(&module("gate"), heads.query_width()),
        });
        (parts, gate)
    }

    /// Loads the norm of the queries (`kind` 0) or of the keys, which spans so many heads.
    fn qk_norm(&mut self, kind: usize, heads: usize, size: usize) -> Result<P::Norm> {
        let model = self.model;
        let weight = self.norm_weight(model.names.head_norms[kind], heads * size)?;
        let by_head = weight
            .chunks(size)
            .flat_map(|head| reordered(head.to_vec(), model.attention.head_order.as_ref()));
        self.norm_of(by_head.collect(), model.norm, model.norm_epsilon)
    }

    pub(super) fn attention(&mut self, attention: &SelfAttention) -> Result<AttentionWeights<P>> {
        let style = &self.model.attention;
        let heads = attention.heads;
        let matrix_input = self.model.matrix_input(self.model.hidden);
        let (qkv, gate) = self.head_parts(attention);
        let has_keys = !matches!(attention.source, KvSource::Layer(_));
        let [query_norm, key_norm] = [(0, true), (1, has_keys)].map(|(kind, is_used)| match style.qk_norm {
            Some(QkNorm::ByHead) if is_used => self.qk_norm(kind, 1, heads.size).map(Some),
            Some(QkNorm::Weightless) if is_used => self.weightless_norm(heads.size).map(Some),
            _ => Ok(None),
        });
        let whole_norms = (style.qk_norm == Some(QkNorm::Whole)).then(|| {
            anyhow::Ok([
                self.qk_norm(0, heads.query, heads.size)?,
                self.qk_norm(1, heads.key_value, heads.size)?,
            ])
        });
        let sinks = style.sinks.then(|| self.floats("self_attn.sinks", &[heads.query])).transpose()?;
        Ok(AttentionWeights {
            qkv: self.source.matrix(&qkv, matrix_input)?,
            qkv_bias: style.qkv_bias.then(|| self.bias(&qkv, 1.0)).transpose()?,
            query_norm: query_norm?,
            key_norm: key_norm?,
            whole_norms: whole_norms.transpose()?,
            value_norm: (style.value_norm && has_keys)
                .then(|| self.weightless_norm(heads.size))
                .transpose()?,
            sinks: sinks.map(|sinks| self.source.vector(&sinks)).transpose()?,
            gate: gate.map(|gate| self.source.matrix(&[gate], matrix_input)).transpose()?,
        })
    }
}
