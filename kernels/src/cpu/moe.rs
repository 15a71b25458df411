//! A mixture of experts, as two grouped matmuls over the rows sorted by expert.

use super::buffer::Rows;
use super::context::{Cpu, MoeWorkspace};
use super::linear::GroupedMatmul;
use super::narrow::Decode;
use super::operand::Operand;
use super::thread_pool::ThreadPool;
use crate::routing::Routing;
use crate::{Experts, UpProjections};

pub fn fused_experts<I: Decode>(
    isa: I,
    workers: &ThreadPool,
    (x, router): (&Operand, &Rows),
    experts: &Experts<Cpu>,
    MoeWorkspace { routing, inputs, inner, outputs }: &mut MoeWorkspace,
    out: &mut Rows,
) {
    out.reshape(x.count(), x.width);
    if x.count() == 0 {
        return;
    }
    routing.route(router.iter(), experts);
    let Routing { assignments, groups, indices_by_row, .. } = &*routing;
    inputs.reshape::<I>(assignments.len(), x.width);
    inputs.words.update(workers, &|assignment, words| {
        words.copy_from_slice(x.words.row(assignments[assignment].row))
    });

    let count = groups.len();
    match &experts.up {
        UpProjections::Gated(all) => {
            let part = &|group: usize| (groups[group].assignments.clone(), &all[groups[group].expert].0);
            GroupedMatmul { x: inputs, count, part }.gate(isa, workers, experts.activation, inner);
        }
        UpProjections::Ungated(all) => {
            let part = &|group: usize| (groups[group].assignments.clone(), &all[groups[group].expert]);
            GroupedMatmul { x: inputs, count, part }.activate(isa, workers, experts.activation, inner);
        }
    }
    let down = |group: usize| (groups[group].assignments.clone(), &experts.down[groups[group].expert]);
    outputs.reshape(inner.count(), x.width);
    GroupedMatmul { x: inner, count, part: &down }.store(isa, workers, outputs, 0);

    out.update(workers, &|row, sums| {
        sums.fill(0.0);
        for &assignment in &indices_by_row[row * experts.top_k..][..experts.top_k] {
            for (sum, value) in sums.iter_mut().zip(outputs.row(assignment)) {
                *sum += assignments[assignment].weight * value;
            }
        }
    });
}
