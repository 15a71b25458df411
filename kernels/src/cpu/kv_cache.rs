//! One layer's paged KV cache. Pages are stored as packed matrices, so that attention is two matmuls.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use anyhow::{Result, ensure};
use half::bf16;

use super::attention::Pages;
use super::buffer::Lines;
use super::convert::f32_to_bf16;
use super::isa::{Isa, LANES, Line};
use super::packing::Packing;
use crate::{Heads, PAGE_TOKENS, PageCopy, SlotWrite};

/// The number of bf16 values in a cache line.
const LINE_VALUES: usize = 2 * LANES;
const MAX_VALUE: f32 = bf16::MAX.to_f32_const();

/// A prompt's pages mostly have consecutive numbers. Within an extent of this many, a head's keys
/// lie end to end, and so do its values, which makes streams long enough to be prefetched.
const EXTENT_PAGES: usize = 8;

pub struct Cache {
    lines: Lines,
    layout: PageLayout,
}

/// For each head, a page has keys (columns are slots, inputs are dimensions) and values (columns
/// are dimensions, inputs are slots).
#[derive(Clone, Copy)]
struct PageLayout {
    heads: Heads,
    keys: Packing,
    values: Packing,
}

impl PageLayout {
    /// Returns the first line of a page's keys and that of its values.
    #[inline(always)]
    fn first_lines(self, head: usize, page: usize) -> [usize; 2] {
        let keys =
            (page / EXTENT_PAGES * self.heads.key_value + head) * 2 * EXTENT_PAGES + page % EXTENT_PAGES;
        [keys * self.keys.lines(), (keys + EXTENT_PAGES) * self.keys.lines()]
    }

    /// Yields the offset, in bf16 values, of each pair of dimensions of a slot's key.
    #[inline(always)]
    fn key_offsets(self, head: usize, page: u32, slot: usize) -> impl Iterator<Item = usize> {
        let first = self.first_lines(head, page as usize)[0] + self.keys.line(slot / LANES, 0);
        let stride = self.keys.line(slot / LANES, 1) - self.keys.line(slot / LANES, 0);
        (0..self.keys.pairs).map(move |pair| (first + pair * stride) * LINE_VALUES + slot % LANES * 2)
    }

    /// Yields the offset of each 16 dimensions of a slot's value, which take every second element from there.
    #[inline(always)]
    fn value_offsets(self, head: usize, page: u32, slot: usize) -> impl Iterator<Item = usize> {
        let first = self.first_lines(head, page as usize)[1];
        (0..self.values.panels)
            .map(move |panel| (first + self.values.line(panel, slot / 2)) * LINE_VALUES + slot % 2)
    }
}

/// Whether bf16 holds all as finite numbers. `Backend::rope_and_store` explains why only such values are stored.
#[inline(always)]
pub fn are_finite(values: &[f32]) -> bool {
    // A fold is vectorised, unlike a search that can stop early.
    values.iter().fold(true, |all, value| all & (value.abs() <= MAX_VALUE))
}

/// Lets many threads fill slots, which share cache lines.
pub struct Writer<'a> {
    values: &'a [AtomicU16],
    layout: PageLayout,
}

impl Writer<'_> {
    #[inline(always)]
    pub fn write(&self, head: usize, at: &SlotWrite, key: &[f32], value: &[f32]) {
        let slot = at.slot as usize;
        let is_finite = are_finite(value);
        for (offset, pair) in self.layout.key_offsets(head, at.page, slot).zip(key.as_chunks::<2>().0) {
            for (cell, &dimension) in self.values[offset..offset + 2].iter().zip(pair) {
                cell.store(if is_finite { f32_to_bf16(dimension) } else { bf16::NAN.to_bits() }, Relaxed);
            }
        }
        for (offset, panel) in
            self.layout.value_offsets(head, at.page, slot).zip(value.as_chunks::<LANES>().0)
        {
            let cells = &self.values[offset..offset + LINE_VALUES - 1];
            for (lane, dimension) in panel.map(f32_to_bf16).into_iter().enumerate() {
                cells[2 * lane].store(if is_finite { dimension } else { 0 }, Relaxed);
            }
        }
    }

    pub fn copy(&self, head: usize, slot: usize, copy: &PageCopy) {
        let offsets = |page: u32| {
            let keys = self.layout.key_offsets(head, page, slot).flat_map(|offset| offset..offset + 2);
            let values = self.layout.value_offsets(head, page, slot);
            keys.chain(values.flat_map(|offset| (offset..offset + LINE_VALUES).step_by(2)))
        };
        for (from, to) in offsets(copy.from).zip(offsets(copy.to)) {
            self.values[to].store(self.values[from].load(Relaxed), Relaxed);
        }
    }
}

impl Cache {
    pub(super) fn new<I: Isa>(_: I, heads: Heads, pages: usize) -> Result<Self> {
        ensure!(
            heads.size > 0 && heads.size.is_multiple_of(LANES),
            "head size {} is not a multiple of {LANES}",
            heads.size
        );
        let keys = Packing::new::<I>(PAGE_TOKENS, heads.size);
        let values = Packing::new::<I>(heads.size, PAGE_TOKENS);
        let layout = PageLayout { heads, keys, values };
        Ok(Self {
            lines: Lines::zeroed(layout.first_lines(0, pages.next_multiple_of(EXTENT_PAGES))[0])?,
            layout,
        })
    }

    pub(super) fn writer(&mut self) -> Writer<'_> {
        let values: &mut [u16] = bytemuck::cast_slice_mut(self.lines.as_mut_slice());
        // SAFETY: `AtomicU16` has the layout of `u16`, and the borrow is exclusive.
        let values = unsafe { std::slice::from_raw_parts(values.as_mut_ptr().cast(), values.len()) };
        Writer { values, layout: self.layout }
    }
}

impl Pages for Cache {
    #[inline(always)]
    fn keys<'a, I: Isa>(&'a self, head: usize, page: usize, _: &'a mut Vec<Line>) -> (Packing, &'a [Line]) {
        let (packing, [first, _]) = (self.layout.keys, self.layout.first_lines(head, page));
        (packing, &self.lines.as_slice()[first..][..packing.lines()])
    }

    #[inline(always)]
    fn values<'a, I: Isa>(&'a self, head: usize, page: usize, _: &'a mut Vec<Line>) -> (Packing, &'a [Line]) {
        let (packing, [_, first]) = (self.layout.values, self.layout.first_lines(head, page));
        (packing, &self.lines.as_slice()[first..][..packing.lines()])
    }

    #[inline(always)]
    fn addresses(&self, head: usize, page: usize) -> [*const Line; 2] {
        self.layout.first_lines(head, page).map(|first| self.lines.as_slice().as_ptr().wrapping_add(first))
    }
}
