// x · weightsᵀ, for all the experts in one launch, or for one matrix where cuBLAS cannot be used.
// blockIdx.x is a share of the rows and blockIdx.y a strip of the outputs. A row's result depends on
// no other row.
#pragma once

#include "fragments.cuh"

constexpr unsigned PRODUCT_THREADS = 128;
constexpr unsigned SHARE_ROWS = 64;
constexpr unsigned STRIP_OUTPUTS = 128;

// Up to SHARE_ROWS places of the order, all of one expert.
struct Share {
    unsigned expert, first, count;
};

struct ProductArgs {
    const bf16* x;
    // Without shares, one matrix for all `rows`. With them and the order, the experts' matrices: in a
    // table if there is one, and otherwise end to end.
    const bf16* matrix;
    const bf16* const* matrices;
    const Share* shares;
    // Rows of the output, sorted by expert. Row r of the output reads row r / fan_out of x.
    const unsigned* order;
    // Null, or a row for each expert.
    const float* biases;
    // One of the two is given.
    float* out;
    bf16* narrow_out;
    unsigned rows, fan_out, depth, outputs;
    float factor;
    unsigned accumulates;
};

struct Product {
    const ProductArgs& args;
    const Share share;
    const bf16* const matrix;

    __device__ __forceinline__ static Share own_share(const ProductArgs& args) {
        const unsigned first = blockIdx.x * SHARE_ROWS;
        return args.shares ? args.shares[blockIdx.x] : Share{0, first, min(args.rows - first, SHARE_ROWS)};
    }

    __device__ __forceinline__ explicit Product(const ProductArgs& args)
        : args(args), share(own_share(args)),
          matrix(args.matrices ? args.matrices[share.expert]
                               : args.matrix + u64(share.expert) * args.outputs * args.depth) {}

    __device__ __forceinline__ unsigned out_row(unsigned index) const {
        return args.shares ? args.order[share.first + index] : share.first + index;
    }

    // Past the end, both give the last row again, whose results are then not stored.
    __device__ __forceinline__ const bf16* x_row(unsigned index) const {
        return args.x + u64(out_row(min(index, share.count - 1)) / args.fan_out) * args.depth;
    }

    __device__ __forceinline__ const bf16* weight_row(unsigned output) const {
        return matrix + u64(min(output, args.outputs - 1)) * args.depth;
    }

    __device__ __forceinline__ void store(unsigned index, unsigned output, float sum) const {
        if (index >= share.count || output >= args.outputs) return;
        const u64 place = u64(out_row(index)) * args.outputs + output;
        if (args.biases) sum += args.biases[share.expert * args.outputs + output];
        if (args.narrow_out) {
            args.narrow_out[place] = narrow(args.factor * sum);
        } else {
            args.out[place] = fmaf(args.factor, sum, args.accumulates ? args.out[place] : 0);
        }
    }
};

// A thread takes one output, four rows at a time.
KERNEL(product_plain, PRODUCT_THREADS, 1, ProductArgs) {
    constexpr unsigned ROWS = 4;
    const Product product(args);
    const unsigned output = blockIdx.y * STRIP_OUTPUTS + threadIdx.x;
    if (output >= args.outputs) return;
    for (unsigned first = 0; first < product.share.count; first += ROWS) {
        float sums[ROWS] = {};
        for (unsigned depth = 0; depth < args.depth; depth += CHUNK) {
            float weights[CHUNK], x[CHUNK];
            load_chunk(weights, product.weight_row(output) + depth);
#pragma unroll
            for (unsigned row = 0; row < ROWS; row++) {
                load_chunk(x, product.x_row(first + row) + depth);
#pragma unroll
                for (unsigned i = 0; i < CHUNK; i++) sums[row] = fmaf(x[i], weights[i], sums[row]);
            }
        }
#pragma unroll
        for (unsigned row = 0; row < ROWS; row++) product.store(first + row, output, sums[row]);
    }
}

