//! The reference implementation of RoPE, the caches' writes, attention and its indexer.

use std::ops::Range;

use anyhow::Result;
use candle_core::{D, DType, Tensor};

use super::Portable;
use crate::{Attention, Backend, PAGE_TOKENS, PoolBatch, Row};

pub fn apply_rope(x: &Tensor, cos_sin: &Tensor, head_size: usize) -> Result<Tensor> {
    let halves = x.reshape((x.dim(0)?, (), head_size))?.chunk(2, 2)?;
    let cos_sin = cos_sin.unsqueeze(1)?.chunk(2, 2)?;
    let (cos, sin) = (&cos_sin[0], &cos_sin[1]);
    let first = (halves[0].broadcast_mul(cos)? - halves[1].broadcast_mul(sin)?)?;
    let second = (halves[1].broadcast_mul(cos)? + halves[0].broadcast_mul(sin)?)?;
    Ok(Tensor::cat(&[first, second], 2)?.reshape(x.shape())?)
}

/// The keys and values of so many heads to store, as [`Backend::rope_and_store`] defines them.
pub fn with_finite_values(keys: &Tensor, values: &Tensor, heads: usize) -> Result<[Tensor; 2]> {
    let by_head = |x: &Tensor| x.reshape((x.dim(0)? * heads, ()));
    // Infinities and NaN both turn a product with zero into NaN.
    let zero_or_nan = (by_head(values)? * 0.0)?.sum_keepdim(1)?;
    let keys = by_head(keys)?.broadcast_add(&zero_or_nan)?.reshape(keys.shape())?;
    // `maximum` takes its left side for a NaN.
    let largest = Tensor::new(&[half::bf16::MAX.to_f32()], values.device())?;
    Ok([keys, largest.broadcast_minimum(&largest.neg()?.broadcast_maximum(values)?)?])
}

/// Applies a pool's writes, of the `parts` side by side, and then its copies.
pub fn store(parts: &[Tensor], cache: &Tensor, pool: &PoolBatch) -> Result<()> {
    let fresh = Tensor::cat(parts, 1)?.contiguous()?.to_dtype(cache.dtype())?;
    for run in pool.writes.chunk_by(|a, b| (a.row + 1, a.page, a.slot + 1) == (b.row, b.page, b.slot)) {
        let rows = fresh.narrow(0, run[0].row as usize, run.len())?;
        cache.slice_set(&rows, 0, run[0].page as usize * PAGE_TOKENS + run[0].slot as usize)?;
    }
    for copy in &pool.copies {
        let start = |page: u32| page as usize * PAGE_TOKENS + copy.slots.start;
        let slots = cache.narrow(0, start(copy.from), copy.slots.len())?.force_contiguous()?;
        cache.slice_set(&slots, 0, start(copy.to))?;
    }
    Ok(())
}

/// The ranges of neighbouring rows of one sequence.
fn sequences<'a>(attention: &Attention<'a>) -> impl Iterator<Item = Range<usize>> + 'a {
    attention.rows.chunk_by(Row::precedes).scan(0, |end, rows| {
        *end += rows.len();
        Some(*end - rows.len()..*end)
    })
}

impl Portable {
    /// The positions that any of a sequence's rows sees, and what the cache has for them.
    fn seen(&self, cache: &Tensor, attention: &Attention, rows: &[Row]) -> Result<(Range<usize>, Tensor)> {
        let Attention { window, tables, .. } = *attention;
        let span = rows[0].visible(window).start..rows[rows.len() - 1].visible(window).end;
        let slot = |position: usize| {
            rows[0].page(tables, position / PAGE_TOKENS) * PAGE_TOKENS + position % PAGE_TOKENS
        };
        let slots = self.indices(span.clone().map(|position| slot(position) as u32))?;
        Ok((span, cache.index_select(&slots, 0)?.to_dtype(DType::F32)?))
    }

