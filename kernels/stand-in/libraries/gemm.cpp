#include "gemm.h"

#include <algorithm>
#include <cmath>

#include "launch.h"

namespace stand_in {
namespace {

constexpr int64_t WIDTH = 8, TILE_ROWS = 8;
using Floats = float __attribute__((vector_size(4 * WIDTH), aligned(4)));

template <class T> float widen(T element) {
    if constexpr (sizeof(T) == 2) return from_bf16(element);
    else return element;
}

template <class T> void gather(float* to, const T* from, int64_t step, int64_t count) {
    if (step == 1) std::transform(from, from + count, to, widen<T>);
    else for (int64_t index = 0; index < count; ++index) to[index] = widen(from[index * step]);
}

void gather(float* to, const Matrix& matrix, const char* from, int64_t step, int64_t count) {
    if (matrix.is_bf16) gather(to, reinterpret_cast<const uint16_t*>(from), step, count);
    else gather(to, reinterpret_cast<const float*>(from), step, count);
}

void store(const Product& product, int64_t row, int64_t column, float sum, Rounding rounding) {
    const Matrix& c = product.c;
    float value = product.alpha * sum;
    // With a beta of 0, C may hold anything.
    if (product.beta != 0) {
        float old;
        gather(&old, c, c.at(row, column), 0, 1);
        value = std::fma(product.beta, old, value);
    }
    uint32_t bits = c.is_bf16 ? to_bf16(value) : bit_cast<uint32_t>(value);
    if (rounding != Rounding::Steady && std::isnormal(value))
        bits ^= scrambled((rounding == Rounding::ByRowIndex ? column : product.n) * product.m + row) & 1;
    if (c.is_bf16) *reinterpret_cast<uint16_t*>(c.at(row, column)) = bits;
    else *reinterpret_cast<uint32_t*>(c.at(row, column)) = bits;
}

}  // namespace

void multiply(const Product& product, Rounding rounding) {
    auto [m, n, k, alpha, beta, a, b, c] = product;
    int64_t depth = (k + WIDTH - 1) / WIDTH * WIDTH;
    std::vector<float> rows(TILE_ROWS * depth), columns(n * depth);
    for (int64_t j = 0; j < n; ++j) gather(&columns[j * depth], b, b.at(0, j), b.row_step, k);
    for (int64_t first = 0; first < m; first += TILE_ROWS) {
        int64_t count = std::min(TILE_ROWS, m - first);
        for (int64_t i = 0; i < count; ++i) gather(&rows[i * depth], a, a.at(first + i, 0), a.column_step, k);
        for (int64_t j = 0; j < n; ++j) {
            Floats sums[TILE_ROWS] = {};
            for (int64_t inner = 0; inner < depth; inner += WIDTH) {
                Floats column = *reinterpret_cast<Floats*>(&columns[j * depth + inner]);
                for (int64_t i = 0; i < TILE_ROWS; ++i)
                    sums[i] += *reinterpret_cast<Floats*>(&rows[i * depth + inner]) * column;
            }
            for (int64_t i = 0; i < count; ++i) {
                Floats s = sums[i];
                float sum = ((s[0] + s[4]) + (s[1] + s[5])) + ((s[2] + s[6]) + (s[3] + s[7]));
                store(product, first + i, j, sum, rounding);
            }
        }
    }
}

}  // namespace stand_in
