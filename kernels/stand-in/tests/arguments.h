// What the tests pass to their kernels.
#pragma once

#include <cstdint>

/// D += A B, with A 16 by 16 and B 16 by 8. All are row-major.
struct TileArgs {
    const uint16_t *a, *b;
    float* d;
};

enum class Bug {
    None,
    // In `reverse`.
    NoBarrierBeforeRead,
    NoBarrierBeforeOverwrite,
    NoWait,
    NoCommit,
    WaitsForTooFew,
    WrongIndex,
    // In `misbehave`.
    NoWarpBarrier,
    UnwrittenStaticShared,
    UnwrittenDynamicShared,
    PastStaticShared,
    PastDynamicShared,
    MisalignedVector,
    MisalignedMatrixRow,
    GlobalMatrixRow,
    MatrixRowPastShared,
    MisalignedCopySource,
    MisalignedCopyDestination,
    CopyToGlobal,
    CopyFromShared,
    CopyPastSource,
    SkippedBarrier,
    DifferentBarriers,
    SkippedProduct,
    DifferentProducts,
    ShuffleAgainstBarrier,
    ShuffleOutsideMask,
    ShuffleFromExited,
    SignedOverflow,
};

struct BugArgs {
    const unsigned* in;
    unsigned* out;
    Bug bug;
};

struct PokeArgs {
    unsigned* base;
    int64_t index;
    unsigned value;
};

constexpr unsigned REVERSED_THREADS = 64, REVERSED_WORDS = 4 * REVERSED_THREADS, REVERSED_ROUNDS = 2;
constexpr unsigned ROUTED_RESULTS = 24;
