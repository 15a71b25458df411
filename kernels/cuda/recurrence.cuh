// A recurrent layer in three launches: the causal convolution, the rows' norms and gates, and the scan.
//
// A state slot holds [value column][key], and then the convolution's last inputs, the oldest first. A thread
// keeps to its own part of the state, and takes a chain's runs in order, so it reads back only what it wrote.
// The state stays in f32, so a row has the same bits however its sequence is chunked.
#pragma once

#include "common.cuh"

constexpr unsigned RECURRENCE_THREADS = 128;
constexpr unsigned CONV_KERNEL = 4;
// A lane of the scan holds the state of up to this many keys.
constexpr unsigned LANE_KEYS = 32;

enum Rule : unsigned { GATED_DELTA, MAMBA2 };

struct StateRun {
    unsigned first_row, end_row, from, to;
};

struct RecurrenceArgs {
    float *x, *states, *out;
    const float *conv_weights, *conv_biases, *decay_rates, *decay_biases, *skips;
    const StateRun* runs;
    // The index of each chain's first run, and then the number of runs.
    const unsigned* chains;
    unsigned key_heads, key_size, value_heads, value_size;
    Rule rule;

    __device__ __forceinline__ unsigned key_width() const { return key_heads * key_size; }
    __device__ __forceinline__ unsigned value_width() const { return value_heads * value_size; }
    __device__ __forceinline__ unsigned channels() const { return 2 * key_width() + value_width(); }

    __device__ __forceinline__ float* row(unsigned index) const {
        return x + u64(index) * (channels() + 2 * value_heads);
    }

    __device__ __forceinline__ float* slot(unsigned index) const {
        return states + u64(index) * (value_width() * key_size + (CONV_KERNEL - 1) * channels());
    }
};

// A thread takes one channel of one chain. It loads several rows before it stores any, so that they are in
// flight together.
KERNEL(causal_conv1d, RECURRENCE_THREADS, 1, RecurrenceArgs) {
    constexpr unsigned ROWS = 8;
    const unsigned channel = blockIdx.y * RECURRENCE_THREADS + threadIdx.x, channels = args.channels();
    if (channel >= channels) return;
    const unsigned kept = args.value_width() * args.key_size + channel;
    const float bias = args.conv_biases[channel];
    float conv_weights[CONV_KERNEL], seen[CONV_KERNEL];
#pragma unroll
    for (unsigned tap = 0; tap < CONV_KERNEL; tap++)
        conv_weights[tap] = args.conv_weights[tap * channels + channel];
    for (unsigned index = args.chains[blockIdx.x]; index < args.chains[blockIdx.x + 1]; index++) {
        const StateRun run = args.runs[index];
#pragma unroll
        for (unsigned tap = 0; tap < CONV_KERNEL - 1; tap++) {
            seen[tap] = run.from == NONE ? 0 : args.slot(run.from)[kept + tap * channels];
        }
        for (unsigned first = run.first_row; first < run.end_row; first += ROWS) {
            float inputs[ROWS];
#pragma unroll
            for (unsigned i = 0; i < ROWS; i++)
                inputs[i] = args.row(min(first + i, run.end_row - 1))[channel];
#pragma unroll
            for (unsigned i = 0; i < ROWS; i++) {
                if (first + i >= run.end_row) break;
                seen[CONV_KERNEL - 1] = inputs[i];
                float sum = bias;
#pragma unroll
                for (unsigned tap = 0; tap < CONV_KERNEL; tap++)
                    sum = fmaf(conv_weights[tap], seen[tap], sum);
#pragma unroll
                for (unsigned tap = 0; tap < CONV_KERNEL - 1; tap++) seen[tap] = seen[tap + 1];
                args.row(first + i)[channel] = sum * sigmoid(sum);
            }
        }
#pragma unroll
        for (unsigned tap = 0; tap < CONV_KERNEL - 1; tap++)
            args.slot(run.to)[kept + tap * channels] = seen[tap];
    }
}

