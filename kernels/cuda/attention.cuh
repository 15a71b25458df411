// What the two paged attention kernels share. The host plans their work (src/cuda/tiling.rs).
//
// One thread block takes one work item and one KV head. Its query vectors are the item's rows times the query
// heads of the group. Each keeps one online softmax, which a page that it does not see leaves as it is.
#pragma once

#include "common.cuh"

constexpr unsigned ATTENTION_THREADS = 128;

// One page, at one block of positions, for some of a work item's rows.
struct alignas(8) PageVisit {
    unsigned page;
    unsigned short block;
    unsigned char first_row, end_row;
};

struct WorkItem {
    unsigned first_row, rows, first_visit, visits;
    // The item's first row among the partial results, or `NONE` if its tile is not split.
    unsigned partial;
};

struct AttentionArgs {
    const float* qkv;
    const bf16* cache;
    // The attention sinks: null, or one more score in each head's softmax, which has no value.
    const float* sinks;
    const unsigned* positions;
    const WorkItem* items;
    const PageVisit* visits;
    bf16* out;
    // The split-KV results. For each row and head: the weighted values, the maximum score and the sum of the
    // weights.
    float* partials;
    unsigned qkv_width, key_heads, group, size, window;
    // The softmax scale, multiplied by log2(e).
    float scale;
};

// The positions that a query sees.
struct Span {
    unsigned first, length;

    __device__ __forceinline__ bool contains(unsigned position) const { return position - first < length; }
};

// One query vector of a block.
struct Query {
    // The row is counted within the work item.
    unsigned row;
    unsigned head;

    __device__ __forceinline__ Query(const AttentionArgs& args, unsigned vector)
        : row(vector / args.group), head(blockIdx.x % args.key_heads * args.group + vector % args.group) {}

    __device__ __forceinline__ const float* values(const AttentionArgs& args, const WorkItem& item) const {
        return args.qkv + u64(item.first_row + row) * args.qkv_width + head * args.size;
    }

    __device__ __forceinline__ Span span(const AttentionArgs& args, const WorkItem& item) const {
        const unsigned end = row < item.rows ? args.positions[item.first_row + row] + 1 : 0;
        const unsigned length = min(end, args.window);
        return Span{end - length, length};
    }

    __device__ __forceinline__ bool takes_part_in(const PageVisit& visit) const {
        return row >= visit.first_row && row < visit.end_row;
    }

    __device__ __forceinline__ bf16* out(const AttentionArgs& args, const WorkItem& item) const {
        return args.out + (u64(item.first_row + row) * args.key_heads * args.group + head) * args.size;
    }

    __device__ __forceinline__ float* partial(const AttentionArgs& args, const WorkItem& item) const {
        return args.partials +
               (u64(item.partial + row) * args.key_heads * args.group + head) * (args.size + 2);
    }
};

__device__ __forceinline__ unsigned slot_stride(const AttentionArgs& args) {
    return 2 * args.key_heads * args.size;
}

// Returns the address of this block's key in a slot. Its value is half a slot's stride further.
__device__ __forceinline__ const bf16* stored_key(const AttentionArgs& args, unsigned page, unsigned slot) {
    return args.cache + (u64(page) * PAGE_TOKENS + slot) * slot_stride(args) +
           blockIdx.x % args.key_heads * args.size;
}

// Returns what to subtract from scores. A query that has seen nothing yet has no maximum.
__device__ __forceinline__ float reference_score(float max_score) {
    return max_score == minus_infinity() ? 0 : max_score;
}

__device__ __forceinline__ float sink_weight(const float* sinks, unsigned head, float max_score) {
    return sinks ? exp2f(sinks[head] * 1.4426950409f - max_score) : 0;
}

// A row whose visits were split, with its partial results `step` rows apart.
struct Merge {
    unsigned row, partial, step, parts;
};

struct MergeArgs {
    const float *partials, *sinks;
    // If this is null, every row has `parts` consecutive partial results.
    const Merge* merges;
    bf16* out;
    unsigned heads, size, parts;
};

KERNEL(merge_attn_states, ATTENTION_THREADS, 1, MergeArgs) {
    const Merge merge =
        args.merges ? args.merges[blockIdx.x] : Merge{blockIdx.x, blockIdx.x * args.parts, 1, args.parts};
    const unsigned head = blockIdx.y, size = args.size;
    const float* first = args.partials + (u64(merge.partial) * args.heads + head) * (size + 2);
    const u64 step = u64(merge.step) * args.heads * (size + 2);
    float max_score = minus_infinity();
    for (unsigned part = 0; part < merge.parts; part++)
        max_score = fmaxf(max_score, first[part * step + size]);
    for (unsigned column = threadIdx.x; column < size; column += ATTENTION_THREADS) {
        float sum = 0, total = sink_weight(args.sinks, head, max_score);
#pragma unroll 4
        for (unsigned part = 0; part < merge.parts; part++) {
            const float* partial = first + part * step;
            const float weight = exp2f(partial[size] - max_score);
            sum = fmaf(weight, partial[column], sum);
            total = fmaf(weight, partial[size + 1], total);
        }
        args.out[(u64(merge.row) * args.heads + head) * size + column] = f32_to_bf16(sum / total);
    }
}
