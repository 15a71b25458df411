// Paged attention without assembly or shared memory. A warp takes one query vector at a time.
#pragma once

#include "attention.cuh"

constexpr unsigned MAX_HEAD_SIZE = 512;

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

constexpr unsigned OWN_COLUMNS = MAX_HEAD_SIZE / WARP;

// The online softmax of one query vector. A lane holds the weighted sums of every 32nd column.
struct WarpSoftmax {
    float sums[OWN_COLUMNS] = {}, max_score = minus_infinity(), total = 0;

    // Takes in 32 keys, one scored by each lane. `value_of(key)` points to that key's `size` values.
    template <typename ValueOf>
    __device__ __forceinline__ void add(float score, unsigned size, ValueOf value_of) {
        const unsigned lane = threadIdx.x % WARP;
        const float new_max = fmaxf(max_score, warp_max(score)), reference = reference_score(new_max);
        const float correction = exp2f(max_score - reference), own_weight = exp2f(score - reference);
        max_score = new_max;
        total = fmaf(total, correction, warp_sum(own_weight));
#pragma unroll
        for (unsigned i = 0; i < OWN_COLUMNS; i++) sums[i] *= correction;
        for (unsigned key = 0; key < WARP; key++) {
            const float weight = __shfl_sync(ALL_LANES, own_weight, key);
            const bf16* value = value_of(key);
#pragma unroll
            for (unsigned i = 0; i < OWN_COLUMNS; i++) {
                if (i * WARP + lane < size) sums[i] = fmaf(weight, bf16_to_f32(value[i * WARP + lane]), sums[i]);
            }
        }
    }

    // `sink` is weight that belongs to no key.
    __device__ __forceinline__ void write_result(bf16* out, unsigned size, float sink) const {
#pragma unroll
        for (unsigned i = 0; i < OWN_COLUMNS; i++) {
            const unsigned column = i * WARP + threadIdx.x % WARP;
            if (column < size) out[column] = f32_to_bf16(sums[i] / (total + sink));
        }
    }

    // Writes the sums, then the maximum and the total, for the kernel that merges the parts.
    __device__ __forceinline__ void write_partial(float* partial, unsigned size) const {
        const unsigned lane = threadIdx.x % WARP;
#pragma unroll
        for (unsigned i = 0; i < OWN_COLUMNS; i++) {
            if (i * WARP + lane < size) partial[i * WARP + lane] = sums[i];
        }
        if (lane < 2) partial[size + lane] = lane == 0 ? max_score : total;
    }
};

__device__ __forceinline__ void attend_vector(const AttentionArgs& args, const WorkItem& item,
                                              const Query& query) {
    const unsigned lane = threadIdx.x % WARP, size = args.size;
    const Span span = query.span(args, item);
    WarpSoftmax softmax;

    for (unsigned index = 0; index < item.visits; index++) {
        const PageVisit visit = args.visits[item.first_visit + index];
        if (!query.takes_part_in(visit)) continue;
        for (unsigned first_slot = 0; first_slot < PAGE_TOKENS; first_slot += WARP) {
            const bf16* keys = stored_key(args, visit.page, first_slot);
            const float score =
                span.contains(visit.block * PAGE_TOKENS + first_slot + lane)
                    ? key_score(query.values(args, item), keys + lane * slot_stride(args), size) * args.scale
                    : minus_infinity();
            softmax.add(score, size,
                        [&](unsigned slot) { return keys + slot * slot_stride(args) + slot_stride(args) / 2; });
        }
    }

    if (item.partial == NONE) {
        softmax.write_result(query.out(args, item), size, sink_weight(args.sinks, query.head, softmax.max_score));
    } else {
        softmax.write_partial(query.partial(args, item), size);
    }
}

KERNEL(paged_attention_plain, ATTENTION_THREADS, 1, AttentionArgs) {
    const WorkItem item = args.items[blockIdx.x / args.key_heads];
    for (unsigned vector = threadIdx.x / WARP; vector < item.rows * args.group;
         vector += ATTENTION_THREADS / WARP) {
        attend_vector(args, item, Query(args, vector));
    }
}
