//! The choice of experts for each row.

use std::ops::Range;

/// A step's choices. It keeps its allocations from one step to the next.
#[derive(Default)]
pub(crate) struct Routing {
    /// By expert, and then by row.
    pub picks: Vec<Pick>,
    /// The experts that have any rows.
    pub shares: Vec<Share>,
    /// For each row, where its picks are, the likeliest first.
    pub places: Vec<usize>,
    ranking: Vec<usize>,
}

pub(crate) struct Pick {
    pub row: usize,
    pub weight: f32,
    expert: usize,
    rank: usize,
}

pub(crate) struct Share {
    pub expert: usize,
    pub picks: Range<usize>,
}

impl Routing {
    pub fn route<'a>(&mut self, router: impl Iterator<Item = &'a [f32]>, chosen: usize, scales: &[f32]) {
        let Self { picks, shares, places, ranking } = self;
        picks.clear();
        ranking.clear();
        ranking.extend(0..scales.len());
        for (row, logits) in router.enumerate() {
            let by_rank = |&a: &usize, &b: &usize| logits[b].total_cmp(&logits[a]).then(a.cmp(&b));
            ranking.select_nth_unstable_by(chosen - 1, by_rank);
            let best = &mut ranking[..chosen];
            best.sort_unstable_by(by_rank);
            let weight = |expert: usize| libm::expf(logits[expert] - logits[best[0]]);
            let total: f32 = best.iter().map(|&expert| weight(expert)).sum();
            let pick = |(rank, &expert): (usize, &usize)| Pick {
                row,
                weight: weight(expert) / total * scales[expert],
                expert,
                rank,
            };
            picks.extend(best.iter().enumerate().map(pick));
        }
        picks.sort_unstable_by_key(|pick| (pick.expert, pick.row));

        places.resize(picks.len(), 0);
        for (place, pick) in picks.iter().enumerate() {
            places[pick.row * chosen + pick.rank] = place;
        }
        shares.clear();
        for share in picks.chunk_by(|a, b| a.expert == b.expert) {
            let first = shares.last().map_or(0, |last| last.picks.end);
            shares.push(Share { expert: share[0].expert, picks: first..first + share.len() });
        }
    }
}
