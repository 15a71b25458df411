// The shim computes what a GPU would.
#include <algorithm>
#include <numeric>
#include <random>
#include <set>

#include "arguments.h"
#include "harness.h"
#include "bf16.h"

using namespace stand_in;

namespace {

/// Small integers, so that every sum is exact.
std::vector<uint16_t> random_bf16(size_t count) {
    static std::minstd_rand random;
    std::vector<uint16_t> values(count);
    for (uint16_t& value : values) value = to_bf16(int(random() % 201) - 100);
    return values;
}

void expect_product(const char* kernel) {
    Gpu gpu;
    auto a = random_bf16(256), b = random_bf16(128);
    std::vector<float> d(128);
    std::iota(d.begin(), d.end(), 0);
    TileArgs args{gpu.upload(a), gpu.upload(b), gpu.upload(d)};
    OK(gpu.run(kernel, {1, 32, 512}, args));
    for (unsigned i = 0; i < 128; ++i)
        for (unsigned k = 0; k < 16; ++k) d[i] += from_bf16(a[i / 8 * 16 + k]) * from_bf16(b[k * 8 + i % 8]);
    EXPECT(gpu.download(args.d, 128) == d);
}

std::vector<unsigned> output_of(const char* kernel, Shape shape, size_t words,
                                const std::vector<uint16_t>& input = {0, 0}) {
    Gpu gpu;
    auto* in = reinterpret_cast<unsigned*>(gpu.upload(input));
    BugArgs args{in, gpu.upload(std::vector(words, 0u)), Bug::None};
    OK(gpu.run(kernel, shape, args));
    return gpu.download(args.out, words);
}

}  // namespace

TEST(mma_has_the_manuals_layout) { expect_product("product_by_manual"); }
TEST(mma_has_candles_layout) { expect_product("product_by_candle_indices"); }
TEST(ldmatrix_has_candles_layout) { expect_product("product_by_candle_ldmatrix"); }
TEST(transposed_ldmatrix_has_candles_layout) { expect_product("product_by_candle_ldmatrix_trans"); }

// Four consecutive lanes receive one row, or one column if transposed.
TEST(ldmatrix_has_the_manuals_layout) {
    auto words = output_of("load_numbered_matrices", {1, 32, 512}, 32 * 8);
    for (unsigned element = 0; element < 256; ++element) {
        unsigned matrix = element / 64, row = element / 8 % 8, column = element % 8;
        EXPECT(uint16_t(words[(4 * row + column / 2) * 8 + matrix] >> column % 2 * 16) == element);
        EXPECT(uint16_t(words[(4 * column + row / 2) * 8 + 4 + matrix] >> row % 2 * 16) == element);
    }
}

TEST(the_real_assembly_does_what_the_shim_does) {
    auto input = random_bf16(256);
    auto words = output_of("use_shim_wrappers", {1, 32, 1024}, 32 * ROUTED_RESULTS, input);
    EXPECT(output_of("use_real_wrappers", {1, 32, 1024}, 32 * ROUTED_RESULTS, input) == words);
    unsigned copied = input[4] | input[5] << 16;
    EXPECT(words[0] == copied && words[2] == ~0u && words[4] == copied && words[6] == 0);
    EXPECT(words[20] == 0x3f823f80 && words[21] == 0xff807fff);
    EXPECT(words[22] == 0x00800000 && words[23] == 0);
}

TEST(shuffles_and_votes_reach_the_right_threads) {
    auto words = output_of("exchange", {1, 64}, 64 * 8);
    for (unsigned t = 0; t < 64; ++t) {
        unsigned expected[]{t / 32 * 32 + 5,           t / 8 * 8 + 1, t ^ 5, t % 32 < 3 ? t : t - 3,
                            t % 16 < 13 ? t + 3 : t, t ^ 2,         1,     0};
        EXPECT(std::equal(expected, expected + 8, &words[8 * t]));
    }
}

TEST(every_thread_of_a_ragged_grid_runs_once) {
    Gpu gpu;
    constexpr unsigned THREADS = 3 * 4 * 2 * 5 * 3 * 7;
    BugArgs args{nullptr, gpu.upload(std::vector(1 + THREADS, 0u)), Bug::None};
    void* arguments[]{&args};
    OK(cuLaunchKernel(gpu.function("take_tickets"), 3, 4, 2, 5, 3, 7, 0, gpu.stream, arguments, nullptr));
    auto tickets = gpu.download(args.out, 1 + THREADS);
    EXPECT(tickets[0] == THREADS && std::set(tickets.begin(), tickets.end()).size() == tickets.size());
}

TEST(neighbouring_blocks_run_their_threads_in_opposite_orders) {
    constexpr unsigned BLOCKS = 16, THREADS = 128;
    auto tickets = output_of("take_tickets", {BLOCKS, THREADS}, 1 + BLOCKS * THREADS);
    std::vector<unsigned> turns;
    for (unsigned block = 0; block < BLOCKS; ++block) turns.push_back(tickets[1 + block * THREADS] / THREADS);
    EXPECT(!std::is_sorted(turns.begin(), turns.end()));
    for (unsigned thread = 1; thread <= THREADS; ++thread)
        EXPECT(tickets[thread] % THREADS + tickets[THREADS + thread] % THREADS == THREADS - 1);
}

TEST(candles_kernels_run) {
    Gpu gpu;
    constexpr size_t ROWS = 3, WIDTH = 70, COUNT = ROWS * WIDTH;
    auto values = random_bf16(COUNT);
    float *wide = gpu.allocate<float>(COUNT), *sums = gpu.allocate<float>(ROWS);
    size_t* layout = gpu.upload<size_t>({ROWS, WIDTH, WIDTH, 1});
    OK(gpu.run("cast_bf16_f32", {1, 1024}, COUNT, size_t{2}, layout, gpu.upload(values), wide));
    OK(gpu.run("affine_f32", {1, 1024}, COUNT, size_t{2}, layout, nullptr, wide, 2.f, 1.f));
    OK(gpu.run("fast_sum_f32", {ROWS, 128}, COUNT, WIDTH, size_t{2}, layout, wide, sums));
    std::vector<float> expected(ROWS);
    for (size_t i = 0; i < COUNT; ++i) expected[i / WIDTH] += 2 * from_bf16(values[i]) + 1;
    EXPECT(gpu.download(sums, ROWS) == expected);

    REFUSED(gpu.run("is_u32_f32", {}, size_t{1}, size_t{2}, layout, gpu.upload<unsigned>({ROWS}), wide, sums,
                    size_t{1}, ROWS, size_t{1}, WIDTH),
            CUDA_ERROR_ASSERT, "indexing.cu");
}
