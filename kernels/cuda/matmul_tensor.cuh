// The matmul on tensor cores. A stage of shared memory holds BLOCK_K inputs of the rows, then of the weights.
// bf16 weights are copied there, and narrow ones are unpacked on their way through the registers.
//
// The eight warps form two rows of four. A warp takes 32 rows of the weights, and 16 of every 32 rows of x,
// which make a band. A block with few rows computes few bands.
#pragma once

#include "matmul.cuh"

constexpr unsigned MATMUL_THREADS = 256;
constexpr unsigned BLOCK_K = 64;
constexpr unsigned STAGES = 3;
constexpr unsigned STAGE_ROWS = BLOCK_M + BLOCK_N;
constexpr unsigned BAND = 32;
constexpr unsigned BANDS = BLOCK_M / BAND;

// Each band has a warp's four tiles of 16 x 8 sums.
typedef float Sums[BANDS][4][4];

// The output of a row of the weights' tile, and whether it is of the up projection. A warp's 32 rows of a gated
// matrix are 16 of the gate and the same 16 of the up projection, so one thread has both sums of an output.
__device__ __forceinline__ uint2 output_of(const MatmulArgs& args, unsigned row) {
    return args.is_gated ? make_uint2(blockIdx.y * (BLOCK_N / 2) + row / 32 * 16 + row % 16, row / 16 % 2)
                         : make_uint2(blockIdx.y * BLOCK_N + row, 0);
}

// The number of bands is a constant, so that no branch keeps the loads from running ahead of the products.
template <unsigned USED> __device__ __forceinline__ void multiply_stage(Sums& sums, const Tile<BLOCK_K> stage) {
    const unsigned warp = threadIdx.x / WARP;
#pragma unroll
    for (unsigned depth = 0; depth < BLOCK_K; depth += 16) {
        unsigned a[USED][4], near[4], far[4];
        stage.load_right(near, BLOCK_M + warp / 2 * 32, depth);
        stage.load_right(far, BLOCK_M + warp / 2 * 32 + 16, depth);
#pragma unroll
        for (unsigned band = 0; band < USED; band++) {
            if (band == 0) stage.load_left(a[0], warp % 2 * 16, depth);
            if (band + 1 < USED) stage.load_left(a[(band + 1) % USED], BAND * (band + 1) + warp % 2 * 16, depth);
            mma_bf16(sums[band][0], a[band], near[0], near[1]);
            mma_bf16(sums[band][1], a[band], near[2], near[3]);
            mma_bf16(sums[band][2], a[band], far[0], far[1]);
            mma_bf16(sums[band][3], a[band], far[2], far[3]);
        }
    }
}

template <bool GATED> __device__ __forceinline__ void store_sums(const Matmul& matmul, const Sums& sums) {
    constexpr unsigned TILES = GATED ? 2 : 4;
    const MatmulArgs& args = matmul.args;
    const unsigned warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
    const unsigned first_output = output_of(args, warp / 2 * 32 + lane % 4 * 2).x;
    float biases[4][2];
#pragma unroll
    for (unsigned i = 0; i < 8; i++) biases[i / 2][i % 2] = matmul.bias(first_output + i / 2 % TILES * 8 + i % 2, i / 2 / TILES);
#pragma unroll
    for (unsigned part = 0; part < 2 * BANDS; part++) {
        const unsigned index = part / 2 * BAND + warp % 2 * 16 + part % 2 * 8 + lane / 4;
        if (index >= matmul.block.count) continue;
        const u64 row = matmul.out_row(index) + (args.split_steps ? blockIdx.x * args.rows : 0);
#pragma unroll
        for (unsigned tile = 0; tile < TILES; tile++) {
            float pair[2];
#pragma unroll
            for (unsigned i = 0; i < 2; i++) {
                const auto sum = [&](unsigned tile) { return sums[part / 2][tile][part % 2 * 2 + i] + biases[tile][i]; };
                pair[i] = GATED ? act_and_mul(args.activation, sum(tile), sum((tile + 2) % 4)) : matmul.ungated(sum(tile));
            }
            const unsigned output = first_output + 8 * tile;
            if (output >= args.outputs) continue;
            if (GATED || args.has_aligned_pairs) {
                args.output.store_pair(row, output, pair[0], pair[1]);
            } else {
                args.output.store(row, output, pair[0]);
                if (output + 1 < args.outputs) args.output.store(row, output + 1, pair[1]);
            }
        }
    }
}

