// The MoE kernels around the grouped matmul: top-k routing, sorting the assignments by expert, and summing
// the outputs. An assignment's index is its row times `top_k` plus its rank. The host never reads the
// routing.
#pragma once

#include "matmul.cuh"
#include "rowwise.cuh"

constexpr unsigned SORT_THREADS = 512;

struct Assignment {
    unsigned expert;
    float weight;
};

struct RouteArgs {
    const float* router;
    const float* scales;
    // The correction bias is null for a softmax router.
    const float* correction_bias;
    Assignment* assignments;
    // Only the experts of the `kept_groups` best of `groups` can win.
    unsigned experts, top_k, groups, kept_groups;
};

__device__ __forceinline__ float routing_score(const RouteArgs& args, const float* logits, unsigned expert) {
    return args.correction_bias ? sigmoid(logits[expert]) + args.correction_bias[expert] : logits[expert];
}

// Returns a bit for each group that is kept. Lane g ranks group g, and ties go to the lower group.
__device__ __forceinline__ unsigned best_groups(const RouteArgs& args, const float* logits) {
    if (args.kept_groups == args.groups) return ALL_LANES;
    const unsigned lane = threadIdx.x, size = args.experts / args.groups;
    float first = minus_infinity(), second = first;
    for (unsigned i = 0; i < size && lane < args.groups; i++) {
        const float score = routing_score(args, logits, lane * size + i);
        second = fmaxf(second, fminf(first, score));
        first = fmaxf(first, score);
    }
    const unsigned total = ordered_bits(first + second);
    unsigned rank = 0;
    for (unsigned group = 0; group < args.groups; group++) {
        const unsigned other = __shfl_sync(ALL_LANES, total, group);
        rank += other > total || (other == total && group < lane);
    }
    return warp_sum(lane < args.groups && rank < args.kept_groups ? 1u << lane : 0);
}

// One warp routes each row, and lane r keeps the assignment of rank r. Ties go to the lower expert.
KERNEL(moe_topk, WARP, 1, RouteArgs) {
    const unsigned lane = threadIdx.x;
    const float* logits = args.router + u64(blockIdx.x) * args.experts;
    const unsigned groups = best_groups(args, logits), group_size = args.experts / args.groups;
    u64 last = ~0ull;
    unsigned own = 0;
    for (unsigned rank = 0; rank < args.top_k; rank++) {
        u64 best = 0;
        for (unsigned expert = lane; expert < args.experts; expert += WARP) {
            if (!(groups >> expert / group_size & 1)) continue;
            const float score = routing_score(args, logits, expert);
            const u64 key = u64(ordered_bits(score)) << 32 | (args.experts - expert);
            if (key < last && key > best) best = key;
        }
        last = warp_max(best);
        if (lane == rank) own = args.experts - unsigned(last);
    }
    const float logit = logits[own], peak = __shfl_sync(ALL_LANES, logit, 0);
    const float weight = lane >= args.top_k ? 0 : args.correction_bias ? sigmoid(logit) : expf(logit - peak);
    // The sigmoids can all round to zero, so a tiny term keeps their total positive.
    const float total = warp_sum(weight) + 1e-20f;
    if (lane < args.top_k) {
        args.assignments[u64(blockIdx.x) * args.top_k + lane] =
            Assignment{own, weight / total * args.scales[own]};
    }
}

struct SortArgs {
    const Assignment* assignments;
    unsigned* order;
    ExpertBlock* expert_blocks;
    unsigned count, experts, max_blocks;
};

// A single thread block sorts the assignments by expert and splits them into expert blocks. The order within
// an expert varies from run to run, which changes no result.
KERNEL(moe_align_block_size, SORT_THREADS, 1, SortArgs) {
    __shared__ unsigned used_blocks;
    unsigned* counts = reinterpret_cast<unsigned*>(dynamic_shared());
    unsigned *next_place = counts + args.experts, *first_block = next_place + args.experts;
    for (unsigned expert = threadIdx.x; expert < args.experts; expert += SORT_THREADS) counts[expert] = 0;
    __syncthreads();
    for (unsigned assignment = threadIdx.x; assignment < args.count; assignment += SORT_THREADS) {
        atomicAdd(&counts[args.assignments[assignment].expert], 1u);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        unsigned place = 0, block = 0;
        for (unsigned expert = 0; expert < args.experts; expert++) {
            next_place[expert] = place;
            first_block[expert] = block;
            place += counts[expert];
            block += (counts[expert] + BLOCK_M - 1) / BLOCK_M;
        }
        used_blocks = block;
    }
    __syncthreads();
    for (unsigned expert = threadIdx.x; expert < args.experts; expert += SORT_THREADS) {
        for (unsigned done = 0; done < counts[expert]; done += BLOCK_M) {
            args.expert_blocks[first_block[expert] + done / BLOCK_M] =
                ExpertBlock{expert, next_place[expert] + done, min(counts[expert] - done, BLOCK_M)};
        }
    }
    for (unsigned block = used_blocks + threadIdx.x; block < args.max_blocks; block += SORT_THREADS) {
        args.expert_blocks[block] = ExpertBlock{0, 0, 0};
    }
    __syncthreads();
    for (unsigned assignment = threadIdx.x; assignment < args.count; assignment += SORT_THREADS) {
        args.order[atomicAdd(&next_place[args.assignments[assignment].expert], 1u)] = assignment;
    }
}

struct MoeSumArgs {
    const float* outputs;
    const Assignment* assignments;
    float* out;
    unsigned top_k, width;
};

KERNEL(moe_sum, ROW_THREADS, 1, MoeSumArgs) {
    const unsigned column = strip_column();
    if (column >= args.width) return;
    float sum = 0;
    for (u64 rank = 0, assignment = u64(blockIdx.x) * args.top_k; rank < args.top_k; rank++, assignment++) {
        sum = fmaf(args.assignments[assignment].weight, args.outputs[assignment * args.width + column], sum);
    }
    args.out[u64(blockIdx.x) * args.width + column] = sum;
}
