// Latent attention on tensor cores. One tile in shared memory serves as the keys and as the values, and the next is
// fetched meanwhile.
//
// Two warps take the same 16 heads. Each has half of the output's columns, since the sums of all would not fit its
// registers. Each also computes the scores over half of the depth, and they add up the halves.
#pragma once

#include "attention_tensor.cuh"
#include "latent.cuh"

// Latents are padded to RANK, and with their rope keys to SIZE.
template <unsigned RANK, unsigned SIZE> __device__ __forceinline__ void latent_on_tensor_cores(const LatentArgs& args) {
    constexpr unsigned HEADS = 32, KEYS = 16, COLUMNS = RANK / 2, DEPTH = SIZE / 2;
    constexpr unsigned KEY_THREADS = ATTENTION_THREADS / KEYS;
    __shared__ float4 half_scores[2][ATTENTION_THREADS];
    const LatentWork<HEADS> work(args);
    const Tile<SIZE> queries{reinterpret_cast<bf16*>(dynamic_shared())};
    const unsigned lane = threadIdx.x % WARP, side = threadIdx.x / WARP % 2, first_vector = threadIdx.x / WARP / 2 * 16;
    const unsigned own_key = threadIdx.x / KEY_THREADS;
    const bool has_heads = work.first_head + first_vector < args.heads;

    const auto fetch = [&](unsigned stage, const bf16* key) {
        const Tile<SIZE> tile = queries.from_row(HEADS + stage * KEYS);
#pragma unroll
        for (unsigned first = 0; first < SIZE; first += KEY_THREADS * CHUNK) {
            const unsigned column = first + threadIdx.x % KEY_THREADS * CHUNK;
            const bool present = column < args.pages.size;
            copy_async(tile.at(own_key, column), key + (present ? column : 0), present);
        }
        commit_copies();
    };
    if (work.first_key < work.end_key) fetch(0, work.key(work.first_key + own_key));
    stage_vectors(queries, HEADS, work.query(work.first_head), args.heads - work.first_head, args.pages.size);

    float max_score[2] = {minus_infinity(), minus_infinity()}, total[2] = {}, sums[COLUMNS / 8][4] = {};
    // A key's address takes two dependent loads, so it is found a step before it is fetched.
    const bf16* next_key = work.key(work.first_key + KEYS + own_key);
    for (unsigned first = work.first_key, stage = 0; first < work.end_key; first += KEYS, stage ^= 1) {
        const Tile<SIZE> keys = queries.from_row(HEADS + stage * KEYS);
        wait_copies<0>();
        __syncthreads();  // These keys are here, and no warp still reads the last ones.
        if (first + KEYS < work.end_key) fetch(stage ^ 1, next_key);
        next_key = work.key(first + 2 * KEYS + own_key);

        float scores[2][4] = {};
        if (has_heads) {
#pragma unroll 3
            for (unsigned depth = side * DEPTH; depth < (side + 1) * DEPTH; depth += 16) {
                unsigned a[4], b[4];
                queries.load_left(a, first_vector, depth);
                keys.load_right(b, 0, depth);
                mma_bf16(scores[0], a, b[0], b[1]);
                mma_bf16(scores[1], a, b[2], b[3]);
            }
        }
#pragma unroll
        for (unsigned i = 0; i < 2; i++)
            half_scores[i][threadIdx.x] = make_float4(scores[i][0], scores[i][1], scores[i][2], scores[i][3]);
        __syncthreads();  // The other half of each score is here.
        if (!has_heads) continue;

#pragma unroll
        for (unsigned i = 0; i < 2; i++) {
            const float4 other = half_scores[i][threadIdx.x ^ WARP];
            const float others[4] = {other.x, other.y, other.z, other.w};
#pragma unroll
            for (unsigned j = 0; j < 4; j++) {
                const bool is_seen = first + 8 * i + lane % 4 * 2 + j % 2 < work.end_key;
                scores[i][j] = is_seen ? (scores[i][j] + others[j]) * args.scale : minus_infinity();
            }
        }
#pragma unroll
        for (unsigned half = 0; half < 2; half++) online_softmax(scores, half, max_score[half], total[half], sums);
        const unsigned weights[4] = {pack_bf16(scores[0][0], scores[0][1]), pack_bf16(scores[0][2], scores[0][3]),
                                     pack_bf16(scores[1][0], scores[1][1]), pack_bf16(scores[1][2], scores[1][3])};
#pragma unroll
        for (unsigned pair = 0; pair < COLUMNS / 16; pair++) {
            unsigned b[4];
            keys.load_right_by_depth(b, side * COLUMNS + 16 * pair, 0);
            mma_bf16(sums[2 * pair], weights, b[0], b[1]);
            mma_bf16(sums[2 * pair + 1], weights, b[2], b[3]);
        }
    }

#pragma unroll
    for (unsigned half = 0; half < 2; half++) {
        const float whole = row_sum(total[half]), inverse = 1 / whole;
        const unsigned head = work.first_head + first_vector + 8 * half + lane / 4;
        if (head >= args.heads) continue;
#pragma unroll
        for (unsigned i = 0; i < COLUMNS / 8; i++) {
            const unsigned column = side * COLUMNS + 8 * i + lane % 4 * 2;
            const float low = sums[i][2 * half], high = sums[i][2 * half + 1];
            if (column >= args.rank) continue;
            if (args.parts == 1) {
                *reinterpret_cast<unsigned*>(work.out(head) + column) = pack_bf16(low * inverse, high * inverse);
            } else {
                *reinterpret_cast<float2*>(work.partial(head) + column) = make_float2(low, high);
            }
        }
        if (args.parts > 1 && side == 0 && lane % 4 == 0)
            *reinterpret_cast<float2*>(work.partial(head) + args.rank) = make_float2(max_score[half], whole);
    }
}

KERNEL(latent_attention_tensor_256, ATTENTION_THREADS, 2, LatentArgs) {
    latent_on_tensor_cores<256, 320>(args);
}
KERNEL(latent_attention_tensor_512, ATTENTION_THREADS, 2, LatentArgs) {
    latent_on_tensor_cores<512, 576>(args);
}
