//! A step's metadata, laid end to end for a single upload.

use anyhow::{Result, ensure};

use super::buffer::{Address, Buffer};
use super::gpu::Gpu;
use super::tiling::{NONE, Tiling};
use crate::{Attention, Batch, PAGE_TOKENS, PoolBatch, Row};

/// A range of the uploaded words that holds `count` records of one kind.
#[derive(Clone, Copy, Default)]
pub struct Section {
    start: usize,
    pub count: usize,
}

pub struct PoolPlan {
    /// The slot mapping: for each row, its page times 64 plus its slot, or `NONE`.
    pub slots: Section,
    pub copies: Section,
    /// The cache must have at least this many pages.
    pub pages: usize,
}

#[derive(Clone, Copy)]
pub struct AttentionPlan {
    pub positions: Section,
    pub items: Section,
    pub visits: Section,
    pub merges: Section,
    /// Latent attention has no tiling. It reads the page tables, from the start that each row has there.
    pub tables: Section,
    pub table_starts: Section,
    pub partial_rows: usize,
    /// The cache must have at least this many pages.
    pub pages: usize,
}

#[derive(Default)]
pub struct Plan {
    pub tokens: Section,
    pub positions: Section,
    pub sampled: Section,
    pub runs: Section,
    /// The index of each chain's first run, and then the number of runs.
    pub chains: Section,
    pub pools: Vec<PoolPlan>,
    pub attentions: Vec<AttentionPlan>,
    words: Vec<u32>,
    uploaded: Buffer<u32>,
}

/// Most layers attend alike, and share one tiling.
fn is_alike(a: &Attention, b: &Attention) -> bool {
    (a.heads, a.window, a.latent_rank) == (b.heads, b.window, b.latent_rank)
        && std::ptr::eq(a.rows, b.rows)
        && std::ptr::eq(a.tables, b.tables)
}

fn pages_reached(pages: impl Iterator<Item = u32>) -> usize {
    pages.max().map_or(0, |last| last as usize + 1)
}

impl Plan {
    pub fn address(&self, section: Section) -> Address {
        self.uploaded.address_of(section.start)
    }

    pub fn upload(
        &mut self,
        gpu: &Gpu,
        batch: &Batch,
        attentions: &[Attention],
        tile: impl Fn(&Attention) -> Result<Tiling>,
    ) -> Result<()> {
        let blocks = 1 << u16::BITS;
        ensure!(
            batch.rows.iter().all(|row| row.position as usize / PAGE_TOKENS < blocks),
            "a conversation is longer than {} tokens; lower --context",
            blocks * PAGE_TOKENS
        );
        self.words.clear();
        self.tokens = self.push(batch.rows.iter().map(|row| [row.token]));
        self.positions = self.push(batch.rows.iter().map(|row| [row.position]));
        self.sampled = self.push(batch.sampled.iter().map(|&row| [row]));
        self.runs = self.push(
            batch
                .runs
                .iter()
                .map(|run| [run.rows.start as u32, run.rows.end as u32, run.from.unwrap_or(NONE), run.to]),
        );
        let chains = (0..=batch.runs.len()).filter(|&run| batch.runs.get(run).is_none_or(|run| !run.follows));
        self.chains = self.push(chains.map(|run| [run as u32]));
        self.pools = batch.pools.iter().map(|pool| self.push_pool(pool, batch.rows.len())).collect();
        self.attentions.clear();
        for (index, attention) in attentions.iter().enumerate() {
            let plan = match attentions[..index].iter().position(|earlier| is_alike(earlier, attention)) {
                Some(earlier) => self.attentions[earlier],
                None => self.push_attention(attention, &tile(attention)?),
            };
            self.attentions.push(plan);
        }
        self.uploaded.reserve(gpu, self.words.len().next_power_of_two())?;
        self.uploaded.write(gpu, 0, &self.words)
    }

    /// A section starts at a multiple of 16 bytes.
    fn push<const WORDS: usize>(&mut self, records: impl Iterator<Item = [u32; WORDS]>) -> Section {
        let start = self.words.len().next_multiple_of(4);
        self.words.resize(start, 0);
        self.words.extend(records.flatten());
        Section { start, count: (self.words.len() - start) / WORDS }
    }

    fn push_pool(&mut self, PoolBatch { writes, copies, .. }: &PoolBatch, rows: usize) -> PoolPlan {
        let slots = self.push(std::iter::repeat_n([NONE], rows));
        for write in writes {
            self.words[slots.start..][write.row as usize] = write.page * PAGE_TOKENS as u32 + write.slot;
        }
        let copied = copies.iter().flat_map(|copy| [copy.from, copy.to]);
        PoolPlan {
            slots,
            copies: self.push(
                copies
                    .iter()
                    .map(|copy| [copy.from, copy.to, copy.slots.start as u32, copy.slots.end as u32]),
            ),
            pages: pages_reached(writes.iter().map(|write| write.page).chain(copied)),
        }
    }

    fn push_attention(&mut self, attention: &Attention, tiling: &Tiling) -> AttentionPlan {
        let Tiling { items, visits, merges, partial_rows } = tiling;
        let (tables, rows) =
            attention.latent_rank.map_or((&[][..], &[][..]), |_| (attention.tables, attention.rows));
        let seen = rows.chunk_by(Row::precedes).flat_map(|run| {
            let last = run[run.len() - 1];
            (0..=last.position as usize / PAGE_TOKENS).map(move |block| last.page(tables, block) as u32)
        });
        AttentionPlan {
            tables: self.push(tables.iter().map(|&page| [page])),
            table_starts: self.push(rows.iter().map(|row| [row.table])),
            positions: self.push(attention.rows.iter().map(|row| [row.position])),
            items: self.push(
                items
                    .iter()
                    .map(|item| [item.first_row, item.rows, item.first_visit, item.visits, item.partial]),
            ),
            visits: self.push(visits.iter().map(|visit| {
                let [low, high] = visit.block.to_le_bytes();
                [visit.page, u32::from_le_bytes([low, high, visit.first_row, visit.end_row])]
            })),
            merges: self.push(merges.iter().map(|merge| [merge.row, merge.partial, merge.step, merge.parts])),
            partial_rows: *partial_rows,
            pages: pages_reached(visits.iter().map(|visit| visit.page).chain(seen)),
        }
    }
}
