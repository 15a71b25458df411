// What candle's kernels expect of nvcc, beyond what ours do.
#pragma once

#define __CUDA_ARCH__ 800
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
// Inline, so that code is generated only for the kernels that are registered.
#define __global__ inline
#define __device__ inline
#define __forceinline__

#include "builtins.h"

#undef assert
#define assert(condition) ((condition) ? void() : stand_in::fail_assertion(#condition, {}))

inline double normcdf(double x) { return erfc(-x * M_SQRT1_2) / 2; }
inline float normcdff(float x) { return normcdf(x); }

// Named only by code that is not generated.
template <class T> T atomicCAS(T*, std::common_type_t<T>, std::common_type_t<T>);
template <class T> T atomicMin(T*, std::common_type_t<T>);
template <class T> T atomicMax(T*, std::common_type_t<T>);
long long __double_as_longlong(double);
double __longlong_as_double(long long);
