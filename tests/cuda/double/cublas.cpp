// cuBLAS's products, summed in f32.

#include <cublas_v2.h>

#include <algorithm>
#include <set>
#include <tuple>
#include <vector>

#include "double.h"
#include "numbers.h"

struct cublasContext {
    cudaStream_t stream;
};

namespace gpu {
namespace {

constexpr int64_t WORKSPACE_BYTES = 8 << 20;

// It is stored by columns. Its shape is the one it has in the product, after any transposition.
struct Matrix {
    const void* data;
    cudaDataType type;
    int rows, columns, leading;
    long long batch_stride;
    bool is_transposed;

    int stored_rows() const { return is_transposed ? columns : rows; }
    size_t value_bytes() const { return type == CUDA_R_32F ? 4 : 2; }

    size_t index(int batch, int row, int column) const {
        if (is_transposed) std::swap(row, column);
        return batch * batch_stride + size_t(column) * leading + row;
    }

    bool is_valid() const {
        return leading >= std::max(1, stored_rows()) && reinterpret_cast<uintptr_t>(data) % value_bytes() == 0;
    }

    std::vector<float> read(int batch) const {
        std::vector<float> values;
        values.reserve(size_t(rows) * columns);
        for (int column = 0; column < columns; column++)
            for (int row = 0; row < rows; row++) {
                const size_t at = index(batch, row, column);
                values.push_back(type == CUDA_R_32F   ? static_cast<const float*>(data)[at]
                                 : type == CUDA_R_16F ? float(static_cast<const Half*>(data)[at])
                                                      : float(static_cast<const BrainFloat*>(data)[at]));
            }
        return values;
    }

    void write(size_t at, float value) const {
        void* values = const_cast<void*>(data);
        if (type == CUDA_R_32F) static_cast<float*>(values)[at] = value;
        if (type == CUDA_R_16F) static_cast<Half*>(values)[at] = value;
        if (type == CUDA_R_16BF) static_cast<BrainFloat*>(values)[at] = value;
    }
};

void multiply(float alpha, const Matrix& a, const Matrix& b, float beta, const Matrix& c, int batch) {
    for (const Matrix& matrix : {a, b, c}) {
        if (matrix.rows == 0 || matrix.columns == 0) continue;
        const size_t bytes = (matrix.index(batch, matrix.rows - 1, matrix.columns - 1) + 1) * matrix.value_bytes();
        if (!is_allocated(reinterpret_cast<uint64_t>(matrix.data), bytes))
            trap("cuBLAS was given a matrix that does not lie in allocated device memory");
    }
    const std::vector<float> left = a.read(batch), right = b.read(batch);
    // With a beta of 0 the output is not read, so it may hold anything.
    const std::vector<float> kept = beta == 0 ? std::vector<float>(size_t(c.rows) * c.columns) : c.read(batch);
    for (size_t column = 0; column < size_t(c.columns); column++) {
        std::vector<float> sums(c.rows);
        for (size_t inner = 0; inner < size_t(a.columns); inner++) {
            const float factor = right[column * b.rows + inner];
            for (int row = 0; row < c.rows; row++) sums[row] += left[inner * a.rows + row] * factor;
        }
        for (int row = 0; row < c.rows; row++)
            c.write(c.index(batch, row, column), alpha * sums[row] + beta * kept[column * c.rows + row]);
    }
}

// cuBLAS loads a kernel when a product first needs it. Here there is one for each small width, and for each range
// of larger ones.
bool load_kernel(const Matrix& a, const Matrix& c) {
    static std::set<std::tuple<cudaDataType, cudaDataType, int>> loaded;
    const std::tuple kernel = {a.type, c.type, c.columns < 32 ? c.columns : (c.columns + 127) / 128 * 128};
    if (!loaded.contains(kernel) && !take_bytes(card().cublas_kernel_bytes)) return false;
    loaded.insert(kernel);
    return true;
}

cublasStatus_t refuse(cublasStatus_t status, const char* reason) {
    report_violation(std::string("cuBLAS was given ") + reason);
    return status;
}

}  // namespace
}  // namespace gpu

