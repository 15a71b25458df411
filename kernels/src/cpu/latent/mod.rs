//! Latent attention, as paged attention with one KV head. A row with a selection of positions attends to virtual
//! pages, each of which gathers 64 of them, so its cost does not grow with the context.

mod cache;
mod indexer;

pub use cache::LatentCache;
use cache::{Vectors, pack_keys, pack_values};
pub use indexer::select_positions;

use super::attention::{self, Pages};
use super::buffer::Rows;
use super::context::Workspace;
use super::isa::{Isa, Line};
use super::operand::Operand;
use super::packing::Packing;
use super::thread_pool::ThreadPool;
use crate::{Attention, PAGE_TOKENS};

/// The virtual pages are numbered after the cache's own, by row and then by block of its selection.
struct LatentPages<'a> {
    cache: &'a LatentCache,
    rank: usize,
    attention: &'a Attention<'a>,
    selection: Option<&'a Rows>,
}

impl LatentPages<'_> {
    #[inline(always)]
    fn vectors(&self, page: usize) -> Vectors<'_> {
        let (Some(number), Some(selection)) = (page.checked_sub(self.cache.pages), self.selection) else {
            return self.cache.page(page);
        };
        let blocks = selection.width().div_ceil(PAGE_TOKENS);
        let row = &self.attention.rows[number / blocks];
        let positions = &selection.row(number / blocks)[number % blocks * PAGE_TOKENS..];
        std::array::from_fn(|slot| {
            // The slots past the selection's end are masked, so any token can fill them.
            let position = positions[slot.min(positions.len() - 1)] as usize;
            self.cache.vector(row.page(self.attention.tables, position / PAGE_TOKENS), position % PAGE_TOKENS)
        })
    }
}

impl Pages for LatentPages<'_> {
    #[inline(always)]
    fn keys<'a, I: Isa>(&'a self, _: usize, page: usize, spare: &'a mut Vec<Line>) -> (Packing, &'a [Line]) {
        pack_keys::<I>(&self.vectors(page), spare)
    }

    #[inline(always)]
    fn values<'a, I: Isa>(
        &'a self,
        _: usize,
        page: usize,
        spare: &'a mut Vec<Line>,
    ) -> (Packing, &'a [Line]) {
        pack_values::<I>(&self.vectors(page), self.rank, spare)
    }

    #[inline(always)]
    fn addresses(&self, _: usize, page: usize) -> [*const Line; 2] {
        // A virtual page has no one address.
        [self.cache.vector(if page < self.cache.pages { page } else { 0 }, 0).as_ptr().cast(); 2]
    }
}

pub fn attend_latent<I: Isa>(
    isa: I,
    workers: &ThreadPool,
    (queries, cache): (&Rows, &LatentCache),
    attention: &Attention,
    selection: Option<&Rows>,
    Workspace { partial_attention, virtual_rows, virtual_tables, .. }: &mut Workspace,
    out: &mut Operand,
) {
    let top_k = selection.map_or(usize::MAX, Rows::width);
    attention.rows.clone_into(virtual_rows);
    attention.tables.clone_into(virtual_tables);
    for (index, row) in virtual_rows.iter_mut().enumerate().filter(|(_, row)| row.position as usize >= top_k)
    {
        let blocks = top_k.div_ceil(PAGE_TOKENS);
        (row.position, row.table) = (top_k as u32 - 1, virtual_tables.len() as u32);
        virtual_tables.extend((0..blocks).map(|block| (cache.pages + index * blocks + block) as u32));
    }
    let pages = LatentPages { cache, rank: attention.value_size(), attention, selection };
    let attention = &Attention { rows: virtual_rows, tables: virtual_tables, ..*attention };
    attention::attend(isa, workers, (queries, &pages), attention, None, partial_attention, out);
}
