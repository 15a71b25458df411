// Products through candle's tile code, which is known to work on GPUs, with its assembly interpreted.
#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "arguments.h"
#include "interpret.h"

// What that header takes from its neighbours, for an Ampere device.
#define __CUDA_ARCH__ 800
#define GGML_CUDA_CC_VOLTA 700
#define GGML_CUDA_CC_AMPERE 800
#define TURING_MMA_AVAILABLE
#define AMPERE_MMA_AVAILABLE
#define WARP_SIZE 32
#define GGML_UNUSED(...)
#define GGML_UNUSED_VARS(...)
#define NO_DEVICE_CODE stand_in::fail_assertion("candle has code for this", {})
struct half2 {
    __half x, y;
};
half2 make_half2(float, float);
using nv_bfloat162 = __nv_bfloat162;
template <int BYTES> void ggml_cuda_memcpy_1(void*, const void*);

#include "routed_mmq_mma.cuh"

using Left = ggml_cuda_mma::tile<16, 8, nv_bfloat162>;
using Right = ggml_cuda_mma::tile<8, 8, nv_bfloat162>;

static void multiply(const TileArgs& args, const Left& a) {
    // A right tile has a row for each column of B.
    uint16_t columns[8][16];
    for (unsigned i = 0; i < 128; ++i) columns[i % 8][i / 8] = args.b[i];
    Right b;
    for (int l = 0; l < b.ne; ++l) memcpy(&b.x[l], &columns[b.get_i(l)][2 * b.get_j(l)], 4);
    ggml_cuda_mma::tile<16, 8, float> d;
    load_generic(d, args.d, 8);
    mma(d, a, b);
    for (int l = 0; l < d.ne; ++l) args.d[d.get_i(l) * 8 + d.get_j(l)] = d.x[l];
}

static const nv_bfloat162* stage(const uint16_t* a, bool transposed) {
    uint16_t* staged = reinterpret_cast<uint16_t*>(dynamic_shared());
    for (unsigned i = threadIdx.x; i < 256; i += 32) staged[transposed ? i % 16 * 16 + i / 16 : i] = a[i];
    __syncwarp();
    return reinterpret_cast<nv_bfloat162*>(staged);
}

KERNEL(product_by_candle_indices, 32, 1, TileArgs) {
    Left a;
    load_generic(a, stage(args.a, false), 8);
    multiply(args, a);
}

KERNEL(product_by_candle_ldmatrix, 32, 1, TileArgs) {
    Left a;
    load_ldmatrix(a, stage(args.a, false), 8);
    multiply(args, a);
}

KERNEL(product_by_candle_ldmatrix_trans, 32, 1, TileArgs) {
    Left a;
    load_ldmatrix_trans(a, stage(args.a, true), 8);
    multiply(args, a);
}
