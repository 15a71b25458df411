//! One layer's keys and values, stored as packed matrices so that attention is two products.

use anyhow::{Result, ensure};
use rayon::prelude::*;

use super::buffer::{Lines, Rows};
use super::isa::{LANES, Line};
use super::math::narrow;
use super::product::{MAX_DEPTH, Panels};
use crate::{Heads, PAGE_TOKENS, PoolBatch};

/// A head's page holds its keys (columns are slots, inputs are dimensions) and then its values
/// (columns are dimensions, inputs are slots).
pub struct Cache {
    heads: Vec<Lines>,
    layout: PageLayout,
}

#[derive(Clone, Copy)]
struct PageLayout {
    head_size: usize,
}

impl PageLayout {
    fn key_lines(self) -> usize {
        PAGE_TOKENS / LANES * self.head_size / 2
    }

    fn lines(self) -> usize {
        2 * self.key_lines()
    }

    /// The lines that hold a slot's key, in its lane.
    fn key_panel(self, page: u32, slot: usize) -> usize {
        page as usize * self.lines() + slot / LANES * self.head_size / 2
    }

    /// The line that holds 16 dimensions of a slot's value, in its half of each lane.
    fn value_line(self, page: u32, slot: usize, panel: usize) -> usize {
        page as usize * self.lines() + self.key_lines() + panel * PAGE_TOKENS / 2 + slot / 2
    }

    fn write(self, lines: &mut [Line], page: u32, slot: usize, key: &[f32], value: &[f32]) {
        for (line, pair) in lines[self.key_panel(page, slot)..].iter_mut().zip(key.as_chunks::<2>().0) {
            line.0[slot % LANES] = pair.map(narrow);
        }
        for (panel, dimensions) in value.chunks(LANES).enumerate() {
            for (lane, &dimension) in lines[self.value_line(page, slot, panel)].0.iter_mut().zip(dimensions) {
                lane[slot % 2] = narrow(dimension);
            }
        }
    }

    fn copy(self, lines: &mut [Line], from: u32, to: u32, slot: usize) {
        for pair in 0..self.head_size / 2 {
            lines[self.key_panel(to, slot) + pair].0[slot % LANES] =
                lines[self.key_panel(from, slot) + pair].0[slot % LANES];
        }
        for panel in 0..self.head_size / LANES {
            let source = lines[self.value_line(from, slot, panel)];
            for (lane, source) in lines[self.value_line(to, slot, panel)].0.iter_mut().zip(source.0) {
                lane[slot % 2] = source[slot % 2];
            }
        }
    }
}

impl Cache {
    pub(super) fn new(heads: Heads, pages: usize) -> Result<Self> {
        ensure!(
            heads.size.is_multiple_of(LANES) && (LANES..=MAX_DEPTH).contains(&heads.size),
            "head size {} is not a multiple of {LANES} up to {MAX_DEPTH}",
            heads.size
        );
        let layout = PageLayout { head_size: heads.size };
        let heads =
            (0..heads.key_value).map(|_| Lines::zeroed(pages * layout.lines())).collect::<Result<_>>()?;
        Ok(Self { heads, layout })
    }

    pub(super) fn store(&mut self, qkv: &Rows, heads: Heads, pool: &PoolBatch) {
        let layout = self.layout;
        self.heads.par_iter_mut().enumerate().for_each(|(head, lines)| {
            let lines = lines.as_mut_slice();
            for write in &pool.writes {
                let row = &qkv.row(write.row as usize)[heads.query_width() + head * heads.size..];
                let (key, value) = (&row[..heads.size], &row[heads.key_width()..][..heads.size]);
                layout.write(lines, write.page, write.slot as usize, key, value);
            }
            for copy in &pool.copies {
                for slot in copy.slots.clone() {
                    layout.copy(lines, copy.from, copy.to, slot);
                }
            }
        });
    }

    /// A page's keys and values.
    pub(super) fn page(&self, head: usize, page: usize) -> (Panels<'_>, Panels<'_>) {
        let lines = &self.heads[head].as_slice()[page * self.layout.lines()..][..self.layout.lines()];
        let (keys, values) = lines.split_at(self.layout.key_lines());
        let size = self.layout.head_size;
        (
            Panels { lines: keys, count: PAGE_TOKENS / LANES, stride: size / 2, pairs: size / 2 },
            Panels { lines: values, count: size / LANES, stride: PAGE_TOKENS / 2, pairs: PAGE_TOKENS / 2 },
        )
    }
}
