//! A mixture of experts: each expert multiplies all of its rows at once.

use rayon::prelude::*;

use super::Cpu;
use super::buffer::Rows;
use super::isa::Isa;
use super::linear::linear;
use super::rowwise::{gated, select};
use crate::Experts;
use crate::routing::route;

/// One expert's buffers.
#[derive(Default)]
pub struct Workspace {
    rows: Rows,
    gate_up: Rows,
    inner: Rows,
}

pub fn mix<I: Isa>(
    isa: I,
    x: &Rows,
    router: &Rows,
    experts: &Experts<Cpu>,
    workspaces: &mut Vec<Workspace>,
    out: &mut Rows,
) {
    let shares = route(router.iter(), experts.chosen, &experts.scales);
    workspaces.resize_with(shares.len(), Workspace::default);
    workspaces.par_iter_mut().zip(&shares).enumerate().for_each(|(expert, (space, share))| {
        let width = experts.down[expert].inputs;
        select(x, &share.rows, &mut space.rows);
        linear(isa, &space.rows, &experts.gate_up[expert], &mut space.gate_up);
        gated(isa, experts.activation, &space.gate_up, (&space.gate_up, width), width, &mut space.inner);
        linear(isa, &space.inner, &experts.down[expert], &mut space.rows);
    });

    out.reshape(x.count(), x.width());
    // Summing in the experts' order keeps a row's result apart from which thread finished first.
    out.update(&|row, sums| {
        sums.fill(0.0);
        for (share, space) in shares.iter().zip(workspaces.iter()) {
            if let Ok(index) = share.rows.binary_search(&(row as u32)) {
                for (sum, value) in sums.iter_mut().zip(space.rows.row(index)) {
                    *sum += share.weights[index] * value;
                }
            }
        }
    });
}
