//! One layer's keys and values, stored as packed matrices so that attention is two products.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use anyhow::{Result, ensure};

use super::buffer::Lines;
use super::isa::{Isa, LANES, Line};
use super::math::narrow;
use super::packing::Packing;
use crate::{Heads, PAGE_TOKENS, PageCopy, SlotWrite};

/// bf16 values in a line.
const LINE_VALUES: usize = 2 * LANES;

pub struct Cache {
    lines: Lines,
    pub(super) layout: PageLayout,
}

/// For each head, a page holds its keys (columns are slots, inputs are dimensions) and then its
/// values (columns are dimensions, inputs are slots).
#[derive(Clone, Copy)]
pub struct PageLayout {
    heads: Heads,
    pub keys: Packing,
    pub values: Packing,
}

impl PageLayout {
    #[inline(always)]
    fn first_line(self, head: usize, page: usize) -> usize {
        (page * self.heads.key_value + head) * 2 * self.keys.lines()
    }

    /// Where one dimension of a slot's key and of its value lie, counted in bf16 values.
    #[inline(always)]
    fn places(self, head: usize, page: u32, slot: usize, dimension: usize) -> [usize; 2] {
        let first = self.first_line(head, page as usize);
        let key = first + self.keys.line(slot / LANES, dimension / 2);
        let value = first + self.keys.lines() + self.values.line(dimension / LANES, slot / 2);
        [
            key * LINE_VALUES + slot % LANES * 2 + dimension % 2,
            value * LINE_VALUES + dimension % LANES * 2 + slot % 2,
        ]
    }
}

/// Lets many threads fill slots, which share cache lines.
pub struct Writer<'a> {
    values: &'a [AtomicU16],
    layout: PageLayout,
}

impl Writer<'_> {
    #[inline(always)]
    pub fn write(&self, head: usize, at: &SlotWrite, key: &[f32], value: &[f32]) {
        for (dimension, (&key, &value)) in key.iter().zip(value).enumerate() {
            let [key_place, value_place] = self.layout.places(head, at.page, at.slot as usize, dimension);
            self.values[key_place].store(narrow(key), Relaxed);
            self.values[value_place].store(narrow(value), Relaxed);
        }
    }

    pub fn copy(&self, head: usize, slot: usize, copy: &PageCopy) {
        for dimension in 0..self.layout.heads.size {
            let places = |page: u32| self.layout.places(head, page, slot, dimension);
            for (from, to) in places(copy.from).into_iter().zip(places(copy.to)) {
                self.values[to].store(self.values[from].load(Relaxed), Relaxed);
            }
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
        let (keys, values) =
            (Packing::new::<I>(PAGE_TOKENS, heads.size), Packing::new::<I>(heads.size, PAGE_TOKENS));
        let layout = PageLayout { heads, keys, values };
        Ok(Self { lines: Lines::zeroed(layout.first_line(0, pages))?, layout })
    }

    pub(super) fn writer(&mut self) -> Writer<'_> {
        let values: &mut [u16] = bytemuck::cast_slice_mut(self.lines.as_mut_slice());
        // SAFETY: `AtomicU16` has the layout of `u16`, and the borrow is exclusive.
        let values = unsafe { std::slice::from_raw_parts(values.as_mut_ptr().cast(), values.len()) };
        Writer { values, layout: self.layout }
    }

    /// A page's keys and values.
    #[inline(always)]
    pub(super) fn page(&self, head: usize, page: usize) -> (&[Line], &[Line]) {
        let half = self.layout.keys.lines();
        self.lines.as_slice()[self.layout.first_line(head, page)..][..2 * half].split_at(half)
    }
}
