// Tiles in shared memory, and the fragments that the matrix instruction takes from them.
//
// In a 16x8 result, lane l holds rows l / 4 and l / 4 + 8, each at columns 2 (l % 4) and the next.
#pragma once

#include "common.cuh"

__device__ __forceinline__ uint4 packed_chunk(const float* values) {
    const float4 low = reinterpret_cast<const float4*>(values)[0], high = reinterpret_cast<const float4*>(values)[1];
    return make_uint4(pack_bf16(low.x, low.y), pack_bf16(low.z, low.w), pack_bf16(high.x, high.y),
                      pack_bf16(high.z, high.w));
}

template <unsigned WIDTH> struct Tile {
    bf16* values;

    // A row's chunks are swizzled, so that the eight rows of a matrix lie in different banks. Padding would
    // do that too, but two blocks would then not fit a multiprocessor with 100 KiB.
    __device__ __forceinline__ bf16* at(unsigned row, unsigned column) const {
        const unsigned swizzle = WIDTH >= 64 ? row % 8 : row % 8 / 2;
        return values + row * WIDTH + column / 64 * 64 + (column % 64 ^ swizzle * CHUNK);
    }

    // The row must be a multiple of eight.
    __device__ __forceinline__ Tile from_row(unsigned row) const { return Tile{values + row * WIDTH}; }

    // Loads the left operand: 16 rows, 16 deep.
    __device__ __forceinline__ void load_left(unsigned (&a)[4], unsigned row, unsigned depth) const {
        const unsigned lane = threadIdx.x % WARP;
        load_matrices(a, at(row + lane % 16, depth + lane / 16 * 8));
    }

    // Loads two right operands, from a tile with a row for each of their 16 columns.
    __device__ __forceinline__ void load_right(unsigned (&b)[4], unsigned column, unsigned depth) const {
        const unsigned lane = threadIdx.x % WARP;
        load_matrices(b, at(column + lane % 8 + lane / 16 * 8, depth + lane / 8 % 2 * 8));
    }

    // Loads two right operands, from a tile with a row for each step of depth.
    __device__ __forceinline__ void load_right_by_depth(unsigned (&b)[4], unsigned column,
                                                        unsigned depth) const {
        const unsigned lane = threadIdx.x % WARP;
        load_matrices_transposed(b, at(depth + lane % 16, column + lane / 16 * 8));
    }
};

// Rounds `count` vectors of `size` floats into the first of a tile's `rows` rows, and fills the rest with zeros.
template <unsigned WIDTH>
__device__ __forceinline__ void stage_vectors(const Tile<WIDTH>& tile, unsigned rows, const float* vectors,
                                              unsigned count, unsigned size) {
    for (unsigned chunk = threadIdx.x; chunk < rows * WIDTH / CHUNK; chunk += blockDim.x) {
        const unsigned row = chunk / (WIDTH / CHUNK), column = chunk % (WIDTH / CHUNK) * CHUNK;
        *reinterpret_cast<uint4*>(tile.at(row, column)) =
            row < count && column < size ? packed_chunk(vectors + row * size + column) : make_uint4(0, 0, 0, 0);
    }
}

// These reduce over the four lanes that hold one row of a result.
__device__ __forceinline__ float row_max(float value) {
    value = fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 1));
    return fmaxf(value, __shfl_xor_sync(ALL_LANES, value, 2));
}

__device__ __forceinline__ float row_sum(float value) {
    value += __shfl_xor_sync(ALL_LANES, value, 1);
    return value + __shfl_xor_sync(ALL_LANES, value, 2);
}
