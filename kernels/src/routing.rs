//! MoE top-k routing on the host.

use std::ops::Range;

use crate::{Backend, ExpertGroups, Experts};

/// The sigmoids can all round to zero, so a tiny term keeps their total positive.
const MIN_TOTAL: f32 = 1e-20;

/// The experts that one step's rows are routed to. It keeps its allocations from one step to the next.
#[derive(Default)]
pub(crate) struct Routing {
    /// The assignments are sorted by expert, and then by row.
    pub assignments: Vec<Assignment>,
    /// The range of assignments of each expert that has any.
    pub groups: Vec<ExpertGroup>,
    /// For each row, the indices of its assignments, the highest score first.
    pub indices_by_row: Vec<usize>,
    ranking: Vec<usize>,
    scores: Vec<f32>,
    group_scores: Vec<f32>,
}

pub(crate) struct Assignment {
    pub row: usize,
    pub weight: f32,
    expert: usize,
    rank: usize,
}

pub(crate) struct ExpertGroup {
    pub expert: usize,
    pub assignments: Range<usize>,
}

/// Gives the lowest score to the experts of all other groups. Ties go to the lower group.
fn keep_best_groups(scores: &mut [f32], ExpertGroups { count, kept }: ExpertGroups, totals: &mut Vec<f32>) {
    let size = scores.len() / count;
    let two_best = |[first, second]: [f32; 2], &score: &f32| [first.max(score), second.max(first.min(score))];
    totals.clear();
    totals.extend(
        scores.chunks(size).map(|group| group.iter().fold([f32::MIN; 2], two_best).iter().sum::<f32>()),
    );
    for (group, scores) in scores.chunks_mut(size).enumerate() {
        let is_better =
            |other: &usize| totals[*other].total_cmp(&totals[group]).then(group.cmp(other)).is_gt();
        if (0..count).filter(is_better).count() >= kept {
            scores.fill(f32::NEG_INFINITY);
        }
    }
}

impl Routing {
    pub fn route<'a, B: Backend>(&mut self, router: impl Iterator<Item = &'a [f32]>, experts: &Experts<B>) {
        let Self { assignments, groups, indices_by_row, ranking, scores, group_scores } = self;
        let &Experts { ref scales, ref correction_bias, top_k, .. } = experts;
        let sigmoid = |logit: f32| 1.0 / (1.0 + libm::expf(-logit));
        assignments.clear();
        ranking.clear();
        ranking.extend(0..scales.len());
        for (row, logits) in router.enumerate() {
            scores.clear();
            match correction_bias {
                Some(bias) => {
                    scores.extend(logits.iter().zip(bias).map(|(&logit, bias)| sigmoid(logit) + bias))
                }
                None => scores.extend(logits),
            }
            if let Some(limit) = experts.groups {
                keep_best_groups(scores, limit, group_scores);
            }
            let by_rank = |&a: &usize, &b: &usize| scores[b].total_cmp(&scores[a]).then(a.cmp(&b));
            ranking.select_nth_unstable_by(top_k - 1, by_rank);
            let best = &mut ranking[..top_k];
            best.sort_unstable_by(by_rank);
            let weight = |expert: usize| match correction_bias {
                Some(_) => sigmoid(logits[expert]),
                None => libm::expf(logits[expert] - logits[best[0]]),
            };
            let total = best.iter().map(|&expert| weight(expert)).sum::<f32>() + MIN_TOTAL;
            let assignment = |(rank, &expert): (usize, &usize)| Assignment {
                row,
                weight: weight(expert) / total * scales[expert],
                expert,
                rank,
            };
            assignments.extend(best.iter().enumerate().map(assignment));
        }
        assignments.sort_unstable_by_key(|assignment| (assignment.expert, assignment.row));

        indices_by_row.resize(assignments.len(), 0);
        for (index, assignment) in assignments.iter().enumerate() {
            indices_by_row[assignment.row * top_k + assignment.rank] = index;
        }
        groups.clear();
        for group in assignments.chunk_by(|a, b| a.expert == b.expert) {
            let first = groups.last().map_or(0, |last| last.assignments.end);
            groups.push(ExpertGroup { expert: group[0].expert, assignments: first..first + group.len() });
        }
    }
}
