// The kernels around the matmuls of narrow weights. blockIdx.x is the row, and blockIdx.y a strip of it.
#pragma once

#include "moe.cuh"
#include "narrow.cuh"

constexpr unsigned PACK_THREADS = 64;

struct DequantizeArgs {
    const unsigned* matrix;
    // With tokens, their rows are looked up, scaled and written in f32. Without, every row is written in bf16.
    const unsigned* tokens;
    void* out;
    Layout layout;
    unsigned packs;
    float scale;
};

KERNEL(dequantize_rows, PACK_THREADS, 1, DequantizeArgs) {
    const unsigned pack = blockIdx.y * PACK_THREADS + threadIdx.x;
    if (pack >= args.packs) return;
    const u64 row = args.tokens ? args.tokens[blockIdx.x] : blockIdx.x;
    const u64 first = (u64(blockIdx.x) * args.packs + pack) * PACK;
    read_pack(args.layout, args.matrix + row * args.layout.row_words, pack, [&](unsigned chunk, float(&values)[CHUNK]) {
        if (!args.tokens) return store_chunk(static_cast<bf16*>(args.out) + first + chunk * CHUNK, values);
#pragma unroll
        for (unsigned i = 0; i < CHUNK; i++) static_cast<float*>(args.out)[first + chunk * CHUNK + i] = values[i] * args.scale;
    });
}

struct ReorderArgs {
    const bf16* x;
    // Either one order is given, or a table of the experts' with the assignments, each of which gets a row.
    // A null in the table leaves the row as it is.
    const unsigned* order;
    const unsigned* const* orders;
    const Assignment* assignments;
    bf16* out;
    unsigned fan_out, width;
};

// Puts an operand's columns in the order of a matrix's.
KERNEL(reorder_columns, ROW_THREADS, 1, ReorderArgs) {
    const unsigned column = strip_column();
    if (column >= args.width) return;
    const unsigned* order = args.orders ? args.orders[args.assignments[blockIdx.x].expert] : args.order;
    const bf16* row = args.x + u64(blockIdx.x / args.fan_out) * args.width;
    args.out[u64(blockIdx.x) * args.width + column] = row[order ? order[column] : column];
}

struct SumSplitsArgs {
    // The sums of each split of the depth, one matrix after the other.
    const float* partials;
    Output output;
    unsigned rows, outputs, splits;
};

KERNEL(sum_splits, ROW_THREADS, 1, SumSplitsArgs) {
    const unsigned column = strip_column();
    if (column >= args.outputs) return;
    float sum = 0;
    for (u64 split = 0; split < args.splits; split++) {
        sum += args.partials[(split * args.rows + blockIdx.x) * args.outputs + column];
    }
    args.output.store(blockIdx.x, column, sum);
}
