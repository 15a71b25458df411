//! The checks of RoPE with the cache's writes, and of attention.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

use super::probe::{Probe, skipped_rows};
use super::rowwise::norm;
use super::tensors::{ROWS, part, random};
use crate::{
    Attention, Batch, HeadTransform, Heads, PAGE_TOKENS, PageCopy, PoolBatch, QueryScaling, Rope, Row,
    SlotWrite,
};

/// Scores of this spread put most of a row's weight on a few keys, so that one wrong key shows.
pub const SCORE_SPREAD: f32 = 3.0;
/// The variance of `random`'s values.
pub const VARIANCE: f32 = 4.0 / 3.0;
const DEEPEST_WINDOW: usize = 4096;
/// The rows of a [`storing_batch`].
pub const STORED_ROWS: usize = 12;

fn first_page(large_offsets: bool, heads: Heads) -> usize {
    skipped_rows(large_offsets, 2 * heads.key_width() * PAGE_TOKENS)
}

/// A batch whose second pool writes to three pages, from `first` on.
pub fn storing_batch(first: u32) -> Batch {
    let count = STORED_ROWS as u32;
    let rows = (0..count).map(|row| Row { token: 0, position: row * row * 500, table: 0 }).collect();
    // Some rows have no write, and the second copy reads what the first and a write have stored.
    let write = |row: u32| SlotWrite { row, page: first + (58 + row) / 64, slot: (58 + row) % 64 };
    let copy = |from: u32, to: u32, slots| PageCopy { from: first + from, to: first + to, slots };
    let pool = PoolBatch {
        tables: Vec::new(),
        writes: (0..count).filter(|row| row % 5 != 2).map(write).collect(),
        copies: vec![copy(0, 1, 20..64), copy(1, 2, 3..62)],
    };
    Batch { rows, pools: vec![PoolBatch::default(), pool], ..Batch::default() }
}

pub fn rope<B: Probe>(
    backend: &B,
    (heads, _): (Heads, Option<usize>),
    large_offsets: bool,
) -> Result<impl Fn(&Range<usize>) -> Result<Vec<Tensor>>> {
    let first = first_page(large_offsets, heads);
    let batch = storing_batch(first as u32);
    let norms = [norm(backend, 3, heads.size)?, norm(backend, 4, heads.size)?, norm(backend, 5, heads.size)?];
    Ok(move |_: &Range<usize>| {
        let mut plan = B::Plan::default();
        let mut cos_sin = [backend.empty()?, backend.empty()?];
        let mut results = Vec::new();
        let step = backend.begin(&batch, &[], &mut plan)?;
        let by_pair = |seed: u64| backend.vector(&random(seed, 1, heads.size / 2)?.flatten_all()?);
        for (cos_sin, query_scaling) in
            cos_sin.iter_mut().zip([Some(QueryScaling { rate: 0.3, period: 9000 }), None])
        {
            backend.cos_sin(
                &Rope { frequencies: by_pair(2)?, amplitudes: by_pair(8)?, query_scaling },
                &step,
                cos_sin,
            )?;
        }
        let [query_norm, key_norm, value_norm] = norms.each_ref().map(Some);
        let full =
            HeadTransform { heads, query_norm, key_norm, value_norm, cos_sin: Some(cos_sin.each_ref()) };
        let bare = HeadTransform { heads, query_norm: None, key_norm: None, value_norm: None, cos_sin: None };
        let first_slot = first * PAGE_TOKENS;
        let stored = random(6, 3 * PAGE_TOKENS, 2 * heads.key_width())?;
        for transform in [&full, &bare] {
            let mut cache = backend.cache_from(first_slot, &stored)?;
            let mut qkv =
                backend.upload(&random(1, STORED_ROWS, heads.query_width() + 2 * heads.key_width())?)?;
            backend.rope_and_store(&mut qkv, transform, Some((&mut cache, &step, 1)))?;
            results.push(backend.download(&qkv)?.narrow(1, 0, heads.query_width())?);
            results.push(backend.cache_values(&cache, first_slot)?);
        }
        let mut queries = backend.upload(&random(7, STORED_ROWS, heads.query_width())?)?;
        backend.rope_and_store(&mut queries, &full, None)?;
        results.push(backend.download(&queries)?);
        Ok(results)
    })
}

