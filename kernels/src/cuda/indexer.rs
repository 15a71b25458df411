//! Launches of `cuda/indexer.cuh`.

use anyhow::{Result, ensure};

use super::attention::THREADS;
use super::buffer::{Address, Buffer};
use super::context::Cuda;
use super::gpu::{Gpu, Kernel};
use super::latent::PagesArgs;
use super::matrix::Rows;
use super::rope::Cache;
use super::routes::Route;
use crate::{PAGE_TOKENS, Step};

const SELECT_THREADS: u32 = 256;
/// A block scores this many positions of one row.
const BLOCK_KEYS: usize = 8 * PAGE_TOKENS;
/// The largest indexer that the tensor-core kernel takes.
const MAX_HEADS: usize = 64;
const MAX_SIZE: usize = 128;
/// Rows are taken in batches whose scores fill 32 MiB, whatever the context.
const MAX_SCORES: usize = 8 << 20;

#[repr(C)]
#[derive(Clone, Copy)]
struct IndexerArgs {
    pages: PagesArgs,
    queries: Address,
    weights: Address,
    scores: Address,
    out: Address,
    heads: u32,
    top_k: u32,
    first_row: u32,
    stride: u32,
}

pub fn select_positions(
    (gpu, route): (&Gpu, Route),
    ([queries, weights], keys): ([&Rows; 2], &Cache),
    (step, index): (&Step<Cuda>, usize),
    top_k: usize,
    scores: &mut Buffer<f32>,
    out: &mut Rows,
) -> Result<()> {
    let (rows, heads) = (step.attentions[index].rows, weights.width);
    ensure!(
        queries.shape() == (weights.count, heads * keys.width),
        "an indexer's queries do not fit its keys"
    );
    let kernel = match route {
        Route::Plain => Kernel::new("index_scores_plain", THREADS),
        _ => {
            ensure!(
                heads <= MAX_HEADS && keys.width <= MAX_SIZE,
                "no kernel takes {heads} heads of {}",
                keys.width
            );
            let shared_bytes = (MAX_HEADS + PAGE_TOKENS) * MAX_SIZE * size_of::<u16>();
            Kernel::new("index_scores_tensor", THREADS).with_shared_memory(shared_bytes)
        }
    };
    let longest = rows.iter().map(|row| row.visible(None).len()).max().unwrap_or(1);
    let stride = longest.next_multiple_of(BLOCK_KEYS);
    let batch_rows = (MAX_SCORES / stride).clamp(1, rows.len().max(1));
    scores.reserve(gpu, (batch_rows * stride).next_power_of_two())?;
    out.reshape(gpu, rows.len(), top_k)?;
    for first_row in (0..rows.len()).step_by(batch_rows) {
        let count = batch_rows.min(rows.len() - first_row);
        let args = IndexerArgs {
            pages: PagesArgs::new(keys, (step.plan, index), queries.count)?,
            queries: queries.address(),
            weights: weights.address(),
            scores: scores.address(),
            out: out.address(),
            heads: heads as u32,
            top_k: top_k as u32,
            first_row: first_row as u32,
            stride: stride as u32,
        };
        // SAFETY: the cache has the pages that the rows see, and the scores have room for whole blocks of them.
        unsafe {
            gpu.launch(kernel, [count, stride / BLOCK_KEYS], args)?;
            gpu.launch(Kernel::new("select_top_positions", SELECT_THREADS), [count, 1], args)?;
        }
    }
    Ok(())
}
