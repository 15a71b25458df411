//! Plans an attention's work: which rows go through which pages together.
//!
//! Neighbouring rows that share much of their context, such as a chunk of a prompt or the trials of one case,
//! form a tile whose shared pages are read once. Sharing never changes the order in which a row meets its
//! pages. Splitting a tile over its pages (split-KV), to occupy a device with few rows, does change its
//! rounding.

use std::cmp::Reverse;
use std::ops::Range;

use crate::{Attention, PAGE_TOKENS, Row};

pub const NONE: u32 = u32::MAX;
/// Shorter work items would spend more on their partial results than on their pages.
const MIN_SPLIT_VISITS: usize = 4;

/// One page, at one block of positions, for some of a tile's rows.
#[derive(Clone, Copy, Debug)]
pub struct PageVisit {
    pub page: u32,
    pub block: u16,
    pub first_row: u8,
    pub end_row: u8,
}

/// What one thread block does for each KV head.
#[derive(Clone, Copy, Debug)]
pub struct WorkItem {
    pub first_row: u32,
    pub rows: u32,
    pub first_visit: u32,
    pub visits: u32,
    /// The item's first row among the partial results, or `NONE` if its tile is not split.
    pub partial: u32,
}

/// A row of a split tile, whose partial results are `step` rows apart.
#[derive(Clone, Copy, Debug)]
pub struct Merge {
    pub row: u32,
    pub partial: u32,
    pub step: u32,
    pub parts: u32,
}

#[derive(Default)]
pub struct Tiling {
    /// The work items are sorted longest first, so that the device's last blocks are short.
    pub items: Vec<WorkItem>,
    pub visits: Vec<PageVisit>,
    pub merges: Vec<Merge>,
    pub partial_rows: usize,
}

fn blocks(row: &Row, window: Option<usize>) -> Range<usize> {
    let visible = row.visible(window);
    visible.start / PAGE_TOKENS..visible.end.div_ceil(PAGE_TOKENS)
}

/// Whether the row has the first third of its pages in common with the one before it. What sequences
/// share is a prefix, so one page tells. Less, such as the start of all cases, is left to the L2 cache.
fn shares_prefix(Attention { window, tables, .. }: &Attention, before: &Row, row: &Row) -> bool {
    let seen = blocks(row, *window);
    let block = seen.start + seen.len() / 3;
    before.precedes(row)
        || blocks(before, *window).contains(&block) && before.page(tables, block) == row.page(tables, block)
}

impl Tiling {
    /// With `wanted_items`, tiles are split until none has more than its share of the page visits.
    pub fn new(attention: &Attention, tile_rows: usize, wanted_items: Option<usize>) -> Self {
        let mut tiling = Self::default();
        let mut first_row = 0;
        for sharing_rows in attention.rows.chunk_by(|before, row| shares_prefix(attention, before, row)) {
            for rows in sharing_rows.chunks(tile_rows) {
                tiling.add_tile(attention, first_row, rows);
                first_row += rows.len();
            }
        }
        if let Some(wanted) = wanted_items {
            tiling.split(tiling.visits.len().div_ceil(wanted).max(MIN_SPLIT_VISITS) as u32);
        }
        tiling.items.sort_by_key(|item| Reverse(item.visits));
        tiling
    }

    fn add_tile(&mut self, Attention { window, tables, .. }: &Attention, first_row: usize, rows: &[Row]) {
        let seen_by = |run: &[Row]| blocks(&run[0], *window).start..blocks(&run[run.len() - 1], *window).end;
        let runs: Vec<_> = rows.chunk_by(Row::precedes).map(|run| (run, seen_by(run))).collect();
        let first_block = runs.iter().map(|(_, seen)| seen.start).min().unwrap_or(0);
        let end_block = runs.iter().map(|(_, seen)| seen.end).max().unwrap_or(0);
        let first_visit = self.visits.len();
        for block in first_block..end_block {
            let mut end_row = 0;
            for (run, seen) in &runs {
                let first_row = end_row;
                end_row += run.len() as u8;
                if !seen.contains(&block) {
                    continue;
                }
                let page = run[0].page(tables, block) as u32;
                let block = block as u16;
                match self.visits[first_visit..].last_mut() {
                    Some(last) if (last.page, last.block, last.end_row) == (page, block, first_row) => {
                        last.end_row = end_row;
                    }
                    _ => self.visits.push(PageVisit { page, block, first_row, end_row }),
                }
            }
        }
        self.items.push(WorkItem {
            first_row: first_row as u32,
            rows: rows.len() as u32,
            first_visit: first_visit as u32,
            visits: (self.visits.len() - first_visit) as u32,
            partial: NONE,
        });
    }

