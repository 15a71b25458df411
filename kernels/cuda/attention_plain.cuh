// Attention without assembly or shared memory: a warp takes one query vector at a time.
#pragma once

#include "attention.cuh"

constexpr unsigned LARGEST_HEAD = 512;

__device__ __forceinline__ float key_score(const float* query, const bf16* key, unsigned size) {
    float score = 0;
    for (unsigned column = 0; column < size; column += CHUNK) {
        float values[CHUNK];
        load_chunk(values, key + column);
#pragma unroll
        for (unsigned i = 0; i < CHUNK; i++) score = fmaf(query[column + i], values[i], score);
    }
    return score;
}

__device__ __forceinline__ void attend_vector(const AttentionArgs& args, const Piece& piece,
                                              const Query& query) {
    constexpr unsigned OWN_COLUMNS = LARGEST_HEAD / WARP;
    const unsigned lane = threadIdx.x % WARP, size = args.size;
    const Span span = query.span(args, piece);
    float sums[OWN_COLUMNS] = {}, peak = minus_infinity(), total = 0;

    for (unsigned index = 0; index < piece.visits; index++) {
        const Visit visit = args.visits[piece.first_visit + index];
        if (!query.joins(visit)) continue;
        for (unsigned first_slot = 0; first_slot < PAGE_TOKENS; first_slot += WARP) {
            const bf16* keys = stored_key(args, visit.page, first_slot);
            const float score =
                span.holds(visit.block * PAGE_TOKENS + first_slot + lane)
                    ? key_score(query.values(args, piece), keys + lane * slot_stride(args), size) * args.scale
                    : minus_infinity();
            const float new_peak = fmaxf(peak, warp_max(score)), reference = reference_score(new_peak);
            const float correction = exp2f(peak - reference), own_weight = exp2f(score - reference);
            peak = new_peak;
            total = fmaf(total, correction, warp_sum(own_weight));
#pragma unroll
            for (unsigned i = 0; i < OWN_COLUMNS; i++) sums[i] *= correction;
            for (unsigned slot = 0; slot < WARP; slot++) {
                const float weight = __shfl_sync(ALL_LANES, own_weight, slot);
                const bf16* value = keys + slot * slot_stride(args) + slot_stride(args) / 2;
#pragma unroll
                for (unsigned i = 0; i < OWN_COLUMNS; i++) {
                    if (i * WARP + lane < size)
                        sums[i] = fmaf(weight, widen(value[i * WARP + lane]), sums[i]);
                }
            }
        }
    }

#pragma unroll
    for (unsigned i = 0; i < OWN_COLUMNS; i++) {
        const unsigned column = i * WARP + lane;
        if (column >= size) continue;
        if (piece.partial == NONE) {
            query.out(args, piece)[column] =
                narrow(sums[i] / (total + sink_weight(args.sinks, query.head, peak)));
        } else {
            query.partial(args, piece)[column] = sums[i];
        }
    }
    if (piece.partial != NONE && lane < 2) query.partial(args, piece)[size + lane] = lane == 0 ? peak : total;
}

KERNEL(attend_plain, ATTENTION_THREADS, 1, AttentionArgs) {
    const Piece piece = args.pieces[blockIdx.x / args.key_heads];
    for (unsigned vector = threadIdx.x / WARP; vector < piece.rows * args.group;
         vector += ATTENTION_THREADS / WARP) {
        attend_vector(args, piece, Query(args, vector));
    }
}
