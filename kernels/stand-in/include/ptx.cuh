// Takes the place of the kernels' header of inline assembly.
#pragma once

#include "builtins.h"

#define KERNEL(name, threads, blocks_per_sm, Args) \
    static void name(const Args args);             \
    STAND_IN_REGISTER(name, threads)               \
    static void name(const Args args)

inline unsigned char* dynamic_shared() { return stand_in::position.dynamic_shared; }

inline void mma_bf16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1,
                     stand_in::Site site = {}) {
    stand_in::multiply_matrices(d, a, b0, b1, site);
}

inline void load_matrices(unsigned (&r)[4], const void* shared_row, stand_in::Site site = {}) {
    stand_in::load_matrices(r, shared_row, false, site);
}

inline void load_matrices_transposed(unsigned (&r)[4], const void* shared_row, stand_in::Site site = {}) {
    stand_in::load_matrices(r, shared_row, true, site);
}

inline void copy_async(void* shared, const void* global, bool present, stand_in::Site site = {}) {
    stand_in::check_copy_addresses(shared, global, site);
    // Read here, in the kernel's own library, where AddressSanitizer sees it.
    stand_in::start_copy(shared, present ? *static_cast<const stand_in::Chunk*>(global) : stand_in::Chunk{});
}

using stand_in::commit_copies;

template <int PENDING> void wait_copies() { stand_in::wait_copies(PENDING); }

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

inline unsigned pack_bf16(float low, float high) {
    return stand_in::to_bf16(low) | unsigned{stand_in::to_bf16(high)} << 16;
}
