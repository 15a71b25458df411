// Declarations only, so that candle's sources parse. No kernel that uses them is built.
#pragma once

#include "cuda_fp16.h"

struct __nv_fp8_e4m3 {
    unsigned char __x;

    __nv_fp8_e4m3() = default;
    template <class T> explicit __nv_fp8_e4m3(T);
};

enum __nv_fp8_interpretation_t { __NV_E4M3 };
__half __nv_cvt_fp8_to_halfraw(unsigned char, __nv_fp8_interpretation_t);