template <bool NARROW> __device__ __forceinline__ void matmul_on_tensor_cores(const MatmulArgs& args) {
    const Matmul matmul(args);
    if (matmul.block.count == 0) return;
    const Tile<BLOCK_K> stages{reinterpret_cast<bf16*>(dynamic_shared())};
    const unsigned bands = (matmul.block.count + BAND - 1) / BAND;
    const unsigned all_steps = (args.depth + BLOCK_K - 1) / BLOCK_K;
    const unsigned first_step = args.split_steps * blockIdx.x;
    const unsigned steps = args.split_steps ? min(args.split_steps, all_steps - first_step) : all_steps;
    const auto weight_row = [&](unsigned row) {
        const uint2 output = output_of(args, row);
        return matmul.weight_row(output.x, output.y);
    };

    // The block copies a band of rows at a time.
    const unsigned own_row = threadIdx.x / (BLOCK_K / CHUNK), own_column = threadIdx.x % (BLOCK_K / CHUNK) * CHUNK;
    // In registers these would spill.
    __shared__ unsigned x_rows[BLOCK_M];
    __shared__ const unsigned* narrow_rows[BLOCK_N];
    if (threadIdx.x < BLOCK_M) x_rows[threadIdx.x] = matmul.x_row(threadIdx.x);
    if (NARROW && threadIdx.x < BLOCK_N) {
        narrow_rows[threadIdx.x] = matmul.matrix<unsigned>() + u64(weight_row(threadIdx.x)) * args.layout.row_words;
    }
    __syncthreads();
    unsigned weight_rows[BANDS];
#pragma unroll
    for (unsigned band = 0; band < BANDS; band++) weight_rows[band] = weight_row(band * BAND + own_row);
    const bf16* const weights = matmul.matrix<bf16>();
    // A group is committed even when it is empty, so that the count of pending ones holds to the end.
    const auto copy = [&](unsigned step) {
        const unsigned depth = (first_step + step) * BLOCK_K + own_column;
        const bool present = depth < args.depth;
        if (step < steps) {
#pragma unroll
            for (unsigned band = 0; band < BANDS; band++) {
                const unsigned row = step % STAGES * STAGE_ROWS + band * BAND + own_row, column = present ? depth : 0;
                if (band < bands) copy_async(stages.at(row, own_column), args.x + u64(x_rows[band * BAND + own_row]) * args.depth + column, present);
                if (!NARROW) copy_async(stages.at(row + BLOCK_M, own_column), weights + u64(weight_rows[band]) * args.depth + column, present);
            }
        }
        commit_copies();
    };

    // Two threads share a row of narrow weights. Past its end they take its last pack again, which meets zeros.
    const auto pack_index = [&](unsigned step) { return min(2 * (first_step + step) + threadIdx.x % 2, args.depth / PACK - 1); };
    Pack pack{};
    const auto unpack = [&](unsigned step) {
        if (!NARROW || step >= steps) return;
        const Tile<BLOCK_K> tile = stages.from_row(step % STAGES * STAGE_ROWS + BLOCK_M);
        pack.unpack(args.layout, pack_index(step), [&](unsigned chunk, const float(&values)[CHUNK]) {
            *reinterpret_cast<uint4*>(tile.at(threadIdx.x / 2, threadIdx.x % 2 * PACK + chunk * CHUNK)) =
                make_uint4(pack_bf16(values[0], values[1]), pack_bf16(values[2], values[3]),
                           pack_bf16(values[4], values[5]), pack_bf16(values[6], values[7]));
        });
        pack.fetch(args.layout, narrow_rows[threadIdx.x / 2], pack_index(step + 1));
    };

    Sums sums = {};
    copy(0);
    if (NARROW) pack.fetch(args.layout, narrow_rows[threadIdx.x / 2], pack_index(0));
    // Each turn prepares the stage after the one that it multiplies, and the first multiplies none.
    for (unsigned next = 0; next <= steps; next++) {
        if (next > 0) {
            wait_copies<STAGES - 2>();
            __syncthreads();  // The stage to multiply is here, and no warp still reads the one before it.
        }
        copy(next + 1);
        unpack(next);
        if (next == 0) continue;
        const Tile<BLOCK_K> stage = stages.from_row((next - 1) % STAGES * STAGE_ROWS);
        switch (bands) {
        case 1: multiply_stage<1>(sums, stage); break;
        case 2: multiply_stage<2>(sums, stage); break;
        case 3: multiply_stage<3>(sums, stage); break;
        default: multiply_stage<BANDS>(sums, stage);
        }
    }
    if (args.is_gated) {
        store_sums<true>(matmul, sums);
    } else {
        store_sums<false>(matmul, sums);
    }
}

KERNEL(matmul_tensor, MATMUL_THREADS, 2, MatmulArgs) {
    matmul_on_tensor_cores<false>(args);
}

KERNEL(matmul_tensor_narrow, MATMUL_THREADS, 2, MatmulArgs) {
    matmul_on_tensor_cores<true>(args);
}
