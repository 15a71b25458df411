// Operations on each row alone. blockIdx.x is the row; blockIdx.y, where used, a strip of its columns.
#pragma once

#include "common.cuh"

constexpr unsigned ROW_THREADS = 256;

__device__ __forceinline__ unsigned strip_column() {
    return blockIdx.y * ROW_THREADS + threadIdx.x;
}

struct EmbedArgs {
    const bf16* table;
    const unsigned* tokens;
    float* out;
    unsigned stride, width;
    float scale;
};

KERNEL(embed, ROW_THREADS, 1, EmbedArgs) {
    const unsigned column = strip_column();
    if (column >= args.width) return;
    const float value = bf16_to_f32(args.table[u64(args.tokens[blockIdx.x]) * args.stride + column]);
    args.out[u64(blockIdx.x) * args.width + column] = value * args.scale;
}

struct SelectArgs {
    const float* x;
    const unsigned* indices;
    float* out;
    unsigned width;
};

KERNEL(select_rows, ROW_THREADS, 1, SelectArgs) {
    const unsigned column = strip_column();
    if (column >= args.width) return;
    args.out[u64(blockIdx.x) * args.width + column] =
        args.x[u64(args.indices[blockIdx.x]) * args.width + column];
}

struct BiasArgs {
    float* x;
    const float* bias;
    unsigned width;
};

KERNEL(bias_rows, ROW_THREADS, 1, BiasArgs) {
    const unsigned column = strip_column();
    if (column < args.width) args.x[u64(blockIdx.x) * args.width + column] += args.bias[column];
}

struct ScaleArgs {
    float* x;
    unsigned width;
    float factor;
    // A value of zero turns this off.
    float cap;
};

KERNEL(scale_rows, ROW_THREADS, 1, ScaleArgs) {
    const unsigned column = strip_column();
    if (column >= args.width) return;
    float& x = args.x[u64(blockIdx.x) * args.width + column];
    const float scaled = x * args.factor;
    x = args.cap > 0 ? args.cap * tanhf(scaled / args.cap) : scaled;
}

// With a branch y: x = (keep · x + factor · branch_norm(y)) · scale. With an out: out = next_norm(x).
// A block takes one run of `width` columns, and y may be x. Their runs start `stride` columns apart.
struct ResidualArgs {
    float* x;
    const float* y;
    bf16* out;
    Norm branch_norm, next_norm;
    unsigned width, stride, out_stride;
    float keep, factor, scale;
};

// A thread takes this many columns at a time, with no branch or store between their loads, so that they are
// in flight together. Past the end it takes its first column again.
constexpr unsigned AT_ONCE = 8;

__device__ __forceinline__ unsigned own_column(unsigned first, unsigned i, unsigned width) {
    return first + i * ROW_THREADS < width ? first + i * ROW_THREADS : first;
}

template <class Term>
__device__ __forceinline__ float block_sum(const float* run, unsigned width, Term term) {
    __shared__ float by_warp[ROW_THREADS / WARP];
    float sum = 0;
    for (unsigned first = threadIdx.x; first < width; first += AT_ONCE * ROW_THREADS) {
#pragma unroll
        for (unsigned i = 0; i < AT_ONCE; i++) {
            const float value = term(run[own_column(first, i, width)]);
            sum += first + i * ROW_THREADS < width ? value : 0;
        }
    }
    share_by_warp(by_warp, warp_sum(sum));
    sum = 0;
#pragma unroll
    for (unsigned warp = 0; warp < ROW_THREADS / WARP; warp++) sum += by_warp[warp];
    return sum;
}

// Gives the normalised values of a run. All threads of the block must construct it together.
struct Normed {
    const float *run, *weight;
    float mean = 0, inverse = 1;

    __device__ __forceinline__ Normed(const float* run, unsigned width, const Norm& norm)
        : run(run), weight(norm.weight) {
        if (!weight) return;
        if (norm.subtract_mean)
            mean = block_sum(run, width, [](float value) { return value; }) / float(width);
        const float squares =
            block_sum(run, width, [&](float value) { return (value - mean) * (value - mean); });
        inverse = inverse_rms(squares, width, norm.epsilon);
    }

    __device__ __forceinline__ float operator[](unsigned i) const {
        return weight ? (run[i] - mean) * inverse * weight[i] : run[i];
    }
};

template <class T, class Value>
__device__ __forceinline__ void fill_row(T* row, unsigned width, Value value) {
    for (unsigned first = threadIdx.x; first < width; first += AT_ONCE * ROW_THREADS) {
        T values[AT_ONCE];
#pragma unroll
        for (unsigned i = 0; i < AT_ONCE; i++) values[i] = value(own_column(first, i, width));
#pragma unroll
        for (unsigned i = 0; i < AT_ONCE; i++) row[own_column(first, i, width)] = values[i];
    }
}