using namespace gpu;

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
    if (context_state() || card().driver_version / 1000 < CUBLAS_VER_MAJOR) return CUBLAS_STATUS_NOT_INITIALIZED;
    if (!take_bytes(WORKSPACE_BYTES)) return CUBLAS_STATUS_ALLOC_FAILED;
    *handle = new cublasContext{};
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasDestroy(cublasHandle_t handle) {
    if (context_state() || synchronize()) return CUBLAS_STATUS_INTERNAL_ERROR;
    return_bytes(WORKSPACE_BYTES);
    delete handle;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
    handle->stream = stream;
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetMathMode(cublasHandle_t handle, cublasMath_t mode) {
    if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
    const bool is_known = (mode & ~CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION) <= CUBLAS_TF32_TENSOR_OP_MATH;
    return is_known ? CUBLAS_STATUS_SUCCESS : CUBLAS_STATUS_INVALID_VALUE;
}

cublasStatus_t cublasGemmStridedBatchedEx(cublasHandle_t handle, cublasOperation_t a_operation,
                                          cublasOperation_t b_operation, int m, int n, int k, const void* alpha,
                                          const void* a_data, cudaDataType a_type, int a_leading, long long a_stride,
                                          const void* b_data, cudaDataType b_type, int b_leading, long long b_stride,
                                          const void* beta, void* c_data, cudaDataType c_type, int c_leading,
                                          long long c_stride, int batches, cublasComputeType_t compute,
                                          cublasGemmAlgo_t) {
    if (!handle) return CUBLAS_STATUS_NOT_INITIALIZED;
    const Matrix a = {a_data, a_type, m, k, a_leading, a_stride, a_operation != CUBLAS_OP_N},
                 b = {b_data, b_type, k, n, b_leading, b_stride, b_operation != CUBLAS_OP_N},
                 c = {c_data, c_type, m, n, c_leading, c_stride, false};
    if (std::min({m, n, k, batches}) < 0 || !alpha || !beta || !a.is_valid() || !b.is_valid() || !c.is_valid())
        return refuse(CUBLAS_STATUS_INVALID_VALUE, "a size, leading dimension or alignment that is not valid");
    const bool is_float = a_type == CUDA_R_32F || a_type == CUDA_R_16F || a_type == CUDA_R_16BF;
    if (compute != CUBLAS_COMPUTE_32F || !is_float || b_type != a_type || (c_type != a_type && c_type != CUDA_R_32F))
        return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "types that it has no product in f32 for");
    if (stream_state(handle->stream)) return CUBLAS_STATUS_EXECUTION_FAILED;
    if (m == 0 || n == 0) return CUBLAS_STATUS_SUCCESS;
    if (count_launch() == PRODUCT_NOT_SUPPORTED) {
        card().fault = NO_FAULT;
        return CUBLAS_STATUS_NOT_SUPPORTED;
    }
    if (!load_kernel(a, c)) return CUBLAS_STATUS_EXECUTION_FAILED;
    enqueue([=, alpha = *static_cast<const float*>(alpha), beta = *static_cast<const float*>(beta)] {
        for (int batch = 0; batch < batches; batch++) multiply(alpha, a, b, beta, c, batch);
    });
    return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t a_operation, cublasOperation_t b_operation, int m,
                            int n, int k, const void* alpha, const void* a, cudaDataType a_type, int a_leading,
                            const void* b, cudaDataType b_type, int b_leading, const void* beta, void* c,
                            cudaDataType c_type, int c_leading, cublasComputeType_t compute,
                            cublasGemmAlgo_t algorithm) {
    return cublasGemmStridedBatchedEx(handle, a_operation, b_operation, m, n, k, alpha, a, a_type, a_leading, 0, b,
                                      b_type, b_leading, 0, beta, c, c_type, c_leading, 0, 1, compute, algorithm);
}

cublasStatus_t cublasDgemmStridedBatched(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                                         const double*, const double*, int, long long, const double*, int, long long,
                                         const double*, double*, int, long long, int) {
    return refuse(CUBLAS_STATUS_NOT_SUPPORTED, "f64, which the double does not have");
}
