// What the two attention kernels share. The host plans their work (src/cuda/tiling.rs).
//
// A block takes one piece and one key head. Its query vectors are the piece's rows times the heads
// of the group. Each keeps one running softmax, which a page that it does not see leaves as it is.
#pragma once

#include "common.cuh"

constexpr unsigned ATTENTION_THREADS = 128;

// One page, at one block of positions, for some of a piece's rows.
struct alignas(8) Visit {
    unsigned page;
    unsigned short block;
    unsigned char first_row, end_row;
};

struct Piece {
    unsigned first_row, rows, first_visit, visits;
    // Its first row among the partial results, or NONE if it has all of its rows' visits.
    unsigned partial;
};

struct AttentionArgs {
    const float* qkv;
    const bf16* cache;
    // Null, or a score for each head that joins its softmax and has no value.
    const float* sinks;
    const unsigned* positions;
    const Piece* pieces;
    const Visit* visits;
    bf16* out;
    // For each row and head: the weighted values, the peak score and the sum of the weights.
    float* partials;
    unsigned qkv_width, key_heads, group, size, window;
    // Includes log2(e).
    float scale;
};

// The positions that a query sees.
struct Span {
    unsigned first, length;

    __device__ __forceinline__ bool holds(unsigned position) const { return position - first < length; }
};

// One query vector of a block.
struct Query {
    // Within the piece.
    unsigned row;
    unsigned head;

    __device__ __forceinline__ Query(const AttentionArgs& args, unsigned vector)
        : row(vector / args.group), head(blockIdx.x % args.key_heads * args.group + vector % args.group) {}

    __device__ __forceinline__ const float* values(const AttentionArgs& args, const Piece& piece) const {
        return args.qkv + u64(piece.first_row + row) * args.qkv_width + head * args.size;
    }

    __device__ __forceinline__ Span span(const AttentionArgs& args, const Piece& piece) const {
        const unsigned end = row < piece.rows ? args.positions[piece.first_row + row] + 1 : 0;
        const unsigned length = min(end, args.window);
        return Span{end - length, length};
    }

    __device__ __forceinline__ bool joins(const Visit& visit) const {
        return row >= visit.first_row && row < visit.end_row;
    }

    __device__ __forceinline__ bf16* out(const AttentionArgs& args, const Piece& piece) const {
        return args.out + (u64(piece.first_row + row) * args.key_heads * args.group + head) * args.size;
    }

    __device__ __forceinline__ float* partial(const AttentionArgs& args, const Piece& piece) const {
        return args.partials +
               (u64(piece.partial + row) * args.key_heads * args.group + head) * (args.size + 2);
    }
};

__device__ __forceinline__ unsigned slot_stride(const AttentionArgs& args) {
    return 2 * args.key_heads * args.size;
}

// The block's key at a slot; its value is half a slot's stride further.
__device__ __forceinline__ const bf16* stored_key(const AttentionArgs& args, unsigned page, unsigned slot) {
    return args.cache + (u64(page) * PAGE_TOKENS + slot) * slot_stride(args) +
           blockIdx.x % args.key_heads * args.size;
}

// What to subtract from scores: a query that has seen nothing yet has no peak.
__device__ __forceinline__ float reference_score(float peak) {
    return peak == minus_infinity() ? 0 : peak;
}

__device__ __forceinline__ float sink_weight(const float* sinks, unsigned head, float peak) {
    return sinks ? exp2f(sinks[head] * 1.4426950409f - peak) : 0;
}

// A row whose visits were split, with its partial results `step` rows apart.
struct Merge {
    unsigned row, partial, step, parts;
};

struct MergeArgs {
    const float *partials, *sinks;
    const Merge* merges;
    bf16* out;
    unsigned heads, size;
};

KERNEL(merge_attention, ATTENTION_THREADS, 1, MergeArgs) {
    const Merge merge = args.merges[blockIdx.x];
    const unsigned head = blockIdx.y, size = args.size;
    const float* first = args.partials + (u64(merge.partial) * args.heads + head) * (size + 2);
    const u64 step = u64(merge.step) * args.heads * (size + 2);
    float peak = minus_infinity();
    for (unsigned part = 0; part < merge.parts; part++) peak = fmaxf(peak, first[part * step + size]);
    for (unsigned column = threadIdx.x; column < size; column += ATTENTION_THREADS) {
        float sum = 0, total = sink_weight(args.sinks, head, peak);
#pragma unroll 4
        for (unsigned part = 0; part < merge.parts; part++) {
            const float* partial = first + part * step;
            const float weight = exp2f(partial[size] - peak);
            sum = fmaf(weight, partial[column], sum);
            total = fmaf(weight, partial[size + 1], total);
        }
        args.out[(u64(merge.row) * args.heads + head) * size + column] = narrow(sum / total);
    }
}
