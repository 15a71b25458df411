// x · weightsᵀ, as a grouped matmul over all the experts in one launch, or for one matrix where cuBLAS cannot
// be used. The weights are in bf16 or narrow. blockIdx.x selects BLOCK_M rows or a split of the depth, and
// blockIdx.y BLOCK_N rows of the weights. A row's result depends on no other row.
#pragma once

#include "fragments.cuh"
#include "narrow.cuh"
#include "rowwise.cuh"

constexpr unsigned BLOCK_M = 128;
constexpr unsigned BLOCK_N = 128;

// Up to BLOCK_M consecutive entries of the order, all of one expert.
struct ExpertBlock {
    unsigned expert, first, count;
};

// Where the results go. Only f32 results are scaled, or added to what is there.
struct Output {
    void* values;
    unsigned stride, is_bf16;
    float factor;
    unsigned accumulates;

    __device__ __forceinline__ void store(u64 row, unsigned column, float sum) const {
        if (is_bf16) {
            static_cast<bf16*>(values)[row * stride + column] = f32_to_bf16(sum);
        } else {
            float& place = static_cast<float*>(values)[row * stride + column];
            place = fmaf(factor, sum, accumulates ? place : 0);
        }
    }

    // Stores two neighbours at once, from an aligned place on.
    __device__ __forceinline__ void store_pair(u64 row, unsigned column, float first, float second) const {
        if (is_bf16) {
            static_cast<unsigned*>(values)[(row * stride + column) / 2] = pack_bf16(first, second);
        } else {
            float2& place = static_cast<float2*>(values)[(row * stride + column) / 2];
            const float2 kept = accumulates ? place : make_float2(0, 0);
            place = make_float2(fmaf(factor, first, kept.x), fmaf(factor, second, kept.y));
        }
    }
};

struct MatmulArgs {
    const bf16* x;
    // Either one matrix serves all rows, or the experts' are in a table, with the expert blocks.
    const void* matrix;
    const void* const* matrices;
    const ExpertBlock* expert_blocks;
    // The order lists the output's rows, sorted by expert. Row r of the output reads row r / fan_out of x.
    const unsigned* order;
    // The biases are null, or have a row for each expert.
    const float* biases;
    Output output;
    Layout layout;
    unsigned rows, fan_out, depth, outputs;
    // Unless this is 0, all rows are in one block, and each split takes this many steps of the depth and has
    // its own rows of the output.
    unsigned split_steps;
    unsigned has_aligned_pairs;
    // A gated matrix has `outputs` rows of the gate and then as many of the up projection.
    unsigned is_gated;
    // Without a gate, this is applied only if it is RELU_SQUARED.
    Activation activation;
};

struct Matmul {
    const MatmulArgs& args;
    const ExpertBlock block;

    __device__ __forceinline__ static ExpertBlock own_block(const MatmulArgs& args) {
        const unsigned first = args.split_steps ? 0 : blockIdx.x * BLOCK_M;
        return args.expert_blocks ? args.expert_blocks[blockIdx.x]
                                  : ExpertBlock{0, first, min(args.rows - first, BLOCK_M)};
    }

    __device__ __forceinline__ explicit Matmul(const MatmulArgs& args) : args(args), block(own_block(args)) {}

    template <class T> __device__ __forceinline__ const T* matrix() const {
        return static_cast<const T*>(args.matrices ? args.matrices[block.expert] : args.matrix);
    }

    __device__ __forceinline__ unsigned out_row(unsigned index) const {
        return args.expert_blocks ? args.order[block.first + index] : block.first + index;
    }

    // Past the end, both give the last row again, whose results are then not stored.
    __device__ __forceinline__ unsigned x_row(unsigned index) const {
        return out_row(min(index, block.count - 1)) / args.fan_out;
    }

    __device__ __forceinline__ unsigned weight_row(unsigned output, unsigned half) const {
        return half * args.outputs + min(output, args.outputs - 1);
    }

