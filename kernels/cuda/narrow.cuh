// Reads narrow weights, whose rows src/narrow/layout.rs describes. A thread takes a pack of 32 codes. Fetching
// it only loads, so that a matmul can do so a step before it unpacks.
#pragma once

#include "common.cuh"

constexpr unsigned PACK = 32;
// A pack has two runs, each under one scale.
constexpr unsigned RUN = 16;

enum Code : unsigned { INT2, INT3, INT4, INT5, INT6, INT8, FP4, FP8 };
enum Number : unsigned { F32, F16, BF16, I8, E4M3, E8M0 };
enum Offset : unsigned { SYMMETRIC, ZERO_POINT, MINIMUM };

struct Layout {
    // The row's length is 0 for bf16. The other places are the first words of its sections.
    unsigned row_words, scales, offsets, units;
    Code code;
    Number scale;
    Offset offset;
    unsigned bits, scale_bytes, offset_bytes, units_per_block;
    // 2^31 over the runs in a group, and in a block.
    unsigned group_reciprocal, block_reciprocal;
    // The code that stands for zero if there is no offset.
    float middle;
};

// Divides by multiplying, which is exact for the 2^14 runs that a row may have.
__device__ __forceinline__ unsigned divided(unsigned run, unsigned reciprocal) {
    return unsigned(u64(2 * run + 1) * reciprocal >> 32);
}

// Converts the sign, exponent and mantissa at the top of `bits`. The multiplication corrects the exponent's
// bias, for subnormal numbers too.
template <unsigned EXPONENT, unsigned MANTISSA> __device__ __forceinline__ float small_float(unsigned bits) {
    constexpr unsigned MASK = 0x80000000u | ((1u << (EXPONENT + MANTISSA)) - 1) << (23 - MANTISSA);
    constexpr unsigned BIAS = (1u << (EXPONENT - 1)) - 1;
    return __uint_as_float(unsigned(int(bits) >> (8 - EXPONENT)) & MASK) * __uint_as_float((254 - BIAS) << 23);
}

// The value of the number in the low bits.
__device__ __forceinline__ float number_value(Number number, unsigned bits) {
    const float not_finite = __uint_as_float(0x7fc00000u);
    switch (number) {
    case F32: return __uint_as_float(bits);
    case F16: return (bits & 0x7c00) == 0x7c00 ? not_finite : small_float<5, 10>(bits << 16);
    case BF16: return __uint_as_float(bits << 16);
    case I8: return float(static_cast<signed char>(bits));
    case E4M3: return (bits & 0x7f) == 0x7f ? not_finite : small_float<4, 3>(bits << 24);
    default: return __uint_as_float(max((bits & 0xff) << 23, 1u << 22));
    }
}

struct Pack {
    unsigned words[8];
    // The words that have each run's scale, offset and their units.
    unsigned scales[2], offsets[2], units[2];

    __device__ __forceinline__ void fetch(const Layout& layout, const unsigned* row, unsigned index) {
        const unsigned* codes = row + index * layout.bits;
        if (layout.bits % 4 == 0) {
#pragma unroll
            for (unsigned i = 0; i < 8; i += 4) {
                if (i >= layout.bits) continue;
                const uint4 four = *reinterpret_cast<const uint4*>(codes + i);
                words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
            }
        } else {
#pragma unroll
            for (unsigned i = 0; i < 6; i++) {
                if (i < layout.bits) words[i] = codes[i];
            }
        }
#pragma unroll
        for (unsigned run = 0; run < 2; run++) {
            const unsigned group = divided(2 * index + run, layout.group_reciprocal);
            scales[run] = row[layout.scales + group * layout.scale_bytes / 4];
            if (layout.offset != SYMMETRIC) offsets[run] = row[layout.offsets + group * layout.offset_bytes / 4];
        }
        // A block is whole packs.
        const unsigned* own = row + layout.units + divided(2 * index, layout.block_reciprocal) * layout.units_per_block;
#pragma unroll
        for (unsigned i = 0; i < 2; i++) units[i] = i < layout.units_per_block ? own[i] : __float_as_uint(1.0f);
    }

    // The codes of four consecutive inputs, a byte each.
    template <unsigned LOW, unsigned HIGH> __device__ __forceinline__ unsigned quad(unsigned index) const {
        const unsigned low = words[index * LOW / 8] >> (index * LOW % 8) & 0x01010101u * ((1u << LOW) - 1);
        if (HIGH == 0) return low;
        const unsigned high = words[(LOW + index * HIGH / 8) % 8] >> (index * HIGH % 8);
        return low | (high & 0x01010101u * ((1u << HIGH) - 1)) << LOW;
    }

    template <Code CODE, unsigned LOW, unsigned HIGH, class Take>
    __device__ __forceinline__ void unpack_as(const float (&scale)[2], const float (&offset)[2], Take take) const {
#pragma unroll
        for (unsigned chunk = 0; chunk < PACK / CHUNK; chunk++) {
            float values[CHUNK];
#pragma unroll
            for (unsigned i = 0; i < CHUNK; i++) {
                const unsigned codes = quad<LOW, HIGH>(2 * chunk + i / 4), byte = i % 4;
                // A byte in the mantissa of 2^23 is converted by a subtraction, which is several times as fast.
                const float value = CODE == FP4   ? small_float<2, 1>(codes << (28 - 8 * byte))
                                    : CODE == FP8 ? small_float<4, 3>(codes << (24 - 8 * byte))
                                                  : __uint_as_float(__byte_perm(codes, 0x4b000000u, 0x7440 + byte)) - 0x1p23f;
                values[i] = fmaf(value, scale[chunk * CHUNK / RUN], offset[chunk * CHUNK / RUN]);
            }
            take(chunk, values);
        }
    }

    // Gives `take` the number of each chunk of the pack that was fetched, and its weights.
    template <class Take> __device__ __forceinline__ void unpack(const Layout& layout, unsigned index, Take take) const {
        float scale[2], offset[2];
#pragma unroll
        for (unsigned run = 0; run < 2; run++) {
            const unsigned group = divided(2 * index + run, layout.group_reciprocal);
            const unsigned of_offset = offsets[run] >> (group * layout.offset_bytes % 4 * 8);
            scale[run] = number_value(layout.scale, scales[run] >> (group * layout.scale_bytes % 4 * 8)) *
                         __uint_as_float(units[0]);
            offset[run] = layout.offset == MINIMUM      ? number_value(layout.scale, of_offset) * __uint_as_float(units[1])
                          : layout.offset == ZERO_POINT ? -float(of_offset & 0xff) * scale[run]
                                                        : -layout.middle * scale[run];
        }
        switch (layout.code) {
        case INT2: return unpack_as<INT2, 2, 0>(scale, offset, take);
        case INT3: return unpack_as<INT3, 2, 1>(scale, offset, take);
        case INT4: return unpack_as<INT4, 4, 0>(scale, offset, take);
        case INT5: return unpack_as<INT5, 4, 1>(scale, offset, take);
        case INT6: return unpack_as<INT6, 4, 2>(scale, offset, take);
        case INT8: return unpack_as<INT8, 8, 0>(scale, offset, take);
        case FP4: return unpack_as<FP4, 4, 0>(scale, offset, take);
        default: return unpack_as<FP8, 8, 0>(scale, offset, take);
        }
    }
};

// Gives `take` each chunk of one pack of a row.
template <class Take>
__device__ __forceinline__ void read_pack(const Layout& layout, const unsigned* row, unsigned index, Take take) {
    Pack pack{};
    pack.fetch(layout, row, index);
    pack.unpack(layout, index, take);
}
