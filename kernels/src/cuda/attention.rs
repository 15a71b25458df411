//! Launches of the attention kernels.

use std::f32::consts::LOG2_E;

use anyhow::{Context, Result, ensure};

use super::buffer::{Address, Buffer};
use super::context::Cuda;
use super::gpu::{Gpu, Kernel};
use super::matrix::{CHUNK, Operand, Rows};
use super::rope::{Cache, check_cache};
use super::routes::Route;
use super::tiling::Tiling;
use crate::{Attention, Heads, Step};

pub const THREADS: u32 = 128;
/// The plain kernel takes one query vector for each of its warps.
const PLAIN_VECTORS: usize = 4;

/// The tensor-core kernels: the name, the largest head, and the query vectors and keys in shared memory.
const TENSOR_KERNELS: [(&str, usize, usize, usize); 5] = [
    ("paged_attention_tensor_32", 32, 64, 64),
    ("paged_attention_tensor_64", 64, 64, 64),
    ("paged_attention_tensor_128", 128, 64, 64),
    ("paged_attention_tensor_256", 256, 64, 32),
    ("paged_attention_tensor_512", 512, 32, 32),
];

/// Returns the kernel for these heads, and the most rows in one of its tiles.
fn choose(route: Route, heads: Heads) -> Result<(Kernel, usize)> {
    let fitting = TENSOR_KERNELS.into_iter().find(|&(_, size, ..)| heads.size <= size);
    let (name, size, vectors, keys) =
        fitting.with_context(|| format!("no kernel takes a head of {}", heads.size))?;
    if route == Route::Plain {
        return Ok((Kernel::new("paged_attention_plain", THREADS), PLAIN_VECTORS.div_ceil(heads.group())));
    }
    ensure!(heads.group() <= vectors, "{} query heads a key head do not fit a tile", heads.group());
    let shared_bytes = (vectors + 2 * keys) * size * size_of::<u16>();
    Ok((Kernel::new(name, THREADS).with_shared_memory(shared_bytes), vectors / heads.group()))
}

pub fn tile(cuda: &Cuda, route: Route, attention: &Attention) -> Result<Tiling> {
    if route == Route::Portable || attention.latent_rank.is_some() {
        return Ok(Tiling::default());
    }
    let (kernel, tile_rows) = choose(route, attention.heads)?;
    let wanted = cuda.gpu.resident_blocks(kernel)?.div_ceil(attention.heads.key_value);
    Ok(Tiling::new(attention, tile_rows, (!cuda.exact).then_some(wanted)))
}

#[repr(C)]
struct AttentionArgs {
    qkv: Address,
    cache: Address,
    sinks: Address,
    positions: Address,
    items: Address,
    visits: Address,
    out: Address,
    partials: Address,
    qkv_width: u32,
    key_heads: u32,
    group: u32,
    size: u32,
    window: u32,
    scale: f32,
}

#[repr(C)]
pub struct MergeArgs {
    pub partials: Address,
    pub sinks: Address,
    pub merges: Address,
    pub out: Address,
    pub heads: u32,
    pub size: u32,
    pub parts: u32,
}

pub fn attend(
    (gpu, route): (&Gpu, Route),
    (qkv, cache): (&Rows, &Cache),
    (Step { attentions, plan, .. }, index): (&Step<Cuda>, usize),
    sinks: Option<&Buffer<f32>>,
    partials: &mut Buffer<f32>,
    out: &mut Operand,
) -> Result<()> {
    let (Attention { heads, scale, window, .. }, planned) = (attentions[index], plan.attentions[index]);
    check_cache(cache, heads, planned.pages)?;
    let has_queries = qkv.count == planned.positions.count && qkv.width >= heads.query_width();
    ensure!(
        has_queries && qkv.width.is_multiple_of(CHUNK),
        "the queries are not those that were planned for"
    );
    ensure!(sinks.is_none_or(|sinks| sinks.capacity() == heads.query), "the sinks are not one a head");
    let sinks = sinks.map_or(0, Buffer::address);
    out.reshape(gpu, qkv.count, heads.query_width())?;
    if planned.partial_rows > 0 {
        partials.reserve(gpu, planned.partial_rows.next_power_of_two() * heads.query * (heads.size + 2))?;
    }
    let args = AttentionArgs {
        qkv: qkv.address(),
        cache: cache.address(),
        sinks,
        positions: plan.address(planned.positions),
        items: plan.address(planned.items),
        visits: plan.address(planned.visits),
        out: out.address(),
        partials: partials.address(),
        qkv_width: qkv.width as u32,
        key_heads: heads.key_value as u32,
        group: heads.group() as u32,
        size: heads.size as u32,
        window: window.and_then(|window| window.try_into().ok()).unwrap_or(u32::MAX),
        scale: scale * LOG2_E,
    };
    // SAFETY: the tiling was made for these rows and this kernel, and the cache has its pages.
    unsafe { gpu.launch(choose(route, heads)?.0, [planned.items.count * heads.key_value, 1], args) }?;

    let args = MergeArgs {
        partials: partials.address(),
        sinks,
        merges: plan.address(planned.merges),
        out: out.address(),
        heads: heads.query as u32,
        size: heads.size as u32,
        parts: 0,
    };
    // SAFETY: the merges name partial results that the launch above writes, and rows of `out`.
    unsafe {
        gpu.launch(Kernel::new("merge_attn_states", THREADS), [planned.merges.count, heads.query], args)
    }
}