constexpr unsigned STAGE_DEPTH = 32;
constexpr unsigned STAGES = 4;

// A warp takes all the rows and 32 outputs. A stage of shared memory holds the rows, then the weights.
KERNEL(product_tensor, PRODUCT_THREADS, 3, ProductArgs) {
    constexpr unsigned STAGE_ROWS = SHARE_ROWS + STRIP_OUTPUTS;
    constexpr unsigned ROWS_AT_ONCE = PRODUCT_THREADS / (STAGE_DEPTH / CHUNK);
    const Product product(args);
    if (product.share.count == 0) return;
    const Tile<STAGE_DEPTH> stages{reinterpret_cast<bf16*>(dynamic_shared())};
    const unsigned lane = threadIdx.x % WARP, first_output = threadIdx.x / WARP * 32;
    const unsigned own_row = threadIdx.x / (STAGE_DEPTH / CHUNK);
    const unsigned own_column = threadIdx.x % (STAGE_DEPTH / CHUNK) * CHUNK;

    const bf16* sources[STAGE_ROWS / ROWS_AT_ONCE];
#pragma unroll
    for (unsigned i = 0; i < STAGE_ROWS / ROWS_AT_ONCE; i++) {
        const unsigned row = i * ROWS_AT_ONCE + own_row;
        sources[i] = i < SHARE_ROWS / ROWS_AT_ONCE
                         ? product.x_row(row)
                         : product.weight_row(blockIdx.y * STRIP_OUTPUTS + row - SHARE_ROWS);
    }
    const unsigned steps = (args.depth + STAGE_DEPTH - 1) / STAGE_DEPTH;
    // A group is committed even when it is empty, so that the count of pending ones holds to the end.
    const auto fetch = [&](unsigned step) {
        const unsigned depth = step * STAGE_DEPTH + own_column;
        const bool present = depth < args.depth;
        if (step < steps) {
#pragma unroll
            for (unsigned i = 0; i < STAGE_ROWS / ROWS_AT_ONCE; i++) {
                const unsigned row = step % STAGES * STAGE_ROWS + i * ROWS_AT_ONCE + own_row;
                copy_async(stages.at(row, own_column), sources[i] + (present ? depth : 0), present);
            }
        }
        commit_copies();
    };

    float sums[SHARE_ROWS / 16][4][4] = {};
    for (unsigned step = 0; step < STAGES - 1; step++) fetch(step);
    for (unsigned step = 0; step < steps; step++) {
        wait_copies<STAGES - 2>();
        __syncthreads();  // This stage is here, and no warp still reads the one before it.
        fetch(step + STAGES - 1);
        const Tile<STAGE_DEPTH> rows = stages.from_row(step % STAGES * STAGE_ROWS);
#pragma unroll
        for (unsigned depth = 0; depth < STAGE_DEPTH; depth += 16) {
            unsigned a[4], near[4], far[4];
            rows.load_right(near, SHARE_ROWS + first_output, depth);
            rows.load_right(far, SHARE_ROWS + first_output + 16, depth);
#pragma unroll
            for (unsigned band = 0; band < SHARE_ROWS / 16; band++) {
                if (16 * band >= product.share.count) continue;
                rows.load_left(a, 16 * band, depth);
                mma_bf16(sums[band][0], a, near[0], near[1]);
                mma_bf16(sums[band][1], a, near[2], near[3]);
                mma_bf16(sums[band][2], a, far[0], far[1]);
                mma_bf16(sums[band][3], a, far[2], far[3]);
            }
        }
    }

#pragma unroll
    for (unsigned band = 0; band < SHARE_ROWS / 16; band++) {
#pragma unroll
        for (unsigned i = 0; i < 16; i++) {
            const unsigned output = first_output + i / 4 * 8 + lane % 4 * 2 + i % 2;
            product.store(16 * band + i / 2 % 2 * 8 + lane / 4, blockIdx.y * STRIP_OUTPUTS + output,
                          sums[band][i / 4][i % 4]);
        }
    }
}
