//! One task of attention: scores, softmax and the weighted sum, a segment at a time.

use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::Pages;
use super::segments::{SEGMENT_PAGES, SEGMENT_TOKENS, segments_of, visible_blocks};
use super::softmax::{self, STATE_EXTRA};
use crate::cpu::buffer::Rows;
use crate::cpu::isa::{Isa, LANES, Line};
use crate::cpu::matmul::{Accumulators, Lhs, matmul};
use crate::cpu::operand::{Operand, fill_words, words_of};
use crate::cpu::packing::Packing;
use crate::{Attention, PAGE_TOKENS, Row};

/// A task covers some rows, the query heads of one KV head, and some segments.
pub struct Task<'a, P> {
    pub qkv: &'a Rows,
    pub cache: &'a P,
    pub attention: &'a Attention<'a>,
    pub key_head: usize,
    pub rows: Range<usize>,
    pub segments: Range<usize>,
}

/// Neighbouring queries that read one page, which is the `block`th of their sequences.
struct PageVisit {
    block: usize,
    page: usize,
    queries: Range<usize>,
}

/// A thread's scratch buffers, each with a row for every query.
#[derive(Default)]
pub struct Scratch {
    queries: Operand,
    visits: Vec<PageVisit>,
    packed: Vec<Line>,
    /// A segment's scores, and then its weights.
    scores: Rows,
    segment_states: Rows,
    pub states: Rows,
}

impl<P: Pages> Task<'_, P> {
    pub fn queries(&self) -> usize {
        self.rows.len() * self.attention.heads.group()
    }

    /// Returns a query's row and head.
    #[inline(always)]
    pub fn row_and_head(&self, query: usize) -> (usize, usize) {
        let group = self.attention.heads.group();
        (self.rows.start + query / group, self.key_head * group + query % group)
    }

    fn plan(&self, visits: &mut Vec<PageVisit>) {
        let Attention { heads, window, tables, .. } = *self.attention;
        let rows = &self.attention.rows[self.rows.clone()];
        let own = segments_of(rows, window);
        visits.clear();
        for block in
            own.start.max(self.segments.start) * SEGMENT_PAGES..own.end.min(self.segments.end) * SEGMENT_PAGES
        {
            let page_of = |row: &Row| {
                visible_blocks(row, window, PAGE_TOKENS).contains(&block).then(|| row.page(tables, block))
            };
            let mut end = 0;
            for sharing_rows in rows.chunk_by(|a, b| page_of(a) == page_of(b)) {
                let queries = end..end + sharing_rows.len() * heads.group();
                end = queries.end;
                visits.extend(page_of(&sharing_rows[0]).map(|page| PageVisit { block, page, queries }));
            }
        }
    }

    /// Leaves each query's state in `scratch.states`.
    #[inline(always)]
    pub fn run<I: Isa>(
        &self,
        isa: I,
        Scratch { queries, visits, packed, scores, segment_states, states }: &mut Scratch,
    ) {
        let count = self.queries();
        let size = self.attention.heads.size;
        queries.reshape::<I>(count, size);
        scores.reshape(count, SEGMENT_TOKENS);
        segment_states.reshape(count, self.attention.value_size() + STATE_EXTRA);
        states.reshape(count, self.attention.value_size() + STATE_EXTRA);
        for query in 0..count {
            let (row, head) = self.row_and_head(query);
            fill_words(isa, queries.words.row_mut(query), &self.qkv.row(row)[head * size..][..size]);
            softmax::clear(states.row_mut(query));
        }
        self.plan(visits);

        let page = |visit: &PageVisit| self.cache.addresses(self.key_head, visit.page);
        let mut done = 0;
        for segment in visits.chunk_by(|a, b| a.block / SEGMENT_PAGES == b.block / SEGMENT_PAGES) {
            done += segment.len();
            let origin = segment[0].block / SEGMENT_PAGES * SEGMENT_TOKENS;
            let slot = |visit: &PageVisit| visit.block * PAGE_TOKENS - origin;
            // Pages are scattered, so each matmul fetches what the next will read.
            for (index, visit) in segment.iter().enumerate() {
                let ahead = segment.get(index + 1).map_or(page(&segment[0])[1], |next| page(next)[0]);
                let lhs = Lhs::new(&queries.words, visit.queries.clone(), 0);
                let at = (visit.queries.start, slot(visit), false);
                matmul_page(
                    isa,
                    lhs,
                    self.cache.keys::<I>(self.key_head, visit.page, packed),
                    scores,
                    at,
                    ahead,
                );
            }
            self.exponentiate(isa, origin, scores, segment_states);
            for (index, visit) in segment.iter().enumerate() {
                let after = || page(visits.get(done).unwrap_or(visit))[0];
                let ahead = segment.get(index + 1).map_or_else(after, |next| page(next)[1]);
                let lhs = Lhs::new(scores, visit.queries.clone(), words_of::<I>(0..slot(visit)).end);
                let at = (visit.queries.start, 0, true);
                matmul_page(
                    isa,
                    lhs,
                    self.cache.values::<I>(self.key_head, visit.page, packed),
                    segment_states,
                    at,
                    ahead,
                );
            }
            for (_, queries) in self.readers(origin) {
                for query in queries {
                    softmax::merge_states::<I>(states.row_mut(query), segment_states.row(query));
                }
            }
        }
    }

    /// For each row that attends to the segment at `origin`, yields the slots that it sees and its queries.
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
    fn exponentiate<I: Isa>(&self, isa: I, origin: usize, scores: &mut Rows, segment_states: &mut Rows) {
        let (scale, size) = (self.attention.scale * LOG2_E, self.attention.value_size());
        for (slots, queries) in self.readers(origin) {
            let pages = slots.start / PAGE_TOKENS * PAGE_TOKENS..slots.end.next_multiple_of(PAGE_TOKENS);
            for query in queries {
                let scores = &mut scores.row_mut(query)[..pages.end];
                scores[pages.start..slots.start].fill(f32::NEG_INFINITY);
                scores[slots.end..].fill(f32::NEG_INFINITY);
                let (weighted_sum, extra) = segment_states.row_mut(query).split_at_mut(size);
                weighted_sum.fill(0.0);
                extra.copy_from_slice(&softmax::exponentiate(isa, scores, pages.start, scale));
            }
        }
    }
}

/// Multiplies by a page's keys or values into `sums`, from a row and column on. With `resume`, it adds to
/// what is there.
#[inline(always)]
pub fn matmul_page<I: Isa>(
    isa: I,
    lhs: Lhs,
    (packing, lines): (Packing, &[Line]),
    sums: &mut Rows,
    (row, column, resume): (usize, usize, bool),
    ahead: *const Line,
) {
    let mut panel = 0;
    while panel < packing.panels {
        let strip = packing.strip(lines, panel..packing.panels, lhs.rows());
        let sums = Accumulators::new(sums, row, column + panel * LANES, resume);
        matmul(isa, lhs, strip, sums, ahead.wrapping_add(packing.line(panel, 0)));
        panel += strip.panels;
    }
}
