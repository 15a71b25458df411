//! A mixture of experts in five launches, whatever the number of experts and rows.

use anyhow::{Result, ensure};
use candle_core::Tensor;

use super::buffer::{Address, Buffer};
use super::context::{Cuda, MoeWorkspace};
use super::gpu::{Gpu, Kernel};
use super::matmul::{BLOCK_M, MatmulArgs, Target};
use super::matrix::{Operand, Rows};
use super::narrow::ReorderArgs;
use super::routes::Route;
use super::rowwise::{ROW_THREADS, strips};
use super::weights::{Weights, padded_halves};
use crate::{ExpertGroups, Experts, UpProjections};

const WARP: u32 = 32;
const SORT_THREADS: u32 = 512;
const ASSIGNMENT_WORDS: usize = 2;
pub const EXPERT_BLOCK_WORDS: usize = 3;

/// These hold an address for each expert, as two words.
struct Tables {
    matrices: Buffer<u32>,
    /// The orders of the matrices' inputs, if any has one.
    input_orders: Option<Buffer<u32>>,
}

impl Tables {
    fn new<'a>(gpu: &Gpu, all: impl Iterator<Item = &'a Weights>) -> Result<Self> {
        let (matrices, orders): (Vec<Address>, Vec<Address>) =
            all.map(|one| (one.address(), one.order_address())).unzip();
        let table = |addresses: &[Address]| Buffer::of(gpu, bytemuck::cast_slice(addresses));
        let input_orders = orders.iter().any(|&order| order != 0).then(|| table(&orders));
        Ok(Self { matrices: table(&matrices)?, input_orders: input_orders.transpose()? })
    }
}

pub struct Moe {
    pub experts: Experts<Cuda>,
    /// The first expert's up projection with any gate, and the width that it gives without its padding.
    pub first_up: (Weights, usize),
    up: Tables,
    down: Tables,
    scales: Buffer<f32>,
    correction_bias: Option<Buffer<f32>>,
    pub biases: Option<[Rows; 2]>,
}

impl Moe {
    pub fn new(gpu: &Gpu, experts: Experts<Cuda>) -> Result<Self> {
        let Experts { up, down, scales, correction_bias, top_k, groups, activation, .. } = &experts;
        let all_up: Vec<(Weights, usize)> = match up {
            UpProjections::Gated(all) => {
                all.iter().map(|gated| (gated.matrix.clone(), gated.width)).collect()
            }
            UpProjections::Ungated(all) => {
                all.iter().map(|up| Ok((up.with_padding_rows()?, up.shape().0))).collect::<Result<_>>()?
            }
        };
        let kind = |weights: &Weights| (weights.shape(), weights.layout());
        let alike = all_up.iter().all(|(matrix, _)| kind(matrix) == kind(&all_up[0].0))
            && down.iter().all(|matrix| kind(matrix) == kind(&down[0]));
        let count = scales.len();
        let lengths = [all_up.len(), down.len(), correction_bias.as_ref().map_or(count, Vec::len)];
        ensure!(alike && lengths == [count; 3], "the experts differ in shape");
        ensure!(
            activation.is_gated() == matches!(up, UpProjections::Gated(_)),
            "the experts do not fit their activation"
        );
        let eligible = groups.map_or(count, |groups| count / groups.count * groups.kept);
        ensure!((1..=eligible).contains(top_k), "{top_k} of {eligible} experts cannot be chosen");
        let upload = |[of_up, of_down]: &[Tensor; 2]| {
            let biases = [Rows::of(gpu, &padded_halves(of_up, 1)?)?, Rows::of(gpu, of_down)?];
            let shapes = [&all_up[0].0, &down[0]].map(|weights| (count, weights.shape().0));
            ensure!(biases.each_ref().map(Rows::shape) == shapes, "the experts' biases do not fit them");
            Ok(biases)
        };
        Ok(Self {
            biases: experts.biases.as_ref().map(upload).transpose()?,
            first_up: all_up[0].clone(),
            up: Tables::new(gpu, all_up.iter().map(|(matrix, _)| matrix))?,
            down: Tables::new(gpu, down.iter())?,
            scales: Buffer::of(gpu, scales)?,
            correction_bias: correction_bias.as_ref().map(|bias| Buffer::of(gpu, bias)).transpose()?,
            experts,
        })
    }
}

#[repr(C)]
struct RouteArgs {
    router: Address,
    scales: Address,
    correction_bias: Address,
    assignments: Address,
    experts: u32,
    top_k: u32,
    groups: u32,
    kept_groups: u32,
}

#[repr(C)]
struct SortArgs {
    assignments: Address,
    order: Address,
    expert_blocks: Address,
    count: u32,
    experts: u32,
    max_blocks: u32,
}

#[repr(C)]
struct MoeSumArgs {
    outputs: Address,
    assignments: Address,
    out: Address,
    top_k: u32,
    width: u32,
}