    __device__ __forceinline__ float bias(unsigned output, unsigned half) const {
        const unsigned first = block.expert * args.outputs << args.is_gated;
        return args.biases ? args.biases[first + weight_row(output, half)] : 0;
    }

    __device__ __forceinline__ float ungated(float sum) const {
        return args.activation == RELU_SQUARED ? relu(sum) * sum : sum;
    }
};

// A thread takes one output, four rows at a time.
KERNEL(matmul_plain, BLOCK_N, 1, MatmulArgs) {
    constexpr unsigned ROWS = 4;
    const Matmul matmul(args);
    const unsigned output = blockIdx.y * BLOCK_N + threadIdx.x;
    if (output >= args.outputs) return;
    for (unsigned first = 0; first < matmul.block.count; first += ROWS) {
        float results[ROWS] = {};
        for (unsigned half = 0; half <= args.is_gated; half++) {
            const u64 weight_row = matmul.weight_row(output, half);
            float sums[ROWS] = {};
            // A pack's chunks are kept here, so that the loop over the rows is compiled once for all formats.
            unsigned pairs[PACK / 2];
            for (unsigned depth = 0; depth < args.depth; depth += PACK) {
                const auto keep = [&](unsigned chunk, const float(&weights)[CHUNK]) {
#pragma unroll
                    for (unsigned i = 0; i < CHUNK; i += 2) {
                        pairs[(chunk * CHUNK + i) / 2] = f32_to_bf16(weights[i]) | unsigned(f32_to_bf16(weights[i + 1])) << 16;
                    }
                };
                if (args.layout.row_words) {
                    read_pack(args.layout, matmul.matrix<unsigned>() + weight_row * args.layout.row_words, depth / PACK, keep);
                }
#pragma unroll
                for (unsigned chunk = 0; chunk < PACK / CHUNK; chunk++) {
                    const unsigned column = depth + chunk * CHUNK;
                    if (column >= args.depth) break;
                    float weights[CHUNK], x[CHUNK];
                    if (args.layout.row_words) {
#pragma unroll
                        for (unsigned i = 0; i < CHUNK; i++) weights[i] = bf16_to_f32(bf16(pairs[(chunk * CHUNK + i) / 2] >> i % 2 * 16));
                    } else {
                        load_chunk(weights, matmul.matrix<bf16>() + weight_row * args.depth + column);
                    }
#pragma unroll
                    for (unsigned row = 0; row < ROWS; row++) {
                        load_chunk(x, args.x + u64(matmul.x_row(first + row)) * args.depth + column);
#pragma unroll
                        for (unsigned i = 0; i < CHUNK; i++) sums[row] = fmaf(x[i], weights[i], sums[row]);
                    }
                }
            }
#pragma unroll
            for (unsigned row = 0; row < ROWS; row++) {
                const float sum = sums[row] + matmul.bias(output, half);
                results[row] = half == 0 ? matmul.ungated(sum) : act_and_mul(args.activation, results[row], sum);
            }
        }
#pragma unroll
        for (unsigned row = 0; row < ROWS; row++) {
            if (first + row < matmul.block.count) args.output.store(matmul.out_row(first + row), output, results[row]);
        }
    }
}

struct HeadBlocksArgs {
    const bf16* weights;
    const void** matrices;
    unsigned* order;
    ExpertBlock* expert_blocks;
    unsigned rows, head_weights;
};

// Plans a matmul by head as a grouped one, in which each head of each row is a row, and the head is its expert.
// blockIdx.x selects BLOCK_M rows, and blockIdx.y the head.
KERNEL(plan_head_blocks, BLOCK_M, 1, HeadBlocksArgs) {
    const unsigned head = blockIdx.y, first = blockIdx.x * BLOCK_M, row = first + threadIdx.x;
    if (row < args.rows) args.order[head * args.rows + row] = row * gridDim.y + head;
    if (row == 0) args.matrices[head] = args.weights + u64(head) * args.head_weights;
    if (row == first) {
        args.expert_blocks[head * gridDim.x + blockIdx.x] =
            ExpertBlock{head, head * args.rows + first, min(args.rows - first, BLOCK_M)};
    }
}