// For the delta rule, a warp L2-normalises one query or key head of one row. The warp after the last head turns
// the logits into write strengths and decays.
KERNEL(recurrence_prepare, RECURRENCE_THREADS, 1, RecurrenceArgs) {
    const unsigned lane = threadIdx.x % WARP, head = blockIdx.y * (RECURRENCE_THREADS / WARP) + threadIdx.x / WARP;
    float* row = args.row(blockIdx.x);
    if (head < 2 * args.key_heads && args.rule == GATED_DELTA) {
        float *x = row + head * args.key_size, squares = 0;
        for (unsigned i = lane; i < args.key_size; i += WARP) squares += x[i] * x[i];
        const float factor =
            rsqrtf((warp_sum(squares) + 1e-6f) * (head < args.key_heads ? args.key_size : 1));
        for (unsigned i = lane; i < args.key_size; i += WARP) x[i] *= factor;
    } else if (head == 2 * args.key_heads) {
        float *strengths = row + args.channels(), *decays = strengths + args.value_heads;
        for (unsigned i = lane; i < args.value_heads; i += WARP) {
            const float logit = decays[i] + args.decay_biases[i];
            const float step = fmaxf(logit, 0) + log1pf(expf(-fabsf(logit)));
            strengths[i] = args.rule == MAMBA2 ? step : sigmoid(strengths[i]);
            decays[i] = expf(-args.decay_rates[i] * step);
        }
    }
}

__device__ __forceinline__ float dot(float4 a, float4 b) {
    return fmaf(a.x, b.x, a.y * b.y) + fmaf(a.z, b.z, a.w * b.w);
}

template <unsigned COLUMN_LANES> __device__ __forceinline__ float column_sum(float value) {
#pragma unroll
    for (unsigned distance = 1; distance < COLUMN_LANES; distance *= 2)
        value += __shfl_xor_sync(ALL_LANES, value, distance);
    return value;
}

// COLUMN_LANES lanes hold one value column of one chain's state in registers, through all the rows of a run. A
// warp's columns are all of one head.
template <Rule RULE, unsigned COLUMN_LANES> __device__ __forceinline__ void scan(const RecurrenceArgs& args) {
    constexpr unsigned QUADS = LANE_KEYS / 4;
    const unsigned part = threadIdx.x % COLUMN_LANES,
                   column = (blockIdx.y * RECURRENCE_THREADS + threadIdx.x) / COLUMN_LANES;
    if (column >= args.value_width()) return;
    const unsigned head = column / args.value_size, quads = args.key_size / COLUMN_LANES / 4;
    const unsigned first_key = head / (args.value_heads / args.key_heads) * args.key_size;
    const auto own = [&](float* keys) { return reinterpret_cast<float4*>(keys) + part; };
    const float4 zero = make_float4(0, 0, 0, 0);

    for (unsigned index = args.chains[blockIdx.x]; index < args.chains[blockIdx.x + 1]; index++) {
        const StateRun run = args.runs[index];
        float4 state[QUADS];
#pragma unroll
        for (unsigned i = 0; i < QUADS; i++) {
            state[i] = i < quads && run.from != NONE
                           ? own(args.slot(run.from) + column * args.key_size)[i * COLUMN_LANES]
                           : zero;
        }
        for (unsigned position = run.first_row; position < run.end_row; position++) {
            float* row = args.row(position);
            const float strength = row[args.channels() + head],
                        decay = row[args.channels() + args.value_heads + head];
            const float value = row[2 * args.key_width() + column];
            float4 keys[QUADS], queries[QUADS];
            float predicted = 0, output = 0;
#pragma unroll
            for (unsigned i = 0; i < QUADS; i++) {
                queries[i] = i < quads ? own(row + first_key)[i * COLUMN_LANES] : zero;
                keys[i] = i < quads ? own(row + args.key_width() + first_key)[i * COLUMN_LANES] : zero;
                if (RULE == GATED_DELTA) predicted += dot(state[i], keys[i]);
            }
            const float written =
                strength * (RULE == MAMBA2 ? value : value - decay * column_sum<COLUMN_LANES>(predicted));
#pragma unroll
            for (unsigned i = 0; i < QUADS; i++) {
                const float4 old = state[i], key = keys[i];
                state[i] = make_float4(
                    fmaf(old.x, decay, written * key.x), fmaf(old.y, decay, written * key.y),
                    fmaf(old.z, decay, written * key.z), fmaf(old.w, decay, written * key.w));
                output += dot(state[i], queries[i]);
            }
            output = column_sum<COLUMN_LANES>(output);
            if (RULE == MAMBA2) output = fmaf(args.skips[head], value, output);
            if (part == 0) args.out[u64(position) * args.value_width() + column] = output;
        }
#pragma unroll
        for (unsigned i = 0; i < QUADS; i++) {
            if (i < quads) own(args.slot(run.to) + column * args.key_size)[i * COLUMN_LANES] = state[i];
        }
    }
}

KERNEL(gated_delta_scan, RECURRENCE_THREADS, 3, RecurrenceArgs) {
    scan<GATED_DELTA, 4>(args);
}

KERNEL(mamba2_scan, RECURRENCE_THREADS, 3, RecurrenceArgs) {
    scan<MAMBA2, 8>(args);
}
