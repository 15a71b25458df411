//! The indexer of sparse attention, which chooses the positions that a row attends to.

use std::cell::RefCell;
use std::ops::Range;

use super::cache::{LatentCache, pack_keys};
use crate::cpu::attention::{MAX_TASK_QUERIES, matmul_page};
use crate::cpu::buffer::{Blocks, Rows, SharedRows};
use crate::cpu::isa::{Isa, LANES, Line};
use crate::cpu::matmul::Lhs;
use crate::cpu::operand::{Operand, fill_words};
use crate::cpu::thread_pool::ThreadPool;
use crate::{Attention, PAGE_TOKENS, Row};

#[derive(Default)]
struct Scratch {
    queries: Operand,
    packed: Vec<Line>,
    /// Each query's products with one page.
    products: Rows,
    /// Each row's score of each position.
    scores: Rows,
    ranking: Vec<f32>,
}

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

pub fn select_positions<I: Isa>(
    isa: I,
    workers: &ThreadPool,
    [queries, weights]: [&Rows; 2],
    keys: &LatentCache,
    attention: &Attention,
    top_k: usize,
    out: &mut Rows,
) {
    let rows = attention.rows;
    out.reshape(rows.len(), top_k);
    let out = SharedRows::new(out);
    let blocks =
        Blocks::new(rows.len(), (MAX_TASK_QUERIES / weights.width()).min(rows.len() / workers.threads()));
    workers.run(blocks.count(), &|task| {
        let own = blocks.get(task);
        SCRATCH.with_borrow_mut(|scratch| {
            if rows[own.clone()].iter().any(|row| row.position as usize >= top_k) {
                isa.enable(
                    #[inline(always)]
                    || score(isa, [queries, weights], keys, attention, own.clone(), scratch),
                );
            }
            for (index, row) in own.enumerate() {
                // SAFETY: each task has its own rows.
                let out = unsafe { out.part(row, 0..top_k) };
                match rows[row].visible(None) {
                    seen if seen.len() > top_k => {
                        keep_best(&scratch.scores.row(index)[seen], &mut scratch.ranking, out)
                    }
                    _ => out.iter_mut().enumerate().for_each(|(position, out)| *out = position as f32),
                }
            }
        });
    });
}

/// Fills `scratch.scores` for some rows. Neighbours that read the same page go through it together.
#[inline(always)]
fn score<I: Isa>(
    isa: I,
    [all_queries, weights]: [&Rows; 2],
    keys: &LatentCache,
    Attention { rows, tables, .. }: &Attention,
    own: Range<usize>,
    Scratch { queries, packed, products, scores, .. }: &mut Scratch,
) {
    let (rows, heads) = (&rows[own.clone()], weights.width());
    let blocks_of = |row: &Row| row.position as usize / PAGE_TOKENS + 1;
    let blocks = rows.iter().map(blocks_of).max().unwrap_or(0);
    queries.reshape::<I>(rows.len() * heads, keys.width);
    products.reshape(rows.len() * heads, PAGE_TOKENS);
    scores.reshape(rows.len(), blocks * PAGE_TOKENS);
    for (query, values) in own.clone().flat_map(|row| all_queries.row(row).chunks(keys.width)).enumerate() {
        fill_words(isa, queries.words.row_mut(query), values);
    }
    for block in 0..blocks {
        let page_of = |row: &Row, block: usize| (block < blocks_of(row)).then(|| row.page(tables, block));
        let mut end = 0;
        for sharing_rows in rows.chunk_by(|a, b| page_of(a, block) == page_of(b, block)) {
            let sharing = end..end + sharing_rows.len();
            end = sharing.end;
            let Some(page) = page_of(&sharing_rows[0], block) else { continue };
            let ahead = keys.vector(page_of(&sharing_rows[0], block + 1).unwrap_or(page), 0).as_ptr().cast();
            let lhs = Lhs::new(&queries.words, sharing.start * heads..sharing.end * heads, 0);
            let at = (sharing.start * heads, 0, false);
            matmul_page(isa, lhs, pack_keys::<I>(&keys.page(page), packed), products, at, ahead);
            for row in sharing {
                let zero = isa.splat(0.0);
                let mut sums = [zero; PAGE_TOKENS / LANES];
                for (head, &weight) in weights.row(own.start + row).iter().enumerate() {
                    let products = &products.row(row * heads + head).as_chunks().0[..PAGE_TOKENS / LANES];
                    for (sum, products) in sums.iter_mut().zip(products) {
                        *sum = isa.mul_add(isa.max(zero, isa.load(products)), isa.splat(weight), *sum);
                    }
                }
                let scores = scores.row_mut(row)[block * PAGE_TOKENS..].as_chunks_mut().0;
                sums.into_iter().zip(scores).for_each(|(sum, scores)| isa.store(sum, scores));
            }
        }
    }
}

/// Fills `out` with the positions of the best scores, in ascending order.
fn keep_best(scores: &[f32], ranking: &mut Vec<f32>, out: &mut [f32]) {
    scores.clone_into(ranking);
    let (better, &mut least, _) = ranking.select_nth_unstable_by(out.len() - 1, |a, b| b.total_cmp(a));
    let mut ties = 1 + better.iter().filter(|score| score.total_cmp(&least).is_eq()).count();
    let mut kept = 0;
    for (position, score) in scores.iter().enumerate() {
        let Some(place) = out.get_mut(kept) else { break };
        // Half of the positions may be kept, so a branch on it would often be mispredicted.
        let order = score.total_cmp(&least);
        let is_kept_tie = order.is_eq() & (ties > 0);
        *place = position as f32;
        kept += usize::from(order.is_gt() | is_kept_tie);
        ties -= usize::from(is_kept_tie);
    }
}
