//! QK-norm, RoPE and the write to the KV cache, fused into one pass.

use super::buffer::{Blocks, Rows, SharedRows};
use super::context::Cpu;
use super::isa::{Isa, LANES};
use super::kv_cache::Cache;
use super::rowwise::normalise;
use super::thread_pool::ThreadPool;
use crate::{HeadTransform, Norm, PAGE_TOKENS, PoolBatch};

#[inline(always)]
fn norm_and_rope(heads: &mut [f32], norm: Option<&Norm<Cpu>>, cos_sin: Option<&[f32]>) {
    if let Some(norm) = norm {
        normalise(heads, norm);
    }
    if let Some(cos_sin) = cos_sin {
        rotate(heads, cos_sin);
    }
}

#[inline(always)]
pub fn rotate(heads: &mut [f32], cos_sin: &[f32]) {
    let (cos, sin) = cos_sin.split_at(cos_sin.len() / 2);
    for head in heads.chunks_mut(cos_sin.len()) {
        let (first, second) = head.split_at_mut(cos.len());
        for ((first, second), (cos, sin)) in first.iter_mut().zip(second).zip(cos.iter().zip(sin)) {
            (*first, *second) = (*first * cos - *second * sin, *second * cos + *first * sin);
        }
    }
}

pub fn rope_and_store<I: Isa>(
    isa: I,
    workers: &ThreadPool,
    qkv: &mut Rows,
    transform: &HeadTransform<Cpu>,
    store: Option<(&mut Cache, &PoolBatch)>,
) {
    let heads = transform.heads;
    let store = store.map(|(cache, pool)| (cache.writer(), pool));
    // Sixteen neighbouring slots share their keys' lines, so they are best written by one thread.
    let blocks = Blocks::new(qkv.count(), (qkv.count() * heads.key_value / workers.threads()).min(LANES));
    let qkv = SharedRows::new(qkv);
    workers.run(heads.key_value * blocks.count(), &|task| {
        let (head, rows) = (task % heads.key_value, blocks.get(task / heads.key_value));
        let columns = |start: usize, width: usize| start + head * width..start + (head + 1) * width;
        isa.enable(
            #[inline(always)]
            || {
                for row in rows {
                    let cos_sin = |kind: usize| transform.cos_sin.map(|cos_sin| cos_sin[kind].row(row));
                    // SAFETY: each task has its own rows and heads.
                    let queries = unsafe { qkv.part(row, columns(0, heads.group() * heads.size)) };
                    norm_and_rope(queries, transform.query_norm, cos_sin(0));
                    let Some((cache, pool)) = &store else { continue };
                    // SAFETY: as above; and queries, keys and values lie apart.
                    let [key, value] = [0, heads.key_width()].map(|start| unsafe {
                        qkv.part(row, columns(heads.query_width() + start, heads.size))
                    });
                    norm_and_rope(key, transform.key_norm, cos_sin(1));
                    norm_and_rope(value, transform.value_norm, None);
                    if let Ok(write) = pool.writes.binary_search_by_key(&(row as u32), |write| write.row) {
                        cache.write(head, &pool.writes[write], key, value);
                    }
                }
            },
        );
    });

    // A copy may read what an earlier one wrote, but only in the same head and slot.
    let Some((cache, pool)) = store.filter(|(_, pool)| !pool.copies.is_empty()) else { return };
    workers.run(heads.key_value * PAGE_TOKENS, &|task| {
        let (head, slot) = (task / PAGE_TOKENS, task % PAGE_TOKENS);
        for copy in pool.copies.iter().filter(|copy| copy.slots.contains(&slot)) {
            cache.copy(head, slot, copy);
        }
    });
}
