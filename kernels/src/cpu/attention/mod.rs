//! Paged attention, split over the KV as in flash-decoding. Positions are divided into fixed segments; a
//! query takes the softmax of each segment alone, and merges the results from left to right. Queries that
//! read the same page go through it together, and segments may go to different threads. Neither changes a
//! query's arithmetic, so prefill, decode and shared prefixes all give the same bits.

mod segments;
mod softmax;
mod task;

use std::cell::RefCell;
use std::ops::Range;

use segments::{SEGMENT_TOKENS, segments_of, visible_blocks};
use softmax::STATE_EXTRA;
pub use task::matmul_page;
use task::{Scratch, Task};

use super::buffer::{Blocks, Rows, SharedRows};
use super::isa::{Isa, Line};
use super::matmul::TILE_ROWS;
use super::operand::{Operand, fill_words, words_of};
use super::packing::Packing;
use super::thread_pool::ThreadPool;
use crate::Attention;

/// With at most this many queries, a task's scores stay in the L2 cache.
pub const MAX_TASK_QUERIES: usize = 16 * TILE_ROWS;
/// Fewer rows would separate the trials of one case, which read the same pages.
const MIN_TASK_ROWS: usize = 6;
const TASKS_PER_THREAD: usize = 4;
/// The partial states of single segments may take 32 MiB.
const MAX_PARTIAL_VALUES: usize = 8 << 20;

thread_local! {
    static SCRATCH: RefCell<Scratch> = RefCell::default();
}

/// A cache, as the right sides of attention's two matmuls. One that is not stored so packs a page into `spare`.
pub trait Pages: Sync {
    fn keys<'a, I: Isa>(
        &'a self,
        head: usize,
        page: usize,
        spare: &'a mut Vec<Line>,
    ) -> (Packing, &'a [Line]);
    fn values<'a, I: Isa>(
        &'a self,
        head: usize,
        page: usize,
        spare: &'a mut Vec<Line>,
    ) -> (Packing, &'a [Line]);
    /// Where to prefetch a page's keys, and its values.
    fn addresses(&self, head: usize, page: usize) -> [*const Line; 2];
}

/// Splits the rows among tasks, and says whether the segments must be split too for all threads to have work.
fn partition(Attention { heads, rows, window, .. }: &Attention, threads: usize) -> (Blocks, bool) {
    let max_rows = (MAX_TASK_QUERIES / heads.group()).max(1);
    let wanted = TASKS_PER_THREAD * threads;
    let row_heads = rows.len() * heads.key_value;
    let blocks = Blocks::new(rows.len(), (row_heads / wanted).max(MIN_TASK_ROWS).min(max_rows));
    if blocks.count() * heads.key_value >= 2 * threads {
        return (blocks, false);
    }
    let segments = segments_of(rows, *window).len();
    let by_segment = segments > 1 && rows.len() * heads.query_width() * segments <= MAX_PARTIAL_VALUES;
    let units = if by_segment { row_heads * segments } else { row_heads };
    (Blocks::new(rows.len(), (units / wanted).min(max_rows)), by_segment)
}

/// `partials` holds the states of single segments, when those are computed apart.
pub fn attend<I: Isa>(
    isa: I,
    workers: &ThreadPool,
    (qkv, cache): (&Rows, &impl Pages),
    attention: &Attention,
    sinks: Option<&Vec<f32>>,
    partials: &mut Rows,
    out: &mut Operand,
) {
    let Attention { heads, rows, window, .. } = *attention;
    let size = attention.value_size();
    out.reshape::<I>(rows.len(), heads.query * size);
    let out = SharedRows::new(&mut out.words);
    let words_of_head = |head: usize| words_of::<I>(head * size..(head + 1) * size);
    let sink = |head: usize| sinks.map(|sinks| sinks[head]);
    let (blocks, by_segment) = partition(attention, workers.threads());
    let segments = segments_of(rows, window);
    let task = |index: usize, segments: Range<usize>| Task {
        qkv,
        cache,
        attention,
        key_head: index % heads.key_value,
        rows: blocks.get(index / heads.key_value),
        segments,
    };

    if !by_segment {
        return workers.run(heads.key_value * blocks.count(), &|index| {
            let task = task(index, segments.clone());
            SCRATCH.with_borrow_mut(|scratch| {
                isa.enable(
                    #[inline(always)]
                    || {
                        task.run(isa, scratch);
                        for query in 0..task.queries() {
                            let (row, head) = task.row_and_head(query);
                            // SAFETY: each task has its own rows and heads.
                            let out = unsafe { out.part(row, words_of_head(head)) };
                            fill_words(
                                isa,
                                out,
                                softmax::finalize(scratch.states.row_mut(query), sink(head)),
                            );
                        }
                    },
                );
            });
        });
    }

    let state_width = size + STATE_EXTRA;
    let partial = |row: usize, head: usize, segment: usize| {
        (row * heads.query + head) * segments.len() + segment - segments.start
    };
    partials.reshape(rows.len() * heads.query * segments.len(), state_width);
    let shared = SharedRows::new(partials);
    workers.run(heads.key_value * blocks.count() * segments.len(), &|index| {
        let segment = segments.start + index % segments.len();
        let task = task(index / segments.len(), segment..segment + 1);
        SCRATCH.with_borrow_mut(|scratch| {
            isa.enable(
                #[inline(always)]
                || task.run(isa, scratch),
            );
            for query in 0..task.queries() {
                let (row, head) = task.row_and_head(query);
                // SAFETY: each task has its own rows, heads and segment.
                let state = unsafe { shared.part(partial(row, head, segment), 0..state_width) };
                state.copy_from_slice(scratch.states.row(query));
            }
        });
    });
    workers.run(rows.len() * heads.query, &|index| {
        let (row, head) = (index / heads.query, index % heads.query);
        SCRATCH.with_borrow_mut(|Scratch { states, .. }| {
            isa.enable(
                #[inline(always)]
                || {
                    states.reshape(1, state_width);
                    let state = states.row_mut(0);
                    softmax::clear(state);
                    for segment in visible_blocks(&rows[row], window, SEGMENT_TOKENS) {
                        softmax::merge_states::<I>(state, partials.row(partial(row, head, segment)));
                    }
                    // SAFETY: each task has its own row and head.
                    let out = unsafe { out.part(row, words_of_head(head)) };
                    fill_words(isa, out, softmax::finalize(state, sink(head)));
                },
            );
        });
    });
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Heads, Row};

    fn tasks(rows: usize, position: u32) -> (usize, bool) {
        let heads = Heads { query: 16, key_value: 4, size: 64 };
        let rows = vec![Row { token: 0, position, table: 0 }; rows];
        let (blocks, by_segment) = partition(
            &Attention { heads, scale: 1.0, window: None, latent_rank: None, rows: &rows, tables: &[] },
            64,
        );
        let segments = if by_segment { segments_of(&rows, None).len() } else { 1 };
        (blocks.count() * heads.key_value * segments, by_segment)
    }

    #[test]
    fn four_key_heads_make_tasks_for_64_threads_from_three_rows_on() {
        assert_eq!([1, 2].map(|rows| tasks(rows, 3400).0), [28, 56]);
        assert!((3..=1024).all(|rows| tasks(rows, 3400).0 >= 64));
        assert!((1..=1024).all(|rows| tasks(rows, 65_000).0 >= 64));
    }

    #[test]
    fn many_long_rows_are_not_cut_by_segment() {
        assert_eq!([8, 100].map(|rows| tasks(rows, 65_000).1), [true, false]);
    }
}