// A thread reads back only the columns that it wrote.
KERNEL(fused_add_rms_norm, ROW_THREADS, 1, ResidualArgs) {
    const unsigned width = args.width;
    float* x = args.x + u64(blockIdx.x) * args.stride;
    if (args.y) {
        const Normed branch(args.y + u64(blockIdx.x) * args.stride, width, args.branch_norm);
        fill_row(x, width,
                 [&](unsigned i) { return fmaf(args.factor, branch[i], args.keep * x[i]) * args.scale; });
    }
    if (args.out) {
        const Normed next(x, width, args.next_norm);
        bf16* out = args.out + u64(blockIdx.x) * args.out_stride;
        fill_row(out, width, [&](unsigned i) { return f32_to_bf16(next[i]); });
        if (width + threadIdx.x < args.out_stride) out[width + threadIdx.x] = 0;
    }
}

// out = norm(x · silu(gate)). A block takes one run of `width` columns, and each of a row's runs has its own weights.
struct GatedNormArgs {
    float* x;
    const float* gate;
    bf16* out;
    Norm norm;
    unsigned width, runs;
};

KERNEL(gated_rms_norm, ROW_THREADS, 1, GatedNormArgs) {
    const u64 first = u64(blockIdx.x) * args.width;
    float* x = args.x + first;
    const float* gate = args.gate + first;
    fill_row(x, args.width, [&](unsigned i) { return x[i] * gate[i] * sigmoid(gate[i]); });
    const Normed normed(x, args.width, Norm{args.norm.weight + blockIdx.x % args.runs * args.width, args.norm.epsilon, 0});
    fill_row(args.out + first, args.width, [&](unsigned i) { return f32_to_bf16(normed[i]); });
}

enum Activation : unsigned { SILU, GELU_TANH, SWIGLU_OAI, RELU_SQUARED };

// A comparison, unlike fmaxf, lets a NaN through.
__device__ __forceinline__ float relu(float x) {
    return x < 0 ? 0 : x;
}

__device__ __forceinline__ float act_and_mul(Activation activation, float x, float up) {
    if (activation == RELU_SQUARED) return relu(x) * up;
    if (activation == SWIGLU_OAI) {
        // Comparisons, unlike fminf, let a NaN through.
        x = x > 7 ? 7 : x;
        return x * sigmoid(1.702f * x) * ((up > 7 ? 7 : up < -7 ? -7 : up) + 1);
    }
    // tanh(z) = 2 · sigmoid(2z) - 1, so both are x times a sigmoid.
    const float inner = activation == SILU ? x : 1.5957691216f * x * fmaf(0.044715f * x, x, 1);
    return x / (1 + expf(-inner)) * up;
}

// A row of gate_up holds `stride` gates and then as many values.
struct ActAndMulHalvesArgs {
    const bf16* gate_up;
    bf16* out;
    unsigned stride;
    Activation activation;
};

KERNEL(act_and_mul_halves, ROW_THREADS, 1, ActAndMulHalvesArgs) {
    const unsigned column = strip_column() * CHUNK;
    if (column >= args.stride) return;
    const bf16* row = args.gate_up + u64(blockIdx.x) * 2 * args.stride;
    float gate[CHUNK], up[CHUNK];
    load_chunk(gate, row + column);
    load_chunk(up, row + args.stride + column);
#pragma unroll
    for (unsigned i = 0; i < CHUNK; i++) up[i] = act_and_mul(args.activation, gate[i], up[i]);
    store_chunk(args.out + u64(blockIdx.x) * args.stride + column, up);
}

struct ActAndMulRowsArgs {
    const float* gate;
    const float* up;
    bf16* out;
    unsigned width, up_width, up_start, out_stride;
    Activation activation;
};

KERNEL(act_and_mul_rows, ROW_THREADS, 1, ActAndMulRowsArgs) {
    const u64 row = blockIdx.x;
    const unsigned column = strip_column();
    if (column >= args.out_stride) return;
    float value = 0;
    if (column < args.width) {
        value = act_and_mul(args.activation, args.gate[row * args.width + column],
                            args.up[row * args.up_width + args.up_start + column]);
    }
    args.out[row * args.out_stride + column] = f32_to_bf16(value);
}

// A row has a gate for each column, or one for all.
struct SigmoidGateArgs {
    bf16* x;
    const float* gates;
    unsigned width, stride, gates_width;
};

KERNEL(sigmoid_gate_rows, ROW_THREADS, 1, SigmoidGateArgs) {
    const u64 row = blockIdx.x;
    const unsigned column = strip_column();
    if (column >= args.width) return;
    bf16& x = args.x[row * args.stride + column];
    x = f32_to_bf16(bf16_to_f32(x) * sigmoid(args.gates[row * args.gates_width + column % args.gates_width]));
}
