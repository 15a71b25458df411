// Around the grouped product: choosing experts, sorting the picks by expert, and summing the outputs.
// A pick's number is its row times `chosen` plus its rank. The host never learns the choices.
#pragma once

#include "products.cuh"
#include "rowwise.cuh"

constexpr unsigned SORT_THREADS = 512;

struct Pick {
    unsigned expert;
    float weight;
};

struct RouteArgs {
    const float* router;
    const float* scales;
    // Null for a softmax router.
    const float* choice_bias;
    Pick* picks;
    unsigned experts, chosen;
};

// One warp a row; lane r keeps the pick of rank r. Ties go to the lower expert.
KERNEL(route_rows, WARP, 1, RouteArgs) {
    const unsigned lane = threadIdx.x;
    const float* logits = args.router + u64(blockIdx.x) * args.experts;
    u64 last = ~0ull;
    unsigned own = 0;
    for (unsigned rank = 0; rank < args.chosen; rank++) {
        u64 best = 0;
        for (unsigned expert = lane; expert < args.experts; expert += WARP) {
            const float merit =
                args.choice_bias ? sigmoid(logits[expert]) + args.choice_bias[expert] : logits[expert];
            const u64 key = u64(ordered_bits(merit)) << 32 | (args.experts - expert);
            if (key < last && key > best) best = key;
        }
        last = warp_max(best);
        if (lane == rank) own = args.experts - unsigned(last);
    }
    const float logit = logits[own], peak = __shfl_sync(ALL_LANES, logit, 0);
    const float weight = lane >= args.chosen ? 0 : args.choice_bias ? sigmoid(logit) : expf(logit - peak);
    // Sigmoids can all round to zero.
    const float total = warp_sum(weight) + 1e-20f;
    if (lane < args.chosen) {
        args.picks[u64(blockIdx.x) * args.chosen + lane] = Pick{own, weight / total * args.scales[own]};
    }
}

struct SortArgs {
    const Pick* picks;
    unsigned* order;
    Share* shares;
    unsigned count, experts, most_shares;
};

// One block. The order within an expert varies from run to run, which changes no result.
KERNEL(sort_picks, SORT_THREADS, 1, SortArgs) {
    __shared__ unsigned used_shares;
    unsigned* counts = reinterpret_cast<unsigned*>(dynamic_shared());
    unsigned *next_place = counts + args.experts, *first_share = next_place + args.experts;
    for (unsigned expert = threadIdx.x; expert < args.experts; expert += SORT_THREADS) counts[expert] = 0;
    __syncthreads();
    for (unsigned pick = threadIdx.x; pick < args.count; pick += SORT_THREADS) {
        atomicAdd(&counts[args.picks[pick].expert], 1u);
    }
    __syncthreads();
    if (threadIdx.x == 0) {
        unsigned place = 0, share = 0;
        for (unsigned expert = 0; expert < args.experts; expert++) {
            next_place[expert] = place;
            first_share[expert] = share;
            place += counts[expert];
            share += (counts[expert] + SHARE_ROWS - 1) / SHARE_ROWS;
        }
        used_shares = share;
    }
    __syncthreads();
    for (unsigned expert = threadIdx.x; expert < args.experts; expert += SORT_THREADS) {
        for (unsigned done = 0; done < counts[expert]; done += SHARE_ROWS) {
            args.shares[first_share[expert] + done / SHARE_ROWS] =
                Share{expert, next_place[expert] + done, min(counts[expert] - done, SHARE_ROWS)};
        }
    }
    for (unsigned share = used_shares + threadIdx.x; share < args.most_shares; share += SORT_THREADS) {
        args.shares[share] = Share{0, 0, 0};
    }
    __syncthreads();
    for (unsigned pick = threadIdx.x; pick < args.count; pick += SORT_THREADS) {
        args.order[atomicAdd(&next_place[args.picks[pick].expert], 1u)] = pick;
    }
}

struct MixArgs {
    const float* outputs;
    const Pick* picks;
    float* out;
    unsigned chosen, width;
};

KERNEL(mix_experts, ROW_THREADS, 1, MixArgs) {
    const unsigned column = strip_column();
    if (column >= args.width) return;
    float sum = 0;
    for (u64 rank = 0, pick = u64(blockIdx.x) * args.chosen; rank < args.chosen; rank++, pick++) {
        sum = fmaf(args.picks[pick].weight, args.outputs[pick * args.width + column], sum);
    }
    args.out[u64(blockIdx.x) * args.width + column] = sum;
}
