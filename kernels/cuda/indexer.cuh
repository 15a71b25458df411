// The indexer of sparse attention: each row scores the positions that it sees, and keeps the best.
// blockIdx.x counts the rows from `first_row` on.
#pragma once

#include "fragments.cuh"
#include "latent.cuh"

// A block scores this many positions of one row, and blockIdx.y says which.
constexpr unsigned INDEX_BLOCK_KEYS = 8 * PAGE_TOKENS;
constexpr unsigned SELECT_THREADS = 256;

struct IndexerArgs {
    LatentPages pages;
    const float *queries, *weights;
    // The scores of the launch's rows, `stride` apart.
    float *scores, *out;
    unsigned heads, top_k, first_row, stride;

    __device__ __forceinline__ unsigned row() const { return first_row + blockIdx.x; }
    __device__ __forceinline__ const float* own_queries() const { return queries + u64(row()) * heads * pages.size; }
    __device__ __forceinline__ const float* own_weights() const { return weights + u64(row()) * heads; }
    __device__ __forceinline__ float* own_scores() const { return scores + u64(blockIdx.x) * stride; }

    // The end of the block's positions. A row that keeps all needs no scores.
    __device__ __forceinline__ unsigned end_key() const {
        const unsigned seen = pages.seen(row());
        return seen > top_k ? min(seen, (blockIdx.y + 1) * INDEX_BLOCK_KEYS) : 0;
    }
};

KERNEL(index_scores_plain, ATTENTION_THREADS, 1, IndexerArgs) {
    const unsigned size = args.pages.size, end = args.end_key();
    for (unsigned position = blockIdx.y * INDEX_BLOCK_KEYS + threadIdx.x; position < end; position += ATTENTION_THREADS) {
        const bf16* key = args.pages.vector(args.pages.table(args.row()), position);
        float score = 0;
        for (unsigned head = 0; head < args.heads; head++)
            score = fmaf(args.own_weights()[head], fmaxf(key_score(args.own_queries() + head * size, key, size), 0), score);
        args.own_scores()[position] = score;
    }
}

// The block takes a page at a time, and each warp 16 of its keys with all the heads.
KERNEL(index_scores_tensor, ATTENTION_THREADS, 3, IndexerArgs) {
    constexpr unsigned HEADS = 64, SIZE = 128, ROW_CHUNKS = SIZE / CHUNK;
    const unsigned end = args.end_key(), lane = threadIdx.x % WARP, own_keys = threadIdx.x / WARP * 16;
    if (blockIdx.y * INDEX_BLOCK_KEYS >= end) return;
    const Tile<SIZE> queries{reinterpret_cast<bf16*>(dynamic_shared())}, keys = queries.from_row(HEADS);
    stage_vectors(queries, (args.heads + 15) / 16 * 16, args.own_queries(), args.heads, args.pages.size);
    const auto weight = [&](unsigned head) { return head < args.heads ? args.own_weights()[head] : 0; };

    for (unsigned first = blockIdx.y * INDEX_BLOCK_KEYS; first < end; first += PAGE_TOKENS) {
        const bf16* page = args.pages.vector(args.pages.table(args.row()), first);
        const unsigned column = threadIdx.x % ROW_CHUNKS * CHUNK;
        const bool present = column < args.pages.size;
        for (unsigned slot = threadIdx.x / ROW_CHUNKS; slot < PAGE_TOKENS; slot += ATTENTION_THREADS / ROW_CHUNKS)
            copy_async(keys.at(slot, column), page + slot * args.pages.size + (present ? column : 0), present);
        commit_copies();
        wait_copies<0>();
        __syncthreads();  // The queries and the page are here.

        float scores[4] = {};
        for (unsigned head = 0; head < args.heads; head += 16) {
            float products[2][4] = {};
#pragma unroll
            for (unsigned depth = 0; depth < SIZE; depth += 16) {
                unsigned a[4], b[4];
                queries.load_left(a, head, depth);
                keys.load_right(b, own_keys, depth);
                mma_bf16(products[0], a, b[0], b[1]);
                mma_bf16(products[1], a, b[2], b[3]);
            }
#pragma unroll
            for (unsigned i = 0; i < 8; i++) {
                float& score = scores[i / 4 * 2 + i % 2];
                score = fmaf(weight(head + i % 4 / 2 * 8 + lane / 4), fmaxf(products[i / 4][i % 4], 0), score);
            }
        }
#pragma unroll
        for (unsigned i = 0; i < 4; i++) {
#pragma unroll
            for (unsigned distance = 4; distance < WARP; distance *= 2)
                scores[i] += __shfl_xor_sync(ALL_LANES, scores[i], distance);
            if (lane < 4) args.own_scores()[first + own_keys + i / 2 * 8 + lane * 2 + i % 2] = scores[i];
        }
        __syncthreads();  // No warp still reads the page.
    }
}

// Finds the least score that is kept, a byte at a time (radix select). Each thread then lists the kept positions of
// its own stretch, after those of the threads before it.
KERNEL(select_top_positions, SELECT_THREADS, 1, IndexerArgs) {
    __shared__ unsigned counts[SELECT_THREADS], tie_counts[SELECT_THREADS];
    const unsigned seen = args.pages.seen(args.row());
    const float* scores = args.own_scores();
    float* out = args.out + u64(args.row()) * args.top_k;
    if (seen <= args.top_k) {
        for (unsigned i = threadIdx.x; i < args.top_k; i += SELECT_THREADS) out[i] = float(i);
        return;
    }
    // `ties` is the number still to keep among the scores that start like `least`.
    unsigned least = 0, known = 0, ties = args.top_k;
    for (int shift = 24; shift >= 0; shift -= 8) {
        counts[threadIdx.x] = 0;
        __syncthreads();
        for (unsigned i = threadIdx.x; i < seen; i += SELECT_THREADS) {
            const unsigned bits = ordered_bits(scores[i]);
            if ((bits & known) == least) atomicAdd(&counts[bits >> shift & 0xff], 1u);
        }
        __syncthreads();
        unsigned byte = 0xff;
        for (; counts[byte] < ties; byte--) ties -= counts[byte];
        least |= byte << shift;
        known |= 0xffu << shift;
        __syncthreads();
    }

    const unsigned stretch = (seen + SELECT_THREADS - 1) / SELECT_THREADS;
    const unsigned first = threadIdx.x * stretch, end = min(first + stretch, seen);
    unsigned better = 0, tied = 0;
    for (unsigned i = first; i < end; i++) {
        better += ordered_bits(scores[i]) > least;
        tied += ordered_bits(scores[i]) == least;
    }
    counts[threadIdx.x] = better;
    tie_counts[threadIdx.x] = tied;
    __syncthreads();
    better = tied = 0;
    for (unsigned thread = 0; thread < threadIdx.x; thread++) {
        better += counts[thread];
        tied += tie_counts[thread];
    }
    unsigned place = better + min(tied, ties);
    for (unsigned i = first; i < end; i++) {
        const unsigned bits = ordered_bits(scores[i]);
        if (bits > least || (bits == least && tied++ < ties)) out[place++] = float(i);
    }
}
