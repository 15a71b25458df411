// The shim exposes planted bugs, as a wrong result, a fault or a sanitizer's report.
#include <algorithm>
#include <numeric>

#include "arguments.h"
#include "harness.h"

using stand_in::sanitised;

namespace {

bool reverses(Bug bug, unsigned blocks = 2) {
    Gpu gpu;
    std::vector<unsigned> words(blocks * REVERSED_ROUNDS * REVERSED_WORDS);
    std::iota(words.begin(), words.end(), 0);
    BugArgs args{gpu.upload(words), gpu.allocate<unsigned>(words.size()), bug};
    OK(gpu.run("reverse", {blocks, REVERSED_THREADS, 4 * REVERSED_WORDS}, args));
    for (auto run = words.begin(); run != words.end(); run += REVERSED_WORDS)
        std::reverse(run, run + REVERSED_WORDS);
    return gpu.download(args.out, words.size()) == words;
}

unsigned* output;

CUresult misbehave(Bug bug, int device = 0) {
    Gpu gpu(device);
    output = gpu.upload(std::vector(32, 0u));
    return gpu.run("misbehave", {2, 32, 40}, BugArgs{gpu.upload(std::vector(8, 0u)), output, bug});
}

void expect_poison(Bug bug) {
    OK(misbehave(bug));
    auto words = Gpu().download(output, 32);
    EXPECT(std::count(words.begin(), words.end(), ~0u));
}

void expect_report(Bug bug, const char* cause) {
    if (!sanitised()) return;
    expect_death(cause);
    misbehave(bug);
}

CUresult poke(size_t words, int64_t index) {
    Gpu gpu;
    return gpu.run("poke", {}, PokeArgs{gpu.allocate<unsigned>(words), index, 1});
}

}  // namespace

#define FAULTS(name, bug, error, cause) \
    TEST(name) { REFUSED(misbehave(Bug::bug), CUDA_ERROR_##error, cause); }

TEST(a_correct_kernel_passes) { EXPECT(reverses(Bug::None, 9)); }
TEST(a_wrong_index) { EXPECT(!reverses(Bug::WrongIndex)); }
TEST(no_barrier_before_a_read) { EXPECT(!reverses(Bug::NoBarrierBeforeRead)); }
TEST(no_barrier_before_an_overwrite) { EXPECT(!reverses(Bug::NoBarrierBeforeOverwrite)); }
TEST(no_wait) { EXPECT(!reverses(Bug::NoWait)); }
TEST(no_commit) { EXPECT(!reverses(Bug::NoCommit)); }
TEST(a_wait_for_too_few_groups) { EXPECT(!reverses(Bug::WaitsForTooFew)); }

TEST(no_warp_barrier) { expect_poison(Bug::NoWarpBarrier); }
TEST(unwritten_static_shared_memory) { expect_poison(Bug::UnwrittenStaticShared); }
TEST(unwritten_dynamic_shared_memory) { expect_poison(Bug::UnwrittenDynamicShared); }

TEST(past_static_shared_memory) { expect_report(Bug::PastStaticShared, "global-buffer-overflow"); }
TEST(past_dynamic_shared_memory) { expect_report(Bug::PastDynamicShared, "use-after-poison"); }
TEST(a_copy_past_its_source) { expect_report(Bug::CopyPastSource, "use-after-poison"); }
TEST(a_misaligned_vector) { expect_report(Bug::MisalignedVector, "requires 16 byte alignment"); }
TEST(a_signed_overflow) { expect_report(Bug::SignedOverflow, "signed integer overflow"); }

FAULTS(a_misaligned_matrix_row, MisalignedMatrixRow, MISALIGNED_ADDRESS, "thread (9, 0, 0): ldmatrix")
FAULTS(a_matrix_row_in_global_memory, GlobalMatrixRow, ILLEGAL_ADDRESS, "outside shared memory")
FAULTS(a_matrix_row_past_shared_memory, MatrixRowPastShared, ILLEGAL_ADDRESS, "outside shared memory")
FAULTS(a_misaligned_copy_source, MisalignedCopySource, MISALIGNED_ADDRESS, "misaligned source")
FAULTS(a_misaligned_copy_destination, MisalignedCopyDestination, MISALIGNED_ADDRESS, "misaligned address")
FAULTS(a_copy_to_global_memory, CopyToGlobal, ILLEGAL_ADDRESS, "outside shared memory")
FAULTS(a_copy_from_shared_memory, CopyFromShared, ILLEGAL_ADDRESS, "not global memory")
FAULTS(a_skipped_barrier, SkippedBarrier, ILLEGAL_INSTRUCTION, "only 31 of 32 threads")
FAULTS(different_barriers, DifferentBarriers, ILLEGAL_INSTRUCTION, "threads wait at both")
FAULTS(a_skipped_product, SkippedProduct, ILLEGAL_INSTRUCTION, "divergent warp: mma")
FAULTS(different_products, DifferentProducts, ILLEGAL_INSTRUCTION, "divergent warp: mma")
FAULTS(a_shuffle_against_a_barrier, ShuffleAgainstBarrier, ILLEGAL_INSTRUCTION, "deadlock")
FAULTS(a_shuffle_outside_its_mask, ShuffleOutsideMask, ILLEGAL_INSTRUCTION, "leaves out the calling lane")
FAULTS(a_shuffle_from_an_exited_lane, ShuffleFromExited, ILLEGAL_INSTRUCTION, "takes no part")

TEST(a_write_into_the_guard_page) {
    OK(poke(64, 63));
    REFUSED(poke(64, 64), CUDA_ERROR_ILLEGAL_ADDRESS, sanitised() ? "kernels.cu" : "illegal address");
}

TEST(a_write_just_past_an_allocation) {
    if (sanitised()) expect_death("AddressSanitizer"), poke(5, 5);
}

TEST(a_write_just_before_an_allocation) {
    if (sanitised()) expect_death("AddressSanitizer"), poke(5, -1);
}

TEST(an_offset_that_wrapped) {
    REFUSED(poke(3ull << 30, INT32_MIN), CUDA_ERROR_ILLEGAL_ADDRESS, "illegal address");
}

TEST(a_fault_spares_the_other_devices) {
    setenv("STAND_IN_DEVICES", "3", true);
    EXPECT(misbehave(Bug::SkippedBarrier, 1));
    EXPECT(Gpu(2).run("poke", {}, PokeArgs{nullptr, 0, 0}));
    EXPECT(reverses(Bug::None));
}

TEST(a_crash_of_the_host_is_still_a_crash) {
    OK(poke(1, 0));
    expect_death("crashing");
    stand_in::report("crashing");
    unsigned* volatile nowhere = nullptr;
    *nowhere = 0;
}