    fn split(&mut self, max_visits: u32) {
        for tile in std::mem::take(&mut self.items) {
            let parts = tile.visits.div_ceil(max_visits);
            let partial = self.partial_rows as u32;
            if parts == 1 {
                self.items.push(tile);
                continue;
            }
            let start = |part: u32| (u64::from(tile.visits) * u64::from(part) / u64::from(parts)) as u32;
            self.items.extend((0..parts).map(|part| WorkItem {
                first_visit: tile.first_visit + start(part),
                visits: start(part + 1) - start(part),
                partial: partial + part * tile.rows,
                ..tile
            }));
            self.merges.extend((0..tile.rows).map(|row| Merge {
                row: tile.first_row + row,
                partial: partial + row,
                step: tile.rows,
                parts,
            }));
            self.partial_rows += (parts * tile.rows) as usize;
        }
    }
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;
    use crate::Heads;

    fn attention<'a>(rows: &'a [Row], tables: &'a [u32], window: Option<usize>) -> Attention<'a> {
        Attention {
            heads: Heads { query: 4, key_value: 1, size: 64 },
            scale: 1.0,
            window,
            latent_rank: None,
            rows,
            tables,
        }
    }

    #[test]
    fn the_trials_of_a_case_share_a_tile_and_read_its_prompt_once() {
        // Two cases of three trials: 15 pages common to all, 38 to a case, and 4 of a trial's own.
        let table = |pass: u32| {
            (0..15)
                .chain((15..53).map(move |page| page + 100 * (pass / 3)))
                .chain((0..4).map(move |page| 1000 + 4 * pass + page))
        };
        let tables: Vec<u32> = (0..6).flat_map(table).collect();
        let rows: Vec<Row> =
            (0..6).map(|pass| Row { token: 0, position: 56 * 64 + pass, table: 57 * pass }).collect();
        let tiling = Tiling::new(&attention(&rows, &tables, None), 16, None);
        let items: Vec<_> = tiling.items.iter().map(|item| (item.rows, item.visits)).collect();
        assert_eq!(items, [(3, 53 + 3 * 4); 2]);
    }

    #[test]
    fn every_row_meets_each_of_its_pages_once_from_left_to_right() {
        let mut rng = ChaCha8Rng::seed_from_u64(1);
        for _ in 0..300 {
            let window = [None, Some(1), Some(70), Some(500)][rng.random_range(0..4)];
            let mut rows = Vec::new();
            let mut tables = Vec::new();
            let mut pages = Vec::<u32>::new();
            for sequence in 0..rng.random_range(1..12) {
                let first = rng.random_range(0..1500);
                let positions = first..first + [1, 1, 3, 90][rng.random_range(0..4)];
                pages.truncate(rng.random_range(0..30));
                pages.extend((pages.len() as u32..30).map(|block| 100 * sequence + block));
                let row = |position| Row { token: 0, position, table: tables.len() as u32 };
                let first_block = blocks(&row(first), window).start;
                let start = tables.len();
                rows.extend(positions.map(row));
                tables.extend(&pages);
                tables[start..start + first_block].fill(NONE);
            }
            let wanted = rng.random_bool(0.5).then(|| rng.random_range(1..100));
            let mut tiling =
                Tiling::new(&attention(&rows, &tables, window), rng.random_range(1..=64), wanted);

            tiling.items.sort_by_key(|item| item.first_visit);
            let mut met = vec![Vec::new(); rows.len()];
            for item in &tiling.items {
                for visit in &tiling.visits[item.first_visit as usize..][..item.visits as usize] {
                    assert!(visit.page != NONE && u32::from(visit.end_row) <= item.rows);
                    for row in visit.first_row..visit.end_row {
                        met[item.first_row as usize + row as usize]
                            .push((visit.block as usize, visit.page as usize));
                    }
                }
            }
            for (row, mut met) in rows.iter().zip(met) {
                met.retain(|(block, _)| blocks(row, window).contains(block));
                let expected: Vec<_> =
                    blocks(row, window).map(|block| (block, row.page(&tables, block))).collect();
                assert_eq!(met, expected);
            }
        }
    }
}
