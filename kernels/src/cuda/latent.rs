//! Launches of latent attention: the write to its cache, its matmuls by head, and the attention itself.

use std::f32::consts::LOG2_E;

use anyhow::{Context, Result, ensure};

use super::attention::{MergeArgs, THREADS};
use super::buffer::{Address, Buffer};
use super::context::Cuda;
use super::gpu::{Gpu, Kernel};
use super::matmul::{BLOCK_M, Destination, MatmulArgs, Output};
use super::matrix::{CHUNK, Matrix, Operand, Rows};
use super::moe::EXPERT_BLOCK_WORDS;
use super::plan::Plan;
use super::rope::{Cache, copy_pages};
use super::routes::Route;
use super::weights::Weights;
use crate::{Attention, PAGE_TOKENS, Step};

const WARP: u32 = 32;
/// The tensor-core kernels: the name, the largest latent, and the largest with its rope key.
const TENSOR_KERNELS: [(&str, usize, usize); 2] =
    [("latent_attention_tensor_256", 256, 320), ("latent_attention_tensor_512", 512, 576)];
/// The heads that a block takes on tensor cores, and the keys in its two stages.
const TENSOR_HEADS: usize = 32;
const STAGED_KEYS: usize = 2 * 16;
/// The plain kernel takes one head for each of its warps.
const PLAIN_HEADS: usize = 4;
/// Shorter parts would spend more on their partial results than on their keys.
const MIN_PART_KEYS: usize = 256;

#[repr(C)]
struct StoreLatentArgs {
    x: Address,
    cos_sin: Address,
    slots: Address,
    cache: Address,
    rank: u32,
    rope_size: u32,
}

pub fn store(
    gpu: &Gpu,
    x: &Rows,
    cos_sin: &Rows,
    cache: &Cache,
    (step, pool): (&Step<Cuda>, usize),
) -> Result<()> {
    let (plan, pool) = (step.plan, &step.plan.pools[pool]);
    ensure!(
        x.width == cache.stride() && pool.pages * PAGE_TOKENS <= cache.count,
        "a latent does not fit its cache"
    );
    ensure!(
        [pool.slots.count, cos_sin.count] == [x.count; 2] && cos_sin.width <= x.width,
        "the rows to store are not the batch's"
    );
    let args = StoreLatentArgs {
        x: x.address(),
        cos_sin: cos_sin.address(),
        slots: plan.address(pool.slots),
        cache: cache.address(),
        rank: (x.width - cos_sin.width) as u32,
        rope_size: cos_sin.width as u32,
    };
    // SAFETY: each row has its cosines and sines and its slot, in a page that the cache has.
    unsafe { gpu.launch(Kernel::new("store_latent", WARP), [x.count, 1], args) }?;
    copy_pages(gpu, cache, plan, pool)
}

#[repr(C)]
struct HeadBlocksArgs {
    weights: Address,
    matrices: Address,
    order: Address,
    expert_blocks: Address,
    rows: u32,
    head_weights: u32,
}

/// This is the experts' grouped matmul, with each head of each row as a row and the head as its expert.
pub fn linear_by_head(
    (gpu, route): (&Gpu, Route),
    x: &Operand,
    weights: &Matrix,
    tables: &mut Buffer<u32>,
    out: &mut Rows,
) -> Result<()> {
    let (inputs, heads) = (weights.width, x.width / weights.width);
    let outputs = weights.count / heads.max(1);
    ensure!(
        inputs.is_multiple_of(CHUNK) && (heads * inputs, heads * outputs) == (x.width, weights.count),
        "no kernel takes {heads} heads of {inputs} inputs and {outputs} outputs"
    );
    let (rows, row_blocks) = (x.count * heads, x.count.div_ceil(BLOCK_M));
    // The matrices' addresses take two words each, and come first for their alignment.
    let (order, blocks) = (2 * heads, 2 * heads + rows);
    tables.reserve(gpu, (blocks + heads * row_blocks * EXPERT_BLOCK_WORDS).next_power_of_two())?;
    let [matrices, order, expert_blocks] = [0, order, blocks].map(|start| tables.address_of(start));
    let head_weights = (outputs * inputs) as u32;
    let args = HeadBlocksArgs {
        weights: weights.address(),
        matrices,
        order,
        expert_blocks,
        rows: x.count as u32,
        head_weights,
    };
    // SAFETY: the tables have room for each head, for each head of each row, and for each block of the grid.
    unsafe { gpu.launch(Kernel::new("plan_head_blocks", BLOCK_M as u32), [row_blocks, heads], args) }?;

    out.reshape(gpu, x.count, weights.count)?;
    let destination = Destination::Rows(Rows::in_buffer(out.buffer.clone(), rows, outputs));
    let output = Output { destination, column: 0, sum_factor: None };
    let first = Weights::Bf16(Matrix::in_buffer(weights.buffer.clone(), outputs, inputs));
    let mut args = MatmulArgs::new(&Operand::in_buffer(x.buffer.clone(), rows, inputs), 1, &first, &output)?;
    (args.matrices, args.order, args.expert_blocks) = (matrices, order, expert_blocks);
    // SAFETY: the launch above writes the tables, and every head's matrix has the first one's shape.
    unsafe { args.launch(gpu, route, heads * row_blocks) }
}