/// Builds a batch of one decode at a long context, the start of a prompt, a late chunk of another, several
/// sequences with a shared prefix and one without. Returns the rows, their page tables and the number of
/// pages. The long contexts pass the window, or the `top_k` positions that sparse attention keeps.
pub fn mixed_step(
    window: Option<usize>,
    top_k: Option<usize>,
    first_page: usize,
) -> (Vec<Row>, Vec<u32>, usize) {
    let depth = 700 + window.or(top_k).unwrap_or(0).min(DEEPEST_WINDOW);
    let blocks = depth / PAGE_TOKENS + 4;
    let deep_prompt = ROWS - 191;
    // Each sequence's positions, and how many pages it has in common with the one before it.
    let sequences = [
        (depth + 100..depth + 101, 0),
        (0..185, 0),
        (depth - deep_prompt..depth, 1),
        (depth + 3..depth + 4, blocks - 6),
        (depth + 130..depth + 132, blocks - 6),
        (depth - 1..depth, blocks - 5),
        (63..64, 0),
    ];
    let mut rows = Vec::new();
    let mut tables = Vec::new();
    let mut pages = Vec::new();
    let mut used = 0;
    for (positions, common) in sequences {
        pages.truncate(common);
        let fresh = positions.end.div_ceil(PAGE_TOKENS) - common;
        pages.extend((used..used + fresh).rev().map(|page| (first_page + page) as u32));
        used += fresh;
        let (table, first_row) = (tables.len(), rows.len());
        rows.extend(positions.map(|position| Row {
            token: 0,
            position: position as u32,
            table: table as u32,
        }));
        tables.extend(&pages);
        // The engine likewise blanks the pages that have left the window.
        tables[table..][..rows[first_row].visible(window).start / PAGE_TOKENS].fill(u32::MAX);
    }
    (rows, tables, used)
}

pub fn attention<B: Probe>(
    backend: &B,
    (heads, window): (Heads, Option<usize>),
    large_offsets: bool,
) -> Result<impl Fn(&Range<usize>) -> Result<Vec<Tensor>>> {
    let first_page = first_page(large_offsets, heads);
    let (all_rows, tables, pages) = mixed_step(window, None, first_page);
    let cache = backend
        .cache_from(first_page * PAGE_TOKENS, &random(1, pages * PAGE_TOKENS, 2 * heads.key_width())?)?;
    // Some heads' sinks take most of the weight, and others none. A model with sinks has window layers.
    let sinks =
        backend.vector(&((random(3, 1, heads.query)? + 1.0)? * SCORE_SPREAD as f64)?.flatten_all()?)?;
    let qkv = random(2, ROWS, heads.query_width() + 2 * heads.key_width())?;
    let scale = SCORE_SPREAD / VARIANCE / (heads.size as f32).sqrt();
    Ok(move |rows: &Range<usize>| {
        let batch = Batch { rows: all_rows[rows.clone()].to_vec(), ..Batch::default() };
        let attentions =
            [Attention { heads, scale, window, latent_rank: None, rows: &batch.rows, tables: &tables }];
        let mut plan = B::Plan::default();
        let mut out = backend.empty_operand()?;
        let step = backend.begin(&batch, &attentions, &mut plan)?;
        let qkv = backend.upload(&part(&qkv, rows)?)?;
        let attend = |sinks| {
            backend
                .attend(&qkv, &cache, (&step, 0), sinks, &mut out)
                .and_then(|()| backend.operand_values(&out))
        };
        [None, Some(&sinks)].into_iter().take(if window.is_some() { 2 } else { 1 }).map(attend).collect()
    })
}
