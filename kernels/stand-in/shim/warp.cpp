// The instructions that a warp executes together, after the PTX manual.
#include "block.h"
#include "text.h"

namespace stand_in {
namespace {

using Floats = float __attribute__((vector_size(32)));
using Words = unsigned __attribute__((vector_size(32)));

void exchange(Warp& warp, unsigned lanes) {
    for (unsigned left = lanes; left; left &= left - 1) {
        const Thread& thread = warp.lanes[__builtin_ctz(left)];
        unsigned source = thread.shuffle.source;
        if (!(lanes >> source & 1))
            fault(Fault::IllegalInstruction, text("the shuffle at %s reads lane %u, which takes no part",
                                                  describe(thread.site).c_str(), source));
        *thread.shuffle.result = warp.lanes[source].shuffle.value;
    }
}

// mma.m16n8k16. Lane 4g + t holds pairs of neighbours, the first in a register's low half:
//   a[r]: row g + 8 (r % 2) of A, columns 2t + 8 (r / 2) and the next
//   b[r]: column g of B, rows 2t + 8r and the next
//   d[2r], d[2r + 1]: row g + 8r of D, columns 2t and the next
void multiply(Warp& warp, unsigned) {
    // A vector is one column of half of A, or of D, so the loops run over g in parallel.
    Floats a[2][16];
    for (unsigned t = 0; t < 4; ++t) {
        for (unsigned r = 0; r < 4; ++r) {
            auto at = [&](unsigned g) { return warp.lanes[4 * g + t].product.a[r]; };
            Words pairs{at(0), at(1), at(2), at(3), at(4), at(5), at(6), at(7)};
            a[r % 2][2 * t + 8 * (r / 2)] = Floats(pairs << 16);
            a[r % 2][2 * t + 8 * (r / 2) + 1] = Floats(pairs & 0xffff0000);
        }
    }
    float b[8][16];
    for (unsigned lane = 0; lane < WARP_LANES; ++lane) {
        for (unsigned r = 0; r < 2; ++r) {
            unsigned pair = warp.lanes[lane].product.b[r];
            b[lane / 4][lane % 4 * 2 + 8 * r] = from_bf16(pair);
            b[lane / 4][lane % 4 * 2 + 8 * r + 1] = from_bf16(pair >> 16);
        }
    }
    for (unsigned t = 0; t < 4; ++t) {
        Floats sums[4] = {};
        for (unsigned k = 0; k < 16; ++k)
            for (unsigned i = 0; i < 4; ++i) sums[i] += a[i / 2][k] * b[2 * t + i % 2][k];
        for (unsigned g = 0; g < 8; ++g)
            for (unsigned i = 0; i < 4; ++i) warp.lanes[4 * g + t].product.d[i] += sums[i][g];
    }
}

// ldmatrix.m8n8.x4. Lane 8m + i gives the address of row i of matrix m. Register m of lane 4g + t
// receives columns 2t and 2t + 1 of row g of that matrix or, with .trans, of its transpose.
template <bool TRANSPOSED> void distribute(Warp& warp, unsigned) {
    uint16_t rows[WARP_LANES][8];
    for (unsigned lane = 0; lane < WARP_LANES; ++lane) memcpy(rows[lane], warp.lanes[lane].load.row, 16);
    for (unsigned lane = 0; lane < WARP_LANES; ++lane) {
        unsigned g = lane / 4, t = lane % 4;
        for (unsigned m = 0; m < 4; ++m) {
            auto at = [&](unsigned j) -> unsigned {
                return TRANSPOSED ? rows[8 * m + j][g] : rows[8 * m + g][j];
            };
            warp.lanes[lane].load.registers[m] = at(2 * t) | at(2 * t + 1) << 16;
        }
    }
}

constexpr WarpOperation BARRIER{"__syncwarp", false, [](Warp&, unsigned) {}};
constexpr WarpOperation SHUFFLES[]{{"shfl.idx", false, exchange},
                                   {"shfl.bfly", false, exchange},
                                   {"shfl.up", false, exchange},
                                   {"shfl.down", false, exchange}};
constexpr WarpOperation MULTIPLY{"mma", true, multiply};
constexpr WarpOperation LOAD{"ldmatrix", true, distribute<false>};
constexpr WarpOperation LOAD_TRANSPOSED{"ldmatrix.trans", true, distribute<true>};

/// A lane whose source is out of range keeps its own value.
unsigned source_lane(Shuffle mode, unsigned lane, unsigned operand, unsigned width) {
    unsigned first = lane & ~(width - 1), end = first + width;
    switch (mode) {
        case Shuffle::Index: return first + (operand & (width - 1));
        case Shuffle::Xor: return (lane ^ operand) < end ? lane ^ operand : lane;
        case Shuffle::Up: return lane >= first + operand ? lane - operand : lane;
        case Shuffle::Down: return lane + operand < end ? lane + operand : lane;
    }
    __builtin_unreachable();
}

}  // namespace

void warp_barrier(unsigned mask, Site site) { join_warp(BARRIER, mask, site); }

uint64_t shuffle(Shuffle mode, unsigned mask, uint64_t value, unsigned operand, unsigned width, Site site) {
    if (width > WARP_LANES || __builtin_popcount(width) != 1)
        fault(Fault::IllegalInstruction, text("a shuffle of width %u at %s", width, describe(site).c_str()));
    uint64_t result;
    unsigned source = source_lane(mode, running->rank % WARP_LANES, operand % WARP_LANES, width);
    running->shuffle = {value, &result, source};
    join_warp(SHUFFLES[int(mode)], mask, site);
    return result;
}

void multiply_matrices(float* d, const unsigned* a, unsigned b0, unsigned b1, Site site) {
    running->product = {d, a, {b0, b1}};
    join_warp(MULTIPLY, ALL_LANES, site);
}

void load_matrices(unsigned* registers, const void* row, bool transposed, Site site) {
    check_shared_chunk("ldmatrix", row, site);
    running->load = {registers, row};
    join_warp(transposed ? LOAD_TRANSPOSED : LOAD, ALL_LANES, site);
}

}  // namespace stand_in
