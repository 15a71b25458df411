// What nvcc gives every source file. The build includes this ahead of the kernels.
#pragma once

#include <math.h>

#include <type_traits>
#include <utility>

#include "shim.h"

#ifndef __device__
#define __device__
#define __forceinline__ inline
#endif
#define __host__
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks run one at a time, so they can take turns with one variable.
#define __shared__ static

static const uint3& threadIdx = stand_in::position.thread;
static const uint3& blockIdx = stand_in::position.block;
static const uint3& blockDim = stand_in::position.block_size;
static const uint3& gridDim = stand_in::position.grid_size;

#define STAND_IN_VECTORS(name, T)                                    \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };               \
    struct alignas(4 * sizeof(T)) name##4 { T x, y, z, w; };         \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }       \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
STAND_IN_VECTORS(int, int)
STAND_IN_VECTORS(uint, unsigned)
STAND_IN_VECTORS(float, float)

inline void __syncthreads(stand_in::Site site = {}) { stand_in::block_barrier(false, site); }
inline int __syncthreads_or(int vote, stand_in::Site site = {}) {
    return stand_in::block_barrier(vote, site);
}
inline void __syncwarp(unsigned mask = stand_in::ALL_LANES, stand_in::Site site = {}) {
    stand_in::warp_barrier(mask, site);
}

#define STAND_IN_SHUFFLE(name, mode)                                                                   \
    template <class T> T name(unsigned mask, T value, int operand, int width = 32,                     \
                              stand_in::Site site = {}) {                                              \
        uint64_t bits = 0;                                                                             \
        static_assert(sizeof value <= sizeof bits);                                                    \
        memcpy(&bits, &value, sizeof value);                                                           \
        bits = stand_in::shuffle(stand_in::Shuffle::mode, mask, bits, operand, width, site);           \
        memcpy(&value, &bits, sizeof value);                                                           \
        return value;                                                                                  \
    }
STAND_IN_SHUFFLE(__shfl_sync, Index)
STAND_IN_SHUFFLE(__shfl_xor_sync, Xor)
STAND_IN_SHUFFLE(__shfl_up_sync, Up)
STAND_IN_SHUFFLE(__shfl_down_sync, Down)

// A thread is never interrupted, so a plain update is atomic.
template <class T> T atomicAdd(T* address, std::common_type_t<T> value) {
    return std::exchange(*address, *address + value);
}

// As in CUDA, mixed signedness compares unsigned, and a NaN loses to a number.
template <class A, class B, class T = decltype(A() + B())> T min(A a, B b) {
    if constexpr (std::is_floating_point_v<T>) return fmin(T(a), T(b));
    else return T(a) < T(b) ? T(a) : T(b);
}
template <class A, class B, class T = decltype(A() + B())> T max(A a, B b) {
    if constexpr (std::is_floating_point_v<T>) return fmax(T(a), T(b));
    else return T(a) > T(b) ? T(a) : T(b);
}

inline unsigned __float_as_uint(float value) { return stand_in::bit_cast<unsigned>(value); }
inline int __float_as_int(float value) { return stand_in::bit_cast<int>(value); }
inline float __uint_as_float(unsigned bits) { return stand_in::bit_cast<float>(bits); }
inline float __int_as_float(int bits) { return stand_in::bit_cast<float>(bits); }
// Each of the selector's low four nibbles picks one of the eight bytes of `low` and `high`.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const uint64_t bytes = uint64_t{high} << 32 | low;
    unsigned picked = 0;
    for (unsigned i = 0; i < 4; ++i) picked |= unsigned(bytes >> 8 * (selector >> 4 * i & 7) & 0xff) << 8 * i;
    return picked;
}
inline float rsqrtf(float value) { return 1 / sqrtf(value); }

namespace stand_in {

template <class... Parameters, size_t... INDEX>
void call(void (*kernel)(Parameters...), const void* const* arguments, std::index_sequence<INDEX...>) {
    kernel(*static_cast<const Parameters*>(arguments[INDEX])...);
}

template <class T> Parameter describe_parameter() {
    Parameter parameter{sizeof(T), 0};
    if constexpr (alignof(T) >= sizeof(uint64_t)) {
        alignas(T) uint64_t words[sizeof(T) / sizeof(uint64_t)];
        static_assert(sizeof words <= 64 * sizeof *words);
        memset(words, 0xff, sizeof words);
        __builtin_clear_padding(reinterpret_cast<T*>(words));
        for (size_t index = 0; index < sizeof words / sizeof *words; ++index)
            parameter.whole_words |= uint64_t{words[index] == ~uint64_t{}} << index;
    }
    return parameter;
}

template <auto KERNEL, class... Parameters>
Kernel describe(void (*)(Parameters...), const char* name, unsigned launch_bound) {
    auto run = [](const void* const* arguments) {
        call(KERNEL, arguments, std::index_sequence_for<Parameters...>());
    };
    return {name, launch_bound, run, sizeof...(Parameters), {describe_parameter<Parameters>()...}};
}

}  // namespace stand_in

#define STAND_IN_REGISTER(name, launch_bound) \
    static const bool name##_registered =     \
        stand_in::register_kernel(stand_in::describe<name>(name, #name, launch_bound));
