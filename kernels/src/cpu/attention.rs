//! Paged attention. Each query carries one online-softmax state through its pages, left to
//! right. Queries that read the same page go through it together, which changes none of their
//! arithmetic: prefill, decode and shared prefixes all give the same bits.

use std::cell::RefCell;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use rayon::prelude::*;

use super::buffer::{Rows, SharedRows};
use super::cache::Cache;
use super::isa::{Isa, LANES};
use super::math::{exp2, fold_lanes, maximum, mul_add};
use super::product::{Operand, Panels, Sums, TILE_ROWS, multiply};
use crate::{Attention, PAGE_TOKENS, Row};

/// The most queries in a task: their state stays in the L2 cache.
const TASK_QUERIES: usize = 16 * TILE_ROWS;
/// Queries that go through a page at once: their scores stay close in the cache.
const PASS_QUERIES: usize = 4 * TILE_ROWS;
const TASKS_PER_THREAD: usize = 4;

thread_local! {
    static STATE: RefCell<Queries> = RefCell::default();
}

pub fn attend<I: Isa>(isa: I, qkv: &Rows, cache: &Cache, attention: &Attention, out: &mut Rows) {
    let Attention { heads, rows, .. } = *attention;
    out.reshape(rows.len(), heads.query_width());
    let wanted_tasks = TASKS_PER_THREAD * rayon::current_num_threads();
    let task_rows =
        (rows.len() * heads.key_value).div_ceil(wanted_tasks).min(TASK_QUERIES / heads.group()).max(1);
    let row_blocks = rows.len().div_ceil(task_rows);

    let out = SharedRows::new(out);
    (0..row_blocks * heads.key_value).into_par_iter().with_max_len(1).for_each(|task| {
        let (head, first) = (task / row_blocks, task % row_blocks * task_rows);
        let rows = &rows[first..rows.len().min(first + task_rows)];
        let place = |query: usize| {
            (first + query / heads.group(), (head * heads.group() + query % heads.group()) * heads.size)
        };
        STATE.with_borrow_mut(|queries| {
            isa.enable(
                #[inline(always)]
                || {
                    let count = rows.len() * heads.group();
                    queries.reset(count, heads.size);
                    for query in 0..count {
                        let (row, column) = place(query);
                        queries.operand.set::<I>(query, &qkv.row(row)[column..][..heads.size]);
                    }
                    queries.walk_pages(isa, cache, head, &Attention { rows, ..*attention });
                    for query in 0..count {
                        let (row, column) = place(query);
                        // SAFETY: each task has its own rows and heads.
                        queries.finish(query, unsafe { out.part(row, column, heads.size) });
                    }
                },
            );
        });
    });
}

/// One task's queries (its rows times the query heads of one key head) and their softmax state.
#[derive(Default)]
struct Queries {
    operand: Operand,
    /// The largest scaled score so far, in base 2.
    peaks: Vec<f32>,
    /// The sum of the weights so far, by lane.
    totals: Vec<[f32; LANES]>,
    /// The weighted sum of the values so far.
    mixed: Rows,
    scores: Rows,
    weights: Operand,
}

impl Queries {
    fn reset(&mut self, count: usize, head_size: usize) {
        self.operand.reshape(count);
        self.peaks.clear();
        self.peaks.resize(count, f32::NEG_INFINITY);
        self.totals.clear();
        self.totals.resize(count, [0.0; LANES]);
        self.mixed.reshape(count, head_size);
        self.mixed.values_mut().fill(0.0);
        self.scores.reshape(PASS_QUERIES, PAGE_TOKENS);
        self.weights.reshape(PASS_QUERIES);
    }

    #[inline(always)]
    fn walk_pages<I: Isa>(&mut self, isa: I, cache: &Cache, head: usize, attention: &Attention) {
        let Attention { rows, window, tables, .. } = *attention;
        let group = attention.heads.group();
        let blocks = |row: &Row| {
            let visible = row.visible(window);
            visible.start / PAGE_TOKENS..visible.end.div_ceil(PAGE_TOKENS)
        };
        let first_block = rows.iter().map(|row| blocks(row).start).min().unwrap_or(0);
        let end_block = rows.iter().map(|row| blocks(row).end).max().unwrap_or(0);
        for block in first_block..end_block {
            let page_of = |row: &Row| blocks(row).contains(&block).then(|| row.page(tables, block));
            let mut end = 0;
            for sharers in rows.chunk_by(|a, b| page_of(a) == page_of(b)) {
                let start = end;
                end += sharers.len() * group;
                let Some(page) = page_of(&sharers[0]) else { continue };
                let page = cache.page(head, page);
                for first in (start..end).step_by(PASS_QUERIES) {
                    self.fold_page(
                        isa,
                        first..end.min(first + PASS_QUERIES),
                        page,
                        block * PAGE_TOKENS,
                        attention,
                    );
                }
            }
        }
    }

    /// Folds in the page whose first slot is at position `origin`.
    #[inline(always)]
    fn fold_page<I: Isa>(
        &mut self,
        isa: I,
        queries: Range<usize>,
        (keys, values): (Panels, Panels),
        origin: usize,
        attention: &Attention,
    ) {
        let scores = Sums { values: self.scores.values_mut(), stride: PAGE_TOKENS, resume: false };
        multiply(isa, self.operand.rows(queries.start, queries.len()), keys, scores);

        let scale = attention.scale * LOG2_E;
        let group = attention.heads.group();
        let scores = self.scores.values_mut().as_chunks_mut::<PAGE_TOKENS>().0;
        // Peaks first, for all queries: their chains of dependent steps then overlap.
        for (scores, query) in scores.iter_mut().zip(queries.clone()) {
            let visible = attention.rows[query / group].visible(attention.window);
            if visible.start > origin || visible.end < origin + PAGE_TOKENS {
                scores[..visible.start.saturating_sub(origin)].fill(f32::NEG_INFINITY);
                scores[PAGE_TOKENS.min(visible.end - origin)..].fill(f32::NEG_INFINITY);
            }
            let peak = maximum(scores) * scale;
            if peak > self.peaks[query] {
                let shrink = exp2::<I>(self.peaks[query] - peak);
                self.peaks[query] = peak;
                for value in self.mixed.row_mut(query) {
                    *value *= shrink;
                }
                for total in &mut self.totals[query] {
                    *total *= shrink;
                }
            }
        }
        for (index, (scores, query)) in scores.iter_mut().zip(queries.clone()).enumerate() {
            let peak = self.peaks[query];
            for score in scores.iter_mut() {
                *score = exp2::<I>(mul_add::<I>(*score, scale, -peak));
            }
            let mut totals = self.totals[query];
            for weights in scores.as_chunks::<LANES>().0 {
                for lane in 0..LANES {
                    totals[lane] += weights[lane];
                }
            }
            self.totals[query] = totals;
            self.weights.set::<I>(index, scores);
        }

        let stride = self.mixed.stride();
        let mixed =
            Sums { values: &mut self.mixed.values_mut()[queries.start * stride..], stride, resume: true };
        multiply(isa, self.weights.rows(0, queries.len()), values, mixed);
    }

    #[inline(always)]
    fn finish(&self, query: usize, out: &mut [f32]) {
        let share = 1.0 / fold_lanes(self.totals[query], |a, b| a + b);
        for (out, mixed) in out.iter_mut().zip(self.mixed.row(query)) {
            *out = mixed * share;
        }
    }
}
