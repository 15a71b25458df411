// cuBLAS multiplies, and refuses what it should.
#include <cublas_v2.h>

#include <cmath>
#include <random>

#include "harness.h"
#include "bf16.h"

using namespace stand_in;

namespace {

constexpr cublasStatus_t INVALID = CUBLAS_STATUS_INVALID_VALUE;

std::vector<float> random_values(size_t count) {
    std::minstd_rand random(count);
    std::vector<float> values(count);
    for (float& value : values) value = from_bf16(to_bf16(std::normal_distribution<float>()(random)));
    return values;
}

std::vector<uint16_t> narrowed(const std::vector<float>& values) {
    std::vector<uint16_t> narrow;
    for (float value : values) narrow.push_back(to_bf16(value));
    return narrow;
}

struct Blas : Gpu {
    cublasHandle_t handle;

    explicit Blas(int device = 0) : Gpu(device) {
        OK(cublasCreate(&handle));
        OK(cublasSetStream(handle, stream));
    }
};

/// Rows of x times the transposed weights, as a model's layer calls it.
struct Linear : Blas {
    using Blas::Blas;
    static constexpr int OUTPUTS = 21, ROWS = 5, DEPTH = 43;
    std::vector<float> weights = random_values(OUTPUTS * DEPTH), x = random_values(ROWS * DEPTH);
    uint16_t *a = upload(narrowed(weights)), *b = upload(narrowed(x));
    float* c = allocate<float>(ROWS * OUTPUTS);
    int rows = ROWS, lda = DEPTH, ldc = OUTPUTS;
    float alpha = 1, beta = 0;
    cudaDataType b_type = CUDA_R_16BF, c_type = CUDA_R_32F;

    cublasStatus_t multiply() const {
        return cublasGemmEx(handle, CUBLAS_OP_T, CUBLAS_OP_N, OUTPUTS, rows, DEPTH, &alpha, a, CUDA_R_16BF,
                            lda, b, b_type, DEPTH, &beta, c, c_type, ldc, CUBLAS_COMPUTE_32F,
                            CUBLAS_GEMM_DEFAULT);
    }

    /// The result for row 2 of x, in a product of `count` rows from `first`.
    std::vector<float> middle_row(int first, int count) const {
        Linear part = *this;
        part.b += first * DEPTH;
        part.rows = count;
        OK(part.multiply());
        return download(c + (2 - first) * OUTPUTS, OUTPUTS);
    }
};

void expect_rounding(const char* setting, bool same_when_moved, bool same_with_more_rows) {
    setenv("STAND_IN_ROUNDING", setting, true);
    Linear linear;
    EXPECT((linear.middle_row(0, 3) == linear.middle_row(2, 3)) == same_when_moved);
    EXPECT((linear.middle_row(0, 3) == linear.middle_row(0, 5)) == same_with_more_rows);
}

}  // namespace

#define GEMM_REFUSED(change, status, cause)        \
    {                                              \
        Linear linear;                             \
        linear.change;                             \
        REFUSED(linear.multiply(), status, cause); \
    }

TEST(gemm_overwrites_accumulates_and_narrows) {
    Linear linear;
    constexpr int COUNT = Linear::ROWS * Linear::OUTPUTS, DEPTH = Linear::DEPTH;
    OK(linear.multiply());
    auto once = linear.download(linear.c, COUNT);
    linear.alpha = 2, linear.beta = 1;
    OK(linear.multiply());
    auto thrice = linear.download(linear.c, COUNT);
    for (int i = 0; i < COUNT; ++i) {
        double sum = 0;
        int row = i / Linear::OUTPUTS, output = i % Linear::OUTPUTS;
        for (int k = 0; k < DEPTH; ++k) sum += linear.x[row * DEPTH + k] * linear.weights[output * DEPTH + k];
        EXPECT(std::abs(once[i] - sum) < 1e-5 && thrice[i] == 3 * once[i]);
    }
    linear.alpha = 1, linear.beta = 0, linear.c_type = CUDA_R_16BF;
    OK(linear.multiply());
    EXPECT(linear.download(reinterpret_cast<uint16_t*>(linear.c), COUNT) == narrowed(once));
}

