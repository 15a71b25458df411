// The kernels' real ptx.cuh, with its assembly interpreted, beside the header that stands in for it.
#include "arguments.h"
#include "interpret.h"

#pragma push_macro("KERNEL")
#undef KERNEL
#undef __shared__
#define __shared__
namespace real {
#include "routed_ptx.cuh"
}
#pragma pop_macro("KERNEL")

// Each lane leaves ROUTED_RESULTS words that depend on every wrapper and each of its operands.
#define USE_EVERY_WRAPPER(name, from)                                                         \
    KERNEL(name, 32, 1, BugArgs) {                                                            \
        unsigned lane = threadIdx.x, *out = args.out + lane * ROUTED_RESULTS, a[4], b[4];     \
        unsigned* row = reinterpret_cast<unsigned*>(::dynamic_shared()) + 8 * lane;           \
        from::copy_async(row, args.in + 4 * lane, true);                                      \
        from::commit_copies();                                                                \
        from::copy_async(row + 4, nullptr, false);                                            \
        from::commit_copies();                                                                \
        from::wait_copies<1>();                                                               \
        memcpy(out, row + 2, 16);                                                             \
        from::wait_copies<0>();                                                               \
        memcpy(out + 4, row + 2, 16);                                                         \
        __syncwarp();                                                                         \
        from::load_matrices(a, row);                                                          \
        from::load_matrices_transposed(b, row);                                               \
        float d[4] = {1, 2, 3, float(lane)};                                                  \
        from::mma_bf16(d, a, b[0], b[3]);                                                     \
        memcpy(out + 8, a, 16), memcpy(out + 12, b, 16), memcpy(out + 16, d, 16);             \
        out[20] = from::pack_bf16(1 + 0x1p-8f, 1 + 0x3p-8f);                                  \
        out[21] = from::pack_bf16(NAN, -INFINITY);                                            \
        out[22] = __float_as_uint(from::fast_exp2(-126));                                     \
        out[23] = __float_as_uint(from::fast_exp2(-127));                                     \
    }

USE_EVERY_WRAPPER(use_real_wrappers, real)
USE_EVERY_WRAPPER(use_shim_wrappers, )