/// The `LatentPages` of `cuda/latent.cuh`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct PagesArgs {
    cache: Address,
    positions: Address,
    table_starts: Address,
    tables: Address,
    size: u32,
}

impl PagesArgs {
    /// Fails unless the plan's attention of this index has so many rows, and the cache all their pages.
    pub fn new(cache: &Cache, (plan, index): (&Plan, usize), rows: usize) -> Result<Self> {
        let planned = plan.attentions[index];
        ensure!(planned.table_starts.count == rows, "the queries are not those that were planned for");
        ensure!(planned.pages * PAGE_TOKENS <= cache.count, "a page lies outside its cache");
        ensure!(
            cache.width.is_multiple_of(CHUNK),
            "a latent of {} is not a multiple of {CHUNK}",
            cache.width
        );
        Ok(Self {
            cache: cache.address(),
            positions: plan.address(planned.positions),
            table_starts: plan.address(planned.table_starts),
            tables: plan.address(planned.tables),
            size: cache.width as u32,
        })
    }
}

#[repr(C)]
struct LatentArgs {
    pages: PagesArgs,
    queries: Address,
    selection: Address,
    out: Address,
    partials: Address,
    heads: u32,
    rank: u32,
    top_k: u32,
    parts: u32,
    scale: f32,
}

/// Returns the kernel for a latent, and the heads that one of its blocks takes.
fn choose(route: Route, rank: usize, size: usize) -> Result<(Kernel, usize)> {
    let fitting = TENSOR_KERNELS.into_iter().find(|kernel| rank <= kernel.1 && size <= kernel.2);
    let (name, _, padded) =
        fitting.with_context(|| format!("no kernel takes a latent of {rank} in {size}"))?;
    if route == Route::Plain {
        return Ok((Kernel::new("latent_attention_plain", THREADS), PLAIN_HEADS));
    }
    let shared_bytes = (TENSOR_HEADS + STAGED_KEYS) * padded * size_of::<u16>();
    Ok((Kernel::new(name, THREADS).with_shared_memory(shared_bytes), TENSOR_HEADS))
}

pub fn attend(
    (Cuda { gpu, exact, .. }, route): (&Cuda, Route),
    (queries, cache): (&Rows, &Cache),
    (step, index): (&Step<Cuda>, usize),
    selection: Option<&Rows>,
    partials: &mut Buffer<f32>,
    out: &mut Operand,
) -> Result<()> {
    let attention @ Attention { heads, scale, rows, .. } = &step.attentions[index];
    let rank = attention.value_size();
    ensure!(
        queries.width == heads.query_width() && heads.size == cache.width && rank <= heads.size,
        "the queries do not fit their latents"
    );
    ensure!(rank.is_multiple_of(CHUNK), "a latent of {rank} is not a multiple of {CHUNK}");
    ensure!(
        selection.is_none_or(|selection| selection.count == rows.len()),
        "the selections are not one a row"
    );
    let (kernel, block_heads) = choose(route, rank, heads.size)?;
    let blocks = rows.len() * heads.query.div_ceil(block_heads);
    let top_k = selection.map_or(u32::MAX, |selection| selection.width as u32);
    // Splitting a row's keys (split-KV) occupies a device that has few rows, and changes the row's rounding.
    let longest = rows.iter().map(|row| top_k.min(row.position + 1)).max().unwrap_or(0) as usize;
    let parts = if *exact {
        1
    } else {
        (gpu.resident_blocks(kernel)? / blocks.max(1)).min(longest / MIN_PART_KEYS).max(1)
    };
    out.reshape(gpu, rows.len(), heads.query * rank)?;
    if parts > 1 {
        partials.reserve(gpu, (rows.len() * parts).next_power_of_two() * heads.query * (rank + 2))?;
    }
    let args = LatentArgs {
        pages: PagesArgs::new(cache, (step.plan, index), queries.count)?,
        queries: queries.address(),
        selection: selection.map_or(0, Rows::address),
        out: out.address(),
        partials: partials.address(),
        heads: heads.query as u32,
        rank: rank as u32,
        top_k,
        parts: parts as u32,
        scale: scale * LOG2_E,
    };
    // SAFETY: the cache has the pages of every position that a row sees, and a row reads no other.
    unsafe { gpu.launch(kernel, [blocks * parts, 1], args) }?;

    let args = MergeArgs {
        partials: partials.address(),
        sinks: 0,
        merges: 0,
        out: out.address(),
        heads: heads.query as u32,
        size: rank as u32,
        parts: parts as u32,
    };
    let split_rows = if parts > 1 { rows.len() } else { 0 };
    // SAFETY: the launch above writes that many partial results for each row of `out`.
    unsafe { gpu.launch(Kernel::new("merge_attn_states", THREADS), [split_rows, heads.query], args) }
}
