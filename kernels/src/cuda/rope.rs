//! Launches of `cuda/rope.cuh`.

use anyhow::{Result, ensure};
use half::bf16;

use super::buffer::Address;
use super::context::Cuda;
use super::gpu::{Gpu, Kernel};
use super::matrix::{CHUNK, DeviceMatrix, Rows};
use super::plan::{Plan, PoolPlan};
use super::rowwise::NormArg;
use crate::{HeadTransform, Heads, PAGE_TOKENS, QueryScaling, Rope, Step};

const THREADS: u32 = 128;
const HEADS_PER_BLOCK: usize = 4;

/// The KV cache has a row for each slot: its keys, then its values. It starts as zeros, because attention
/// multiplies a page's unused slots by a weight of zero.
pub type Cache = DeviceMatrix<bf16>;

pub fn check_cache(cache: &Cache, heads: Heads, pages: usize) -> Result<()> {
    ensure!(heads.size.is_multiple_of(CHUNK), "a head of {} is not a multiple of {CHUNK}", heads.size);
    ensure!(cache.width == 2 * heads.key_width(), "a cache was made for other heads");
    ensure!(pages * PAGE_TOKENS <= cache.count, "a page lies outside its cache");
    Ok(())
}

#[repr(C)]
struct CosSinArgs {
    frequencies: Address,
    amplitudes: Address,
    positions: Address,
    out: Address,
    count: u32,
    scaling_period: u32,
    scaling_rate: f32,
}

pub fn cos_sin(gpu: &Gpu, rope: &Rope<Cuda>, Step { plan, .. }: &Step<Cuda>, out: &mut Rows) -> Result<()> {
    let count = rope.frequencies.capacity();
    let query_scaling = rope.query_scaling.unwrap_or(QueryScaling { rate: 0.0, period: 1 });
    ensure!(rope.amplitudes.capacity() == count, "rope has not one amplitude for each frequency");
    out.reshape(gpu, plan.positions.count, 2 * count)?;
    let args = CosSinArgs {
        frequencies: rope.frequencies.address(),
        amplitudes: rope.amplitudes.address(),
        positions: plan.address(plan.positions),
        out: out.address(),
        count: count as u32,
        scaling_period: query_scaling.period,
        scaling_rate: query_scaling.rate,
    };
    // SAFETY: `out` has two columns for each frequency and a row for each position.
    unsafe { gpu.launch(Kernel::new("rope_cos_sin", THREADS), [out.count, 1], args) }
}

#[repr(C)]
struct RopeArgs {
    qkv: Address,
    query_cos_sin: Address,
    key_cos_sin: Address,
    slots: Address,
    cache: Address,
    query_norm: NormArg,
    key_norm: NormArg,
    value_norm: NormArg,
    width: u32,
    query_heads: u32,
    key_heads: u32,
    size: u32,
}

#[repr(C)]
struct CopyPagesArgs {
    cache: Address,
    copies: Address,
    count: u32,
    slot_chunks: u32,
}

pub fn rope_and_store(
    gpu: &Gpu,
    qkv: &mut Rows,
    transform: &HeadTransform<Cuda>,
    store: Option<(&mut Cache, &Step<Cuda>, usize)>,
) -> Result<()> {
    let HeadTransform { heads, cos_sin, .. } = *transform;
    let store = store.map(|(cache, step, pool)| (&*cache, step.plan, &step.plan.pools[pool]));
    if let Some((cache, _, pool)) = store {
        check_cache(cache, heads, pool.pages)?;
        ensure!(pool.slots.count == qkv.count, "the rows to store are not the batch's");
    }
    let stored_width = store.map_or(0, |(cache, ..)| cache.width);
    ensure!(qkv.width == heads.query_width() + stored_width, "a projection does not fit its heads");
    ensure!(
        cos_sin.iter().flatten().all(|cos_sin| cos_sin.shape() == (qkv.count, heads.size)),
        "rope does not fit its heads"
    );
    let args = RopeArgs {
        qkv: qkv.address(),
        query_cos_sin: cos_sin.map_or(0, |[queries, _]| queries.address()),
        key_cos_sin: cos_sin.map_or(0, |[_, keys]| keys.address()),
        slots: store.map_or(0, |(_, plan, pool)| plan.address(pool.slots)),
        cache: store.map_or(0, |(cache, ..)| cache.address()),
        query_norm: NormArg::new(transform.query_norm, heads.size)?,
        key_norm: NormArg::new(transform.key_norm, heads.size)?,
        value_norm: NormArg::new(transform.value_norm, heads.size)?,
        width: qkv.width as u32,
        query_heads: heads.query as u32,
        key_heads: heads.key_value as u32,
        size: heads.size as u32,
    };
    let grid = [qkv.count, (qkv.width / heads.size).div_ceil(HEADS_PER_BLOCK)];
    // SAFETY: each row has its cosines and sines and its slot, in a page that the cache has. Without a cache
    // there are only query heads, which touch neither it nor the slots.
    unsafe { gpu.launch(Kernel::new("rope_and_cache", THREADS), grid, args) }?;

    store.map_or(Ok(()), |(cache, plan, pool)| copy_pages(gpu, cache, plan, pool))
}

pub fn copy_pages(gpu: &Gpu, cache: &Cache, plan: &Plan, pool: &PoolPlan) -> Result<()> {
    ensure!(pool.pages * PAGE_TOKENS <= cache.count, "a page lies outside its cache");
    if pool.copies.count == 0 {
        return Ok(());
    }
    let slot_chunks = cache.width / CHUNK;
    let args = CopyPagesArgs {
        cache: cache.address(),
        copies: plan.address(pool.copies),
        count: pool.copies.count as u32,
        slot_chunks: slot_chunks as u32,
    };
    let grid = [PAGE_TOKENS, slot_chunks.div_ceil(THREADS as usize)];
    // SAFETY: the grid has the shape of a page, and the cache has every page that is copied.
    unsafe { gpu.launch(Kernel::new("copy_pages", THREADS), grid, args) }
}
