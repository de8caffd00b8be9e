// A stand-in for cuBLAS that is loaded like the real one, and refuses what its manual rules out.
#include <algorithm>
#include <vector>

#include "cuda/cublas_abi.h"
#include "cuda/device.h"

using namespace fl::cublas;
using fl::cuda::with_type;

struct fl::cublas::Opaque {
  int device = 0;
  cudaStream_t stream = nullptr;
  bool has_workspace = false;
};

namespace {

fl::DType dtype_of(DataType type) {
  return type == kFloat64    ? fl::DType::kFloat64
         : type == kFloat16  ? fl::DType::kFloat16
         : type == kBFloat16 ? fl::DType::kBFloat16
                             : fl::DType::kFloat32;
}

struct Operand {
  // Stored column-major, with `rows` rows.
  bool is_valid(int rows) const {
    const int size = size_of(dtype_of(type));
    return data && stride >= std::max(rows, 1) && reinterpret_cast<uintptr_t>(data) % size == 0;
  }

  // Element (i, j) of the result is at i * columns + j.
  std::vector<double> read(int rows, int columns, bool transposed, bool tf32 = false) const {
    std::vector<double> values(size_t{1} * rows * columns);
    with_type(dtype_of(type), [&]<class T>(T) {
      for (int64_t i = 0; i < rows; ++i)
        for (int64_t j = 0; j < columns; ++j) {
          const double value = fl::cuda::widen(
              static_cast<const T*>(data)[transposed ? j + i * stride : i + j * stride]);
          values[i * columns + j] = tf32 ? fl::cuda::to_tf32(value) : value;
        }
    });
    return values;
  }

  const void* data;
  DataType type;
  int stride;
};

bool is_supported(DataType a, DataType b, DataType c, ComputeType compute) {
  if (a != b) return false;
  if (compute == kCompute64) return a == kFloat64 && c == kFloat64;
  if (compute == kComputeTf32) return a == kFloat32 && c == kFloat32;
  return compute == kCompute32 && a != kFloat64 && (c == a || c == kFloat32);
}

}  // namespace

extern "C" {

// Declared by type first, so that the compiler holds each to the interface.
Create cublasCreate_v2;
SetStream cublasSetStream_v2;
SetWorkspace cublasSetWorkspace_v2;
SetMathMode cublasSetMathMode;
GetStatusString cublasGetStatusString;
GemmEx cublasGemmEx;

Status emulator_cublas_start_status = kSuccess;  // A test may set a failure.

Status cublasCreate_v2(Handle* handle) {
  if (emulator_cublas_start_status != kSuccess) return emulator_cublas_start_status;
  *handle = new Opaque;
  cudaGetDevice(&(*handle)->device);
  return kSuccess;
}

Status cublasSetStream_v2(Handle handle, cudaStream_t stream) {
  handle->stream = stream;
  handle->has_workspace = false;
  return kSuccess;
}

Status cublasSetWorkspace_v2(Handle handle, void* workspace, size_t) {
  if (reinterpret_cast<uintptr_t>(workspace) % 256 != 0) return kInvalidValue;
  handle->has_workspace = true;
  return kSuccess;
}

Status cublasSetMathMode(Handle, MathMode) { return kSuccess; }

const char* cublasGetStatusString(Status status) {
  return status == kInvalidValue ? "an unsupported value or parameter" : "not supported";
}

Status cublasGemmEx(Handle handle, Operation op_a, Operation op_b, int m, int n, int k,
                    const void* alpha_address, const void* a_data, DataType a_type, int lda,
                    const void* b_data, DataType b_type, int ldb, const void* beta_address,
                    void* c_data, DataType c_type, int ldc, ComputeType compute, Algorithm) {
  const Operand a{a_data, a_type, lda}, b{b_data, b_type, ldb}, c{c_data, c_type, ldc};
  int device;
  cudaGetDevice(&device);
  // Without a workspace the real one would allocate, which only the caller's allocator may do.
  if (!handle || handle->device != device || !handle->has_workspace) return kNotInitialized;
  if (m < 0 || n < 0 || k < 0 || !alpha_address || !beta_address ||
      !a.is_valid(op_a == kPlain ? m : k) || !b.is_valid(op_b == kPlain ? k : n) || !c.is_valid(m))
    return kInvalidValue;
  if (!is_supported(a_type, b_type, c_type, compute)) return kNotSupported;

  const auto scalar = [&](const void* address) {
    return compute == kCompute64 ? *static_cast<const double*>(address)
                                 : *static_cast<const float*>(address);
  };
  const double alpha = scalar(alpha_address), beta = scalar(beta_address);
  const auto multiply = [=] {
    const bool tf32 = compute == kComputeTf32;
    const std::vector<double> left = a.read(m, k, op_a == kTransposed, tf32);
    const std::vector<double> right = b.read(n, k, op_b == kPlain, tf32);
    with_type(dtype_of(c_type), [&]<class T>(T) {
      for (int64_t j = 0; j < n; ++j)
        for (int64_t i = 0; i < m; ++i) {
          double sum = 0;
          for (int64_t p = 0; p < k; ++p) sum += left[i * k + p] * right[j * k + p];
          T& target = static_cast<T*>(c_data)[i + j * ldc];
          target = fl::cuda::narrow<T>(alpha * sum + (beta ? beta * fl::cuda::widen(target) : 0));
        }
    });
  };
  return emulator::enqueue(handle->stream, multiply) == cudaSuccess ? kSuccess : kNotSupported;
}
}
