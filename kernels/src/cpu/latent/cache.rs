//! The paged cache of latent attention and of its indexer. A token's vector is one row of bf16, stored once,
//! and a page is packed for a matmul when it is read. Every query head of a row reads the same page, so packing
//! costs little beside their products.

use anyhow::{Result, ensure};

use crate::cpu::buffer::{Lines, Rows};
use crate::cpu::convert::f32_to_bf16;
use crate::cpu::isa::{Isa, LANES, Line};
use crate::cpu::kv_cache::are_finite;
use crate::cpu::packing::Packing;
use crate::cpu::rope::rotate;
use crate::{PAGE_TOKENS, PoolBatch};

/// The vectors of a page's tokens, or of as many that were selected.
pub type Vectors<'a> = [&'a [u16]; PAGE_TOKENS];

pub struct LatentCache {
    lines: Lines,
    pub(super) width: usize,
    pub(super) pages: usize,
}

impl LatentCache {
    pub(in crate::cpu) fn new(width: usize, pages: usize) -> Result<Self> {
        ensure!(width > 0 && width.is_multiple_of(LANES), "a latent of {width} is not a multiple of {LANES}");
        let bytes = pages * PAGE_TOKENS * width * size_of::<u16>();
        Ok(Self { lines: Lines::zeroed(bytes / size_of::<Line>())?, width, pages })
    }

    #[inline(always)]
    pub(super) fn vector(&self, page: usize, slot: usize) -> &[u16] {
        &bytemuck::cast_slice(self.lines.as_slice())[(page * PAGE_TOKENS + slot) * self.width..][..self.width]
    }

    #[inline(always)]
    pub(super) fn page(&self, page: usize) -> Vectors<'_> {
        std::array::from_fn(|slot| self.vector(page, slot))
    }

    /// One thread does it all, since a row is about a kilobyte.
    pub(in crate::cpu) fn store(&mut self, x: &mut Rows, cos_sin: &Rows, pool: &PoolBatch) {
        let width = self.width;
        let values: &mut [u16] = bytemuck::cast_slice_mut(self.lines.as_mut_slice());
        let start = |page: u32, slot: usize| (page as usize * PAGE_TOKENS + slot) * width;
        for write in &pool.writes {
            let row = x.row_mut(write.row as usize);
            let (latent, key) = row.split_at_mut(width - cos_sin.width());
            rotate(key, cos_sin.row(write.row as usize));
            if !are_finite(latent) {
                latent.fill(0.0);
                key.fill(f32::NAN);
            }
            for (stored, &value) in values[start(write.page, write.slot as usize)..].iter_mut().zip(&*row) {
                *stored = f32_to_bf16(value);
            }
        }
        for copy in &pool.copies {
            let from = start(copy.from, copy.slots.start)..start(copy.from, copy.slots.end);
            values.copy_within(from, start(copy.to, copy.slots.start));
        }
    }
}

/// Packs the vectors as keys: the columns are tokens, and the inputs are dimensions.
#[inline(always)]
pub fn pack_keys<'a, I: Isa>(vectors: &Vectors, spare: &'a mut Vec<Line>) -> (Packing, &'a [Line]) {
    let packing = Packing::new::<I>(PAGE_TOKENS, vectors[0].len());
    let lines = room_for(packing, spare);
    let step = packing.line(0, 1);
    for (panel, vectors) in vectors.as_chunks::<LANES>().0.iter().enumerate() {
        let pairs = vectors.map(|vector| &vector.as_chunks::<2>().0[..packing.pairs]);
        let own = lines[packing.line(panel, 0)..].iter_mut().step_by(step);
        for (pair, line) in (0..packing.pairs).zip(own) {
            line.0 = std::array::from_fn(|lane| pairs[lane][pair]);
        }
    }
    (packing, lines)
}

/// Packs the vectors' first `rank` dimensions as values: the columns are dimensions, and the inputs are tokens.
#[inline(always)]
pub fn pack_values<'a, I: Isa>(
    vectors: &Vectors,
    rank: usize,
    spare: &'a mut Vec<Line>,
) -> (Packing, &'a [Line]) {
    let packing = Packing::new::<I>(rank, PAGE_TOKENS);
    let lines = room_for(packing, spare);
    for (pair, [even, odd]) in vectors.as_chunks::<2>().0.iter().enumerate() {
        let panels = even[..rank].as_chunks::<LANES>().0.iter().zip(odd.as_chunks::<LANES>().0);
        for (panel, (even, odd)) in panels.enumerate() {
            lines[packing.line(panel, pair)].0 = std::array::from_fn(|lane| [even[lane], odd[lane]]);
        }
    }
    (packing, lines)
}

#[inline(always)]
fn room_for(packing: Packing, spare: &mut Vec<Line>) -> &mut [Line] {
    if spare.len() < packing.lines() {
        spare.resize(packing.lines(), bytemuck::Zeroable::zeroed());
    }
    &mut spare[..packing.lines()]
}