TEST(batched_gemm_takes_every_transposition) {
    Blas blas;
    constexpr int M = 9, N = 3, K = 10, LEADING = 11, STEP = 120, BATCHES = 2;
    auto a = random_values(STEP * BATCHES), b = random_values(STEP);
    float *c = blas.allocate<float>(M * N * BATCHES), one = 1, zero = 0;
    auto multiply = [&](bool turn_a, bool turn_b, int c_step) {
        return cublasGemmStridedBatchedEx(blas.handle, cublasOperation_t(turn_a), cublasOperation_t(turn_b),
                                          M, N, K, &one, blas.upload(a), CUDA_R_32F, LEADING, STEP,
                                          blas.upload(b), CUDA_R_32F, LEADING, 0, &zero, c, CUDA_R_32F, M,
                                          c_step, BATCHES, CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT_TENSOR_OP);
    };
    for (int turns = 0; turns < 4; ++turns) {
        OK(multiply(turns & 1, turns & 2, M * N));
        auto result = blas.download(c, M * N * BATCHES);
        for (int place = 0; place < M * N * BATCHES; ++place) {
            int i = place % M, j = place / M % N, batch = place / M / N;
            double sum = 0;
            for (int k = 0; k < K; ++k)
                sum += a[batch * STEP + (turns & 1 ? i * LEADING + k : k * LEADING + i)] *
                       b[turns & 2 ? k * LEADING + j : j * LEADING + k];
            EXPECT(std::abs(result[place] - sum) < 1e-5);
        }
    }
    REFUSED(multiply(false, false, M * N - 1), INVALID, "batches of C overlap");
    REFUSED(multiply(false, false, M * N + 1), INVALID, "C overruns");
}

TEST(gemm_checks_its_arguments) {
    GEMM_REFUSED(rows = 0, INVALID, "empty")
    GEMM_REFUSED(rows += 1, INVALID, "B overruns")
    GEMM_REFUSED(lda -= 1, INVALID, "leading dimension of A")
    GEMM_REFUSED(lda += 1, INVALID, "A overruns")
    GEMM_REFUSED(ldc -= 1, INVALID, "leading dimension of C")
    GEMM_REFUSED(c = reinterpret_cast<float*>(linear.a + 1), INVALID, "C is misaligned")
    GEMM_REFUSED(c = reinterpret_cast<float*>(linear.a), INVALID, "C overlaps")
    GEMM_REFUSED(c = linear.x.data(), INVALID, "not in live device memory")
    GEMM_REFUSED(b_type = CUDA_R_32F, CUBLAS_STATUS_NOT_SUPPORTED, "unsupported types")
}

TEST(a_handle_belongs_to_its_device) {
    setenv("STAND_IN_DEVICES", "2", true);
    setenv("STAND_IN_CAPABILITY", "8.0,7.5", true);
    Linear first(0), second(1);
    REFUSED(first.multiply(), CUBLAS_STATUS_EXECUTION_FAILED, "handle belongs to device 0");
    REFUSED(second.multiply(), CUBLAS_STATUS_ARCH_MISMATCH, "bf16 needs");
    OK(cublasDestroy(second.handle));
    REFUSED(second.multiply(), CUBLAS_STATUS_NOT_INITIALIZED, "not a live cuBLAS handle");
}

TEST(a_row_depends_on_no_other) { expect_rounding("", true, true); }
TEST(rounding_can_follow_the_rows_index) { expect_rounding("row-index", false, true); }
TEST(rounding_can_follow_the_row_count) { expect_rounding("row-count", true, false); }

TEST(gemm_can_be_made_to_do_nothing) {
    setenv("STAND_IN_WRONG", "cublas", true);
    EXPECT(std::isnan(Linear().middle_row(0, 3)[0]));
}
