//! The checks of latent attention and of its indexer.

use std::ops::Range;

use anyhow::Result;
use candle_core::{Device, Tensor};

use super::attention::{SCORE_SPREAD, STORED_ROWS, VARIANCE, mixed_step, storing_batch};
use super::probe::{Probe, skipped_rows};
use super::shapes::{IndexerShape, LatentShape};
use super::tensors::{ROWS, part, random, random_weights};
use crate::{Attention, Batch, Heads, PAGE_TOKENS, Row};

pub fn store<B: Probe>(
    backend: &B,
    LatentShape { rank, rope_size, .. }: LatentShape,
    large_offsets: bool,
) -> Result<impl Fn(&Range<usize>) -> Result<Vec<Tensor>>> {
    let width = rank + rope_size;
    let first_page = skipped_rows(large_offsets, width * PAGE_TOKENS);
    let batch = storing_batch(first_page as u32);
    Ok(move |_: &Range<usize>| {
        let mut plan = B::Plan::default();
        let step = backend.begin(&batch, &[], &mut plan)?;
        // An indexer's key is rotated whole.
        let stored = |rotated: usize| {
            let mut cache =
                backend.cache_from(first_page * PAGE_TOKENS, &random(1, 3 * PAGE_TOKENS, width)?)?;
            let mut x = backend.upload(&random(2, STORED_ROWS, width)?)?;
            backend.store_latent(
                &mut x,
                &backend.upload(&random(3, STORED_ROWS, rotated)?)?,
                &mut cache,
                (&step, 1),
            )?;
            backend.cache_values(&cache, first_page * PAGE_TOKENS)
        };
        [rope_size, width].into_iter().map(stored).collect()
    })
}

/// For each row, `top_k` positions at uneven distances, the last of which is its own.
fn spread_selection(rows: &[Row], top_k: usize) -> Result<Tensor> {
    let of_row = |row: &Row| {
        let seen = row.visible(None).len().max(top_k);
        (1..=top_k).map(move |place| (place * seen / top_k - 1) as f32)
    };
    Ok(Tensor::from_iter(rows.iter().flat_map(of_row), &Device::Cpu)?.reshape((rows.len(), top_k))?)
}

/// Runs attention, and the matmuls by head before it and after it, each on an input of its own.
pub fn attention<B: Probe>(
    backend: &B,
    LatentShape { heads, rank, rope_size, query_size, value_size, top_k }: LatentShape,
    large_offsets: bool,
) -> Result<impl Fn(&Range<usize>) -> Result<Vec<Tensor>>> {
    let size = rank + rope_size;
    let first_page = skipped_rows(large_offsets, size * PAGE_TOKENS);
    let (all_rows, tables, pages) = mixed_step(None, top_k, first_page);
    let cache = backend.cache_from(first_page * PAGE_TOKENS, &random(1, pages * PAGE_TOKENS, size)?)?;
    let queries = random(2, ROWS, heads * size)?;
    let selection = top_k.map(|top_k| spread_selection(&all_rows, top_k)).transpose()?;
    let by_head = |inputs: usize, outputs: usize| {
        anyhow::Ok((
            random(3, ROWS, heads * inputs)?,
            backend.matrix(&random_weights(4, heads * outputs, inputs)?)?,
        ))
    };
    let matmuls = [by_head(query_size, size)?, by_head(rank, value_size)?];
    let heads = Heads { query: heads, key_value: 1, size };
    let scale = SCORE_SPREAD / VARIANCE / (size as f32).sqrt();
    Ok(move |rows: &Range<usize>| {
        let batch = Batch { rows: all_rows[rows.clone()].to_vec(), ..Batch::default() };
        let attentions = [Attention {
            heads,
            scale,
            window: None,
            latent_rank: Some(rank),
            rows: &batch.rows,
            tables: &tables,
        }];
        let (mut plan, mut out, mut product) =
            (B::Plan::default(), backend.empty_operand()?, backend.empty()?);
        let step = backend.begin(&batch, &attentions, &mut plan)?;
        let upload = |all: &Tensor| backend.upload(&part(all, rows)?);
        let selection = selection.as_ref().map(upload).transpose()?;
        backend.attend_latent(&upload(&queries)?, &cache, (&step, 0), selection.as_ref(), &mut out)?;
        let mut results = vec![backend.operand_values(&out)?];
        for (x, weights) in &matmuls {
            backend.linear_by_head(&backend.operand_of(&part(x, rows)?)?, weights, &mut product)?;
            results.push(backend.download(&product)?);
        }
        Ok(results)
    })
}

/// The inputs are small whole numbers, so every score is exact in any order, and many are tied.
pub fn indexer<B: Probe>(
    backend: &B,
    IndexerShape { heads, size, top_k }: IndexerShape,
    large_offsets: bool,
) -> Result<impl Fn(&Range<usize>) -> Result<Vec<Tensor>>> {
    let first_page = skipped_rows(large_offsets, size * PAGE_TOKENS);
    let (all_rows, tables, pages) = mixed_step(None, Some(top_k), first_page);
    let keys =
        backend.cache_from(first_page * PAGE_TOKENS, &random(1, pages * PAGE_TOKENS, size)?.round()?)?;
    let (queries, weights) = (random(2, ROWS, heads * size)?.round()?, random(3, ROWS, heads)?.round()?);
    let heads = Heads { query: heads, key_value: 1, size };
    Ok(move |rows: &Range<usize>| {
        let batch = Batch { rows: all_rows[rows.clone()].to_vec(), ..Batch::default() };
        let attentions = [Attention {
            heads,
            scale: 1.0,
            window: None,
            latent_rank: Some(size),
            rows: &batch.rows,
            tables: &tables,
        }];
        let (mut plan, mut out) = (B::Plan::default(), backend.empty()?);
        let step = backend.begin(&batch, &attentions, &mut plan)?;
        let inputs = [&backend.upload(&part(&queries, rows)?)?, &backend.upload(&part(&weights, rows)?)?];
        backend.select_positions(inputs, &keys, (&step, 0), top_k, &mut out)?;
        Ok(vec![backend.download(&out)?])
    })
}
