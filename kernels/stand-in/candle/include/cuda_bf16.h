// As much of bf16 as candle's kernels use.
#pragma once

#include "builtins.h"

struct __nv_bfloat16 {
    uint16_t bits;

    __nv_bfloat16() = default;
    template <class T> requires std::is_arithmetic_v<T>
    __nv_bfloat16(T value) : bits(stand_in::to_bf16(float(value))) {}
    operator float() const { return stand_in::from_bf16(bits); }
};

struct alignas(4) __nv_bfloat162 {
    __nv_bfloat16 x, y;
};

// Each operation rounds its result.
#define STAND_IN_BF16_OPERATOR(sign)                                                          \
    template <class T> requires std::is_same_v<T, __nv_bfloat16> T operator sign(T a, T b) {  \
        return float(a) sign float(b);                                                        \
    }                                                                                         \
    inline __nv_bfloat16& operator sign##=(__nv_bfloat16& a, __nv_bfloat16 b) { return a = a sign b; }
STAND_IN_BF16_OPERATOR(+)
STAND_IN_BF16_OPERATOR(-)
STAND_IN_BF16_OPERATOR(*)
STAND_IN_BF16_OPERATOR(/)

inline __nv_bfloat16 operator-(__nv_bfloat16 a) { return -float(a); }
inline float __bfloat162float(__nv_bfloat16 a) { return a; }
inline __nv_bfloat16 __float2bfloat16(float a) { return a; }
inline __nv_bfloat16 __float2bfloat16_rn(float a) { return a; }
inline bool __hisnan(__nv_bfloat16 a) { return isnan(float(a)); }
inline __nv_bfloat16 __habs(__nv_bfloat16 a) { return fabsf(a); }
inline __nv_bfloat16 hsqrt(__nv_bfloat16 a) { return sqrtf(a); }
inline __nv_bfloat16 hcos(__nv_bfloat16 a) { return cosf(a); }
inline __nv_bfloat16 hsin(__nv_bfloat16 a) { return sinf(a); }
inline __nv_bfloat16 hlog(__nv_bfloat16 a) { return logf(a); }
inline __nv_bfloat16 hexp(__nv_bfloat16 a) { return expf(a); }
inline __nv_bfloat16 __hmax_nan(__nv_bfloat16 a, __nv_bfloat16 b) { return __hisnan(a) || a > b ? a : b; }
inline __nv_bfloat16 __hmin_nan(__nv_bfloat16 a, __nv_bfloat16 b) { return __hisnan(a) || a < b ? a : b; }
inline __nv_bfloat162 __hadd2(__nv_bfloat162 a, __nv_bfloat162 b) { return {a.x + b.x, a.y + b.y}; }
inline __nv_bfloat162 __hmul2(__nv_bfloat162 a, __nv_bfloat162 b) { return {a.x * b.x, a.y * b.y}; }