    /// The queries are the first columns of `qkv`.
    pub(super) fn attention(
        &self,
        qkv: &Tensor,
        cache: &Tensor,
        attention: &Attention,
        sinks: Option<&Tensor>,
        selection: Option<&[Vec<f32>]>,
    ) -> Result<Tensor> {
        let Attention { heads, window, scale, latent_rank, .. } = *attention;
        let attend = |own: Range<usize>| {
            let rows = &attention.rows[own.clone()];
            let (span, stored) = self.seen(cache, attention, rows)?;
            let by_key_head = |start: usize, size: usize| {
                let part = stored.narrow(1, start, heads.key_value * size)?;
                part.reshape((span.len(), heads.key_value, size))?.transpose(0, 1)?.contiguous()
            };
            let keys = by_key_head(0, heads.size)?;
            let values = match latent_rank {
                Some(rank) => by_key_head(0, rank)?,
                None => by_key_head(heads.key_width(), heads.size)?,
            };
            let queries = qkv.narrow(0, own.start, own.len())?.narrow(1, 0, heads.query_width())?;
            let queries = queries.reshape((rows.len(), heads.query, heads.size))?.transpose(0, 1)?;
            let grouped = |x: &Tensor| x.reshape((heads.key_value, heads.group() * rows.len(), ()));
            let by_head = |x: Tensor| x.reshape((heads.query, rows.len(), ()));

            let mut mask = vec![f32::NEG_INFINITY; rows.len() * span.len()];
            for (index, mask) in own.clone().zip(mask.chunks_mut(span.len())) {
                let visible = attention.rows[index].visible(window);
                match selection.map(|all| &all[index]).filter(|selected| selected.len() < visible.len()) {
                    Some(selected) => {
                        selected.iter().for_each(|&position| mask[position as usize] = f32::INFINITY)
                    }
                    None => mask[visible.start - span.start..visible.end - span.start].fill(f32::INFINITY),
                }
            }
            let mask = Tensor::from_vec(mask, (rows.len(), span.len()), &self.device)?;
            let scores = by_head((grouped(&queries)?.matmul(&keys.t()?)? * f64::from(scale))?)?;
            // `minimum` takes its left side for a NaN, which so spoils only the rows that see it.
            let scores = mask.broadcast_minimum(&scores)?;
            let max_scores = scores.max_keepdim(D::Minus1)?;
            let weights = scores.broadcast_sub(&max_scores)?.exp()?;
            let mut totals = weights.sum_keepdim(D::Minus1)?;
            if let Some(sinks) = sinks {
                totals = (totals + sinks.reshape(((), 1, 1))?.broadcast_sub(&max_scores)?.exp()?)?;
            }
            let outputs = by_head(grouped(&weights.broadcast_div(&totals)?)?.matmul(&values)?)?;
            Ok(outputs.transpose(0, 1)?.reshape((rows.len(), ()))?)
        };
        Ok(Tensor::cat(&sequences(attention).map(attend).collect::<Result<Vec<_>>>()?, 0)?)
    }

    pub(super) fn best_positions(
        &self,
        [queries, weights]: [&Tensor; 2],
        keys: &Tensor,
        attention: &Attention,
        top_k: usize,
    ) -> Result<Tensor> {
        let (heads, mut all) = (weights.dim(1)?, Vec::new());
        for own in sequences(attention) {
            let rows = &attention.rows[own.clone()];
            let keys = self.seen(keys, attention, rows)?.1;
            let queries = queries.narrow(0, own.start, own.len())?.reshape((own.len() * heads, ()))?;
            let by_head = queries.matmul(&keys.t()?)?.relu()?.reshape((own.len(), heads, ()))?;
            let scores =
                by_head.broadcast_mul(&weights.narrow(0, own.start, own.len())?.unsqueeze(2)?)?.sum(1)?;
            for (row, scores) in rows.iter().zip(self.download(&scores)?.to_vec2::<f32>()?) {
                let mut positions = Vec::from_iter(row.visible(None));
                // Adding zero makes both zeros equal.
                positions.sort_by(|&a, &b| (scores[b] + 0.0).total_cmp(&(scores[a] + 0.0)));
                positions.extend(positions.len()..top_k);
                positions[..top_k].sort_unstable();
                all.extend(positions[..top_k].iter().map(|&position| position as f32));
            }
        }
        Ok(Tensor::from_vec(all, ((), top_k), &self.device)?)
    }
}
