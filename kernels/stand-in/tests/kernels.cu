// Small kernels for the shim's tests, most with a choice of planted bugs.
#include <ptx.cuh>

#include "arguments.h"

namespace {

__device__ __forceinline__ unsigned& shared_word(unsigned index) {
    __shared__ __align__(16) unsigned words[64];
    // Through a pointer, so that it is AddressSanitizer that notices an overrun.
    unsigned* volatile start = words;
    return start[index];
}

}  // namespace

KERNEL(poke, 128, 1, PokeArgs) { args.base[args.index] = args.value; }

KERNEL(copy_word, 32, 1, BugArgs) { *args.out = *args.in; }

// The PTX manual's "Matrix Fragments for mma.m16n8k16 with floating point type", element by element.
KERNEL(product_by_manual, 32, 1, TileArgs) {
    unsigned group = threadIdx.x >> 2, in_group = threadIdx.x % 4, a[4] = {}, b[2] = {};
    for (unsigned i = 0; i < 8; ++i) {
        unsigned row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
        unsigned column = in_group * 2 + (i & 1) + (i < 4 ? 0 : 8);
        a[i / 2] |= unsigned{args.a[row * 16 + column]} << i % 2 * 16;
    }
    for (unsigned i = 0; i < 4; ++i) {
        unsigned row = in_group * 2 + (i & 1) + (i < 2 ? 0 : 8);
        b[i / 2] |= unsigned{args.b[row * 8 + group]} << i % 2 * 16;
    }
    auto c = [&](unsigned i) -> float& {
        return args.d[(i < 2 ? group : group + 8) * 8 + in_group * 2 + (i & 1)];
    };
    float d[4] = {c(0), c(1), c(2), c(3)};
    mma_bf16(d, a, b[0], b[1]);
    for (unsigned i = 0; i < 4; ++i) c(i) = d[i];
}

// Each element holds its own number. The lanes name the rows from last to first.
KERNEL(load_numbered_matrices, 32, 1, BugArgs) {
    uint16_t* row = reinterpret_cast<uint16_t*>(dynamic_shared()) + (31 - threadIdx.x) * 8;
    for (unsigned column = 0; column < 8; ++column) row[column] = threadIdx.x * 8 + column;
    __syncwarp();
    auto* out = reinterpret_cast<unsigned(*)[2][4]>(args.out);
    load_matrices(out[threadIdx.x][0], row);
    load_matrices_transposed(out[threadIdx.x][1], row);
}

KERNEL(exchange, 64, 1, BugArgs) {
    unsigned thread = threadIdx.x, *out = args.out + 8 * thread;
    out[0] = __shfl_sync(~0u, thread, 37);
    out[1] = __shfl_sync(~0u, thread, 1, 8);
    out[2] = __shfl_xor_sync(~0u, uint64_t{thread} << 40, 5) >> 40;
    out[3] = __shfl_up_sync(~0u, double(thread), 3);
    out[4] = __shfl_down_sync(~0u, float(thread), 3, 16);
    out[5] = __shfl_xor_sync(thread % 2 ? 0xaaaaaaaa : 0x55555555, thread, 2);
    out[6] = __syncthreads_or(thread == 40);
    out[7] = __syncthreads_or(false);
}

// Threads take tickets, which records the order in which they ran.
KERNEL(take_tickets, 1024, 1, BugArgs) {
    unsigned block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    unsigned thread = (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
    args.out[1 + block * blockDim.x * blockDim.y * blockDim.z + thread] = atomicAdd(args.out, 1u);
}

// Reverses runs of words, through shared memory.
KERNEL(reverse, REVERSED_THREADS, 1, BugArgs) {
    unsigned* staged = reinterpret_cast<unsigned*>(dynamic_shared());
    for (unsigned round = 0; round < REVERSED_ROUNDS; ++round) {
        unsigned first = (blockIdx.x * REVERSED_ROUNDS + round) * REVERSED_WORDS;
        copy_async(staged + 4 * threadIdx.x, args.in + first + 4 * threadIdx.x, true);
        if (args.bug != Bug::NoCommit) commit_copies();
        commit_copies();
        if (args.bug == Bug::WaitsForTooFew) wait_copies<2>();
        else if (args.bug != Bug::NoWait) wait_copies<1>();
        if (args.bug != Bug::NoBarrierBeforeRead) __syncthreads();
        for (unsigned word = threadIdx.x; word < REVERSED_WORDS; word += REVERSED_THREADS)
            args.out[first + word] = staged[REVERSED_WORDS - word - (args.bug != Bug::WrongIndex || !word)];
        if (args.bug != Bug::NoBarrierBeforeOverwrite) __syncthreads();
    }
}

// One warp, with 40 bytes of dynamic shared memory and 8 words of input.
KERNEL(misbehave, 32, 1, BugArgs) {
    unsigned lane = threadIdx.x, registers[4] = {}, &out = args.out[lane];
    unsigned* dynamic = reinterpret_cast<unsigned*>(dynamic_shared());
    float sums[4] = {};
    switch (args.bug) {
        case Bug::NoWarpBarrier: shared_word(lane) = 1, out = shared_word(lane ^ 1); break;
        case Bug::UnwrittenStaticShared: out = std::exchange(shared_word(lane), 0); break;
        case Bug::UnwrittenDynamicShared: if (!lane) out = std::exchange(*dynamic, 0); break;
        case Bug::PastStaticShared: out = shared_word(33 + lane); break;
        case Bug::PastDynamicShared: out = dynamic[10]; break;
        case Bug::MisalignedVector:
            *reinterpret_cast<uint4*>(args.out) = *reinterpret_cast<const uint4*>(args.in + 2);
            break;
        case Bug::MisalignedMatrixRow: load_matrices(registers, &shared_word(lane == 9 ? 2 : 0)); break;
        case Bug::GlobalMatrixRow: load_matrices_transposed(registers, args.in); break;
        case Bug::MatrixRowPastShared: load_matrices(registers, dynamic + 8); break;
        case Bug::MisalignedCopySource: copy_async(dynamic, args.in + 2, true); break;
        case Bug::MisalignedCopyDestination: copy_async(dynamic + 2, args.in, true); break;
        case Bug::CopyToGlobal: copy_async(args.out, args.in, true); break;
        case Bug::CopyFromShared: copy_async(dynamic, &shared_word(0), true); break;
        case Bug::CopyPastSource: copy_async(dynamic, args.in + 8, true); break;
        case Bug::SkippedBarrier: if (lane) __syncthreads(); break;
        case Bug::DifferentBarriers:
            if (lane) __syncthreads();
            else __syncthreads();
            break;
        case Bug::SkippedProduct: if (lane) mma_bf16(sums, registers, 0, 0); break;
        case Bug::DifferentProducts:
            if (lane) mma_bf16(sums, registers, 0, 0);
            else mma_bf16(sums, registers, 1, 1);
            break;
        case Bug::ShuffleAgainstBarrier:
            if (lane) out = __shfl_sync(~0u, lane, 1);
            __syncthreads();
            break;
        case Bug::ShuffleOutsideMask: out = __shfl_sync(0xffff, lane, 0); break;
        case Bug::ShuffleFromExited: if (lane) out = __shfl_sync(~0u, lane, 0); break;
        case Bug::SignedOverflow: out = int(lane) * (1 << 28); break;
        default: break;
    }
}
