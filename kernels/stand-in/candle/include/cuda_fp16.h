// Declarations only, so that candle's sources parse. No kernel that uses them is built.
#pragma once

#include "builtins.h"

struct __half {
    uint16_t bits;

    __half() = default;
    template <class T> requires std::is_arithmetic_v<T> __half(T);
    operator float() const;
    __half& operator+=(__half);
    __half& operator*=(__half);
};

template <class T> requires std::is_same_v<T, __half> T operator+(T, T);
template <class T> requires std::is_same_v<T, __half> T operator-(T, T);
template <class T> requires std::is_same_v<T, __half> T operator*(T, T);
template <class T> requires std::is_same_v<T, __half> T operator/(T, T);
float __half2float(__half);
__half __float2half(float), __ushort_as_half(unsigned short);
unsigned short __half_as_ushort(__half);
bool __hisnan(__half);
__half __habs(__half), hsqrt(__half), hcos(__half), hsin(__half), hlog(__half), hexp(__half);
__half __hmax_nan(__half, __half), __hmin_nan(__half, __half);
