//! One thread's piece of attention: scores, softmax and the weighted sum, a segment at a time.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::softmax::{self, STATE_EXTRA};
use super::{SEGMENT_PAGES, SEGMENT_TOKENS, reach, segments_of};
use crate::cpu::buffer::Rows;
use crate::cpu::cache::Cache;
use crate::cpu::isa::{Isa, LANES, Line};
use crate::cpu::operand::{Operand, fill_words, words_of};
use crate::cpu::packing::Packing;
use crate::cpu::product::{Left, Sums, multiply};
use crate::{Attention, PAGE_TOKENS, Row};

/// Some rows, times the query heads of one key head, over some segments.
pub struct Piece<'a> {
    pub qkv: &'a Rows,
    pub cache: &'a Cache,
    pub attention: &'a Attention<'a>,
    pub key_head: usize,
    pub rows: Range<usize>,
    pub segments: Range<usize>,
}

/// Neighbouring queries that read one page, which is the `block`th of their sequences.
struct Visit {
    block: usize,
    page: usize,
    queries: Range<usize>,
}

/// One row a query.
#[derive(Default)]
pub struct Scratch {
    queries: Operand,
    visits: Vec<Visit>,
    /// A segment's scores, and then its weights.
    scores: Rows,
    segment_states: Rows,
    pub states: Rows,
}

impl Piece<'_> {
    pub fn queries(&self) -> usize {
        self.rows.len() * self.attention.heads.group()
    }

    /// A query's row and head.
    #[inline(always)]
    pub fn place(&self, query: usize) -> (usize, usize) {
        let group = self.attention.heads.group();
        (self.rows.start + query / group, self.key_head * group + query % group)
    }

    fn plan(&self, visits: &mut Vec<Visit>) {
        let Attention { heads, window, tables, .. } = *self.attention;
        let rows = &self.attention.rows[self.rows.clone()];
        let own = segments_of(rows, window);
        visits.clear();
        for block in
            own.start.max(self.segments.start) * SEGMENT_PAGES..own.end.min(self.segments.end) * SEGMENT_PAGES
        {
            let page_of =
                |row: &Row| reach(row, window, PAGE_TOKENS).contains(&block).then(|| row.page(tables, block));
            let mut end = 0;
            for sharers in rows.chunk_by(|a, b| page_of(a) == page_of(b)) {
                let queries = end..end + sharers.len() * heads.group();
                end = queries.end;
                visits.extend(page_of(&sharers[0]).map(|page| Visit { block, page, queries }));
            }
        }
    }

    /// Leaves each query's state in `scratch.states`.
    #[inline(always)]
    pub fn walk<I: Isa>(
        &self,
        isa: I,
        Scratch { queries, visits, scores, segment_states, states }: &mut Scratch,
    ) {
        let (count, size) = (self.queries(), self.attention.heads.size);
        queries.reshape::<I>(count, size);
        scores.reshape(count, SEGMENT_TOKENS);
        segment_states.reshape(count, size + STATE_EXTRA);
        states.reshape(count, size + STATE_EXTRA);
        for query in 0..count {
            let (row, head) = self.place(query);
            fill_words(isa, queries.words.row_mut(query), &self.qkv.row(row)[head * size..][..size]);
            softmax::clear(states.row_mut(query));
        }
        self.plan(visits);

        let page = |visit: &Visit| self.cache.page(self.key_head, visit.page);
        let mut done = 0;
        for segment in visits.chunk_by(|a, b| a.block / SEGMENT_PAGES == b.block / SEGMENT_PAGES) {
            done += segment.len();
            let origin = segment[0].block / SEGMENT_PAGES * SEGMENT_TOKENS;
            let slot = |visit: &Visit| visit.block * PAGE_TOKENS - origin;
            // Pages are scattered, so each product fetches what the next will read.
            for (index, visit) in segment.iter().enumerate() {
                let ahead = segment.get(index + 1).map_or(page(&segment[0]).1, |next| page(next).0);
                let left = Left::new(&queries.words, visit.queries.clone(), 0);
                let at = (visit.queries.start, slot(visit), false);
                multiply_page(isa, left, (self.cache.layout.keys, page(visit).0), scores, at, ahead);
            }
            self.weigh(isa, origin, scores, segment_states);
            for (index, visit) in segment.iter().enumerate() {
                let after = || page(visits.get(done).unwrap_or(visit)).0;
                let ahead = segment.get(index + 1).map_or_else(after, |next| page(next).1);
                let left = Left::new(scores, visit.queries.clone(), words_of::<I>(0..slot(visit)).end);
                let at = (visit.queries.start, 0, true);
                multiply_page(
                    isa,
                    left,
                    (self.cache.layout.values, page(visit).1),
                    segment_states,
                    at,
                    ahead,
                );
            }
            for (_, queries) in self.readers(origin) {
                for query in queries {
                    softmax::join::<I>(states.row_mut(query), segment_states.row(query));
                }
            }
        }
    }

    /// For each row that sees some of the segment at `origin`: those slots of it, and its queries.
    #[inline(always)]
    fn readers(&self, origin: usize) -> impl Iterator<Item = (Range<usize>, Range<usize>)> {
        let (window, group) = (self.attention.window, self.attention.heads.group());
        let slot = move |position: usize| position.saturating_sub(origin).min(SEGMENT_TOKENS);
        self.attention.rows[self.rows.clone()].iter().enumerate().filter_map(move |(index, row)| {
            let slots = slot(row.visible(window).start)..slot(row.visible(window).end);
            (!slots.is_empty()).then_some((slots, index * group..(index + 1) * group))
        })
    }

    #[inline(always)]
    fn weigh<I: Isa>(&self, isa: I, origin: usize, scores: &mut Rows, segment_states: &mut Rows) {
        let (scale, size) = (self.attention.scale * LOG2_E, self.attention.heads.size);
        for (slots, queries) in self.readers(origin) {
            let pages = slots.start / PAGE_TOKENS * PAGE_TOKENS..slots.end.next_multiple_of(PAGE_TOKENS);
            for query in queries {
                let scores = &mut scores.row_mut(query)[..pages.end];
                scores[pages.start..slots.start].fill(f32::NEG_INFINITY);
                scores[slots.end..].fill(f32::NEG_INFINITY);
                let (mixed, extra) = segment_states.row_mut(query).split_at_mut(size);
                mixed.fill(0.0);
                extra.copy_from_slice(&softmax::weigh(isa, scores, pages.start, scale));
            }
        }
    }
}

/// Multiplies by a page's keys or values, into `sums` from a row and column, resuming or not.
#[inline(always)]
fn multiply_page<I: Isa>(
    isa: I,
    left: Left,
    (packing, lines): (Packing, &[Line]),
    sums: &mut Rows,
    (row, column, resume): (usize, usize, bool),
    ahead: &[Line],
) {
    let mut panel = 0;
    while panel < packing.panels {
        let strip = packing.strip(lines, panel..packing.panels, left.rows());
        let sums = Sums::new(sums, row, column + panel * LANES, resume);
        multiply(isa, left, strip, sums, ahead[packing.line(panel, 0)..].as_ptr());
        panel += strip.panels;
    }
}
