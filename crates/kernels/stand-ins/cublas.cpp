// A test-only libcublas.so with the calls that the engine makes. The product follows the column-major
// definition of BLAS, and knows nothing of how the engine lays out its matrices.
#include <immintrin.h>
#include <library_types.h>

#include <bit>
#include <numeric>
#include <vector>

#include "device_memory.h"
#include "driver.h"

using driver::enter, driver::require;

namespace {

// From cublas_api.h, which comes only in a package of 400 MB.
constexpr int SUCCESS = 0, OP_N = 0, OP_T = 1, COMPUTE_32F = 68, GEMM_DEFAULT = -1;

struct Handle {
    CUstream stream;
    uintptr_t workspace;
    size_t workspace_bytes;
};

// A column-major matrix as it is stored.
struct Stored {
    uintptr_t address;
    size_t rows, columns, leading, value_bytes;

    size_t bytes() const { return ((columns - 1) * leading + rows) * value_bytes; }
    bool is_valid() const {
        return leading >= rows && address % value_bytes == 0 && device_memory::holds(address, bytes());
    }
    bool overlaps(const Stored& other) const {
        return address < other.address + other.bytes() && other.address < address + bytes();
    }
    // Widens one column, or one row, of halves.
    void read(bool is_bf16, bool is_column, size_t index, float* out) const {
        const auto* halves = reinterpret_cast<const unsigned short*>(address);
        for (size_t at = 0; at < (is_column ? rows : columns); at++) {
            const unsigned short half = is_column ? halves[index * leading + at] : halves[at * leading + index];
            out[at] = is_bf16 ? std::bit_cast<float>(unsigned(half) << 16) : _cvtsh_ss(half);
        }
    }
};

}  // namespace

extern "C" {

int cublasCreate_v2(Handle** handle) {
    const auto lock = enter();
    *handle = new Handle();
    return SUCCESS;
}

int cublasDestroy_v2(Handle* handle) {
    const auto lock = enter();
    delete handle;
    return SUCCESS;
}

// This resets the workspace, as the real one does.
int cublasSetStream_v2(Handle* handle, CUstream stream) {
    const auto lock = enter();
    *handle = {stream, 0, 0};
    return SUCCESS;
}

int cublasSetWorkspace_v2(Handle* handle, uintptr_t workspace, size_t bytes) {
    const auto lock = enter();
    require(workspace % 256 == 0 && device_memory::holds(workspace, bytes), "a workspace is aligned and allocated");
    *handle = {handle->stream, workspace, bytes};
    return SUCCESS;
}

int cublasGemmEx(Handle* handle, int a_operation, int b_operation, int m, int n, int k, const float* alpha_address,
                 uintptr_t a_address, cudaDataType a_type, int lda, uintptr_t b_address, cudaDataType b_type, int ldb,
                 const float* beta_address, uintptr_t c_address, cudaDataType c_type, int ldc, int compute_type,
                 int algorithm) {
    const auto lock = enter();
    const bool is_bf16 = a_type == CUDA_R_16BF;
    require((is_bf16 || a_type == CUDA_R_16F) && b_type == a_type && c_type == CUDA_R_32F &&
                compute_type == COMPUTE_32F && algorithm == GEMM_DEFAULT,
            "a product takes f16 or bf16, sums and gives f32, and lets cuBLAS choose the algorithm");
    require(m > 0 && n > 0 && k > 0 && lda > 0 && ldb > 0 && ldc > 0, "sizes are positive");
    const auto operand = [](int operation, uintptr_t address, size_t rows, size_t columns, size_t leading) {
        require(operation == OP_N || operation == OP_T, "an operand is plain or transposed");
        return operation == OP_N ? Stored{address, rows, columns, leading, 2} : Stored{address, columns, rows, leading, 2};
    };
    const Stored a = operand(a_operation, a_address, m, k, lda), b = operand(b_operation, b_address, k, n, ldb);
    const Stored c = {c_address, size_t(m), size_t(n), size_t(ldc), 4};
    require(!c.overlaps(a) && !c.overlaps(b), "the output overlaps no input");
    require(handle->workspace || !driver::is_capturing(handle->stream), "a captured product has a workspace");
    // In host pointer mode the factors are read before the call returns.
    const float alpha = *alpha_address, beta = *beta_address;
    const size_t terms = k - driver::is_broken("cublas");

    driver::enqueue(handle->stream, [=, handle = *handle] {
        if (!a.is_valid() || !b.is_valid() || !c.is_valid()) return "cublasGemmEx: a matrix is out of bounds";
        if (handle.workspace && !device_memory::holds(handle.workspace, handle.workspace_bytes)) {
            return "cublasGemmEx: the workspace was freed";
        }
        device_memory::mark_as_result(c.address);
        std::vector<float> row(k), columns(size_t(n) * k);
        for (size_t j = 0; j < c.columns; j++) b.read(is_bf16, b_operation == OP_N, j, &columns[j * k]);
        for (size_t i = 0; i < c.rows; i++) {
            a.read(is_bf16, a_operation == OP_T, i, row.data());
            for (size_t j = 0; j < c.columns; j++) {
                const float sum = std::transform_reduce(row.data(), row.data() + terms, &columns[j * k], 0.0f);
                float& out = reinterpret_cast<float*>(c.address)[j * c.leading + i];
                // With a beta of zero, the output need not hold a number.
                out = beta == 0.0f ? alpha * sum : alpha * sum + beta * out;
            }
        }
        return "";
    });
    return SUCCESS;
}

}