impl MoeWorkspace {
    /// Selects each row's top-k experts and sorts the assignments by expert. Returns the most expert blocks
    /// that they can make.
    fn route(&mut self, gpu: &Gpu, router: &Rows, moe: &Moe) -> Result<usize> {
        let (experts, top_k) = (moe.experts.scales.len(), moe.experts.top_k);
        ensure!(router.width == experts, "the router does not fit its experts");
        ensure!(top_k <= WARP as usize, "no kernel chooses {top_k} experts");
        let groups = moe.experts.groups.unwrap_or(ExpertGroups { count: 1, kept: 1 });
        ensure!(
            groups.count <= WARP as usize && experts.is_multiple_of(groups.count),
            "no kernel takes {groups:?}"
        );
        let count = router.count * top_k;
        let max_blocks = (count / BLOCK_M + experts).min(count);
        self.assignments.reserve(gpu, count.next_power_of_two() * ASSIGNMENT_WORDS)?;
        self.order.reserve(gpu, count.next_power_of_two())?;
        self.expert_blocks.reserve(gpu, max_blocks.next_power_of_two() * EXPERT_BLOCK_WORDS)?;

        let assignments = self.assignments.address();
        let order = self.order.address();
        let expert_blocks = self.expert_blocks.address();
        let args = RouteArgs {
            router: router.address(),
            scales: moe.scales.address(),
            correction_bias: moe.correction_bias.as_ref().map_or(0, Buffer::address),
            assignments,
            experts: experts as u32,
            top_k: top_k as u32,
            groups: groups.count as u32,
            kept_groups: groups.kept as u32,
        };
        // SAFETY: a row has a logit and a scale for each expert, and room for its assignments.
        unsafe { gpu.launch(Kernel::new("moe_topk", WARP), [router.count, 1], args) }?;

        let args = SortArgs {
            assignments,
            order,
            expert_blocks,
            count: count as u32,
            experts: experts as u32,
            max_blocks: max_blocks as u32,
        };
        let kernel = Kernel::new("moe_align_block_size", SORT_THREADS)
            .with_shared_memory(3 * experts * size_of::<u32>());
        // SAFETY: every assignment names an expert, and each expert leaves at most one block unfilled.
        unsafe { gpu.launch(kernel, [1, 1], args) }.map(|()| max_blocks)
    }

    pub fn fused_experts(
        &mut self,
        (gpu, route): (&Gpu, Route),
        (x, router): (&Operand, &Rows),
        moe: &Moe,
        out: &mut Rows,
    ) -> Result<()> {
        let Experts { down, top_k, activation, .. } = &moe.experts;
        ensure!(router.count == x.count, "the router has other rows than the experts");
        let max_blocks = self.route(gpu, router, moe)?;
        let Self { assignments, order, expert_blocks, reordered, inner, outputs } = self;
        let mut grouped = |x: &Operand, fan_out: usize, kind: usize, target: Target, width: usize| {
            let (first, tables, activation) =
                [(&moe.first_up.0, &moe.up, Some(*activation)), (&down[0], &moe.down, None)][kind];
            let output = target.prepare(gpu, x.count * fan_out, width)?;
            let (mut x, mut fan_out) = (x, fan_out);
            if let Some(orders) = &tables.input_orders {
                let mut args = ReorderArgs::default();
                (args.orders, args.assignments) = (orders.address(), assignments.address());
                ensure!(x.width == first.shape().1, "a product's operands have different widths");
                // SAFETY: each order is as long as a row, and `route` wrote an assignment for each row.
                unsafe { args.launch(gpu, x, fan_out, reordered) }?;
                (x, fan_out) = (&*reordered, 1);
            }
            let mut args = MatmulArgs::gated(x, fan_out, (first, activation), &output)?;
            args.matrices = tables.matrices.address();
            (args.order, args.expert_blocks) = (order.address(), expert_blocks.address());
            args.biases = moe.biases.as_ref().map_or(0, |biases| biases[kind].address());
            // SAFETY: `route` wrote the order and the expert blocks, and the matrices and biases have one
            // shape.
            unsafe { args.launch(gpu, route, max_blocks) }
        };
        grouped(x, *top_k, 0, Target::Operand(inner), moe.first_up.1)?;
        grouped(inner, 1, 1, Target::Rows(outputs), down[0].shape().0)?;

        out.reshape(gpu, x.count, self.outputs.width)?;
        let args = MoeSumArgs {
            outputs: self.outputs.address(),
            assignments: self.assignments.address(),
            out: out.address(),
            top_k: *top_k as u32,
            width: out.width as u32,
        };
        // SAFETY: each row of `out` has `top_k` assignments, and each assignment a row of outputs.
        unsafe { gpu.launch(Kernel::new("moe_sum", ROW_THREADS), strips(out.count, out.width), args) }
    }
}
