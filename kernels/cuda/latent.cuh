// Latent attention: the write to its cache, what its two kernels share, and the plain one. A cache is
// [page][slot][latent, then rope key], in bf16. The latent is both the start of the key and the value.
//
// All heads of a row read the same keys, so a thread block takes some heads of one row, and finds each key through
// the page table. A row's selection of positions is therefore gathered at no further cost.
#pragma once

#include "attention_plain.cuh"
#include "rope.cuh"

struct StoreLatentArgs {
    const float *x, *cos_sin;
    // The slot mapping: each row's page · 64 + slot, or NONE.
    const unsigned* slots;
    bf16* cache;
    unsigned rank, rope_size;
};

KERNEL(store_latent, WARP, 1, StoreLatentArgs) {
    const unsigned slot = args.slots[blockIdx.x], half = args.rope_size / 2;
    if (slot == NONE) return;
    const float* latent = args.x + u64(blockIdx.x) * (args.rank + args.rope_size);
    const float *key = latent + args.rank, *cos_sin = args.cos_sin + u64(blockIdx.x) * args.rope_size;
    bf16* stored = args.cache + u64(slot) * (args.rank + args.rope_size);
    // A latent that is not finite is stored as zeros, and its key as NaN: see rope_and_store in src/backend.rs.
    const bool is_finite = is_finite_in_bf16(latent, args.rank);
    for (unsigned i = threadIdx.x; i < args.rank; i += WARP) stored[i] = is_finite ? f32_to_bf16(latent[i]) : 0;
    for (unsigned i = threadIdx.x; i < half; i += WARP) {
        const float first = key[i], second = key[half + i], cosine = cos_sin[i], sine = cos_sin[half + i];
        stored[args.rank + i] = is_finite ? f32_to_bf16(first * cosine - second * sine) : 0x7fc0;
        stored[args.rank + half + i] = is_finite ? f32_to_bf16(second * cosine + first * sine) : 0x7fc0;
    }
}

// A cache of one vector a token, and where the rows of a step find theirs.
struct LatentPages {
    const bf16* cache;
    const unsigned *positions, *table_starts, *tables;
    unsigned size;

    __device__ __forceinline__ unsigned seen(unsigned row) const { return positions[row] + 1; }
    __device__ __forceinline__ const unsigned* table(unsigned row) const { return tables + table_starts[row]; }

    __device__ __forceinline__ const bf16* vector(const unsigned* table, unsigned position) const {
        return cache + (u64(table[position / PAGE_TOKENS]) * PAGE_TOKENS + position % PAGE_TOKENS) * size;
    }
};

struct LatentArgs {
    LatentPages pages;
    const float* queries;
    // Each row's `top_k` positions. A row that sees no more than that attends to all.
    const float* selection;
    bf16* out;
    // With several parts, a row's keys are split among as many blocks, whose results `merge_attn_states` joins.
    float* partials;
    unsigned heads, rank, top_k, parts;
    // The softmax scale, multiplied by log2(e).
    float scale;
};

// What a block does: HEADS heads of one row, over one part of its keys. The blocks of a row are neighbours, so
// that they share its keys in the L2 cache.
template <unsigned HEADS> struct LatentWork {
    const LatentArgs& args;
    unsigned row, first_head, first_key, end_key;
    const unsigned* table;
    const float* selected;

    __device__ __forceinline__ explicit LatentWork(const LatentArgs& args) : args(args) {
        const unsigned part = row_part() % args.parts;
        row = row_part() / args.parts;
        first_head = blockIdx.x % head_tiles() * HEADS;
        const unsigned seen = args.pages.seen(row), keys = min(seen, args.top_k);
        first_key = u64(keys) * part / args.parts;
        end_key = u64(keys) * (part + 1) / args.parts;
        table = args.pages.table(row);
        selected = seen > args.top_k ? args.selection + u64(row) * args.top_k : nullptr;
    }

    __device__ __forceinline__ unsigned head_tiles() const { return (args.heads + HEADS - 1) / HEADS; }
    __device__ __forceinline__ unsigned row_part() const { return blockIdx.x / head_tiles(); }

    // Past the part's end this gives a key that the row does see, whose score must then be masked.
    __device__ __forceinline__ const bf16* key(unsigned index) const {
        index = index < end_key ? index : 0;
        return args.pages.vector(table, selected ? unsigned(selected[index]) : index);
    }

    __device__ __forceinline__ const float* query(unsigned head) const {
        return args.queries + (u64(row) * args.heads + head) * args.pages.size;
    }

    __device__ __forceinline__ bf16* out(unsigned head) const {
        return args.out + (u64(row) * args.heads + head) * args.rank;
    }

    __device__ __forceinline__ float* partial(unsigned head) const {
        return args.partials + (u64(row_part()) * args.heads + head) * (args.rank + 2);
    }
};

// A warp takes one head, and each of its lanes scores one key at a time.
KERNEL(latent_attention_plain, ATTENTION_THREADS, 1, LatentArgs) {
    const LatentWork<ATTENTION_THREADS / WARP> work(args);
    const unsigned lane = threadIdx.x % WARP, head = work.first_head + threadIdx.x / WARP;
    if (head >= args.heads) return;
    WarpSoftmax softmax;
    for (unsigned first = work.first_key; first < work.end_key; first += WARP) {
        const float score = first + lane < work.end_key
                                ? key_score(work.query(head), work.key(first + lane), args.pages.size) * args.scale
                                : minus_infinity();
        softmax.add(score, args.rank, [&](unsigned key) { return work.key(first + key); });
    }
    if (args.parts == 1) {
        softmax.write_result(work.out(head), args.rank, 0);
    } else {
        softmax.write_partial(work.partial(head), args.rank);
    }
}
