// The part of cuBLAS's binary interface that is called, as cublas_api.h has it from CUDA 12 on.
// The library is loaded at run time, so that building needs neither it nor its headers.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>

namespace fl::cublas {

using Handle = struct Opaque*;

enum Status : int {
  kSuccess = 0,
  kNotInitialized = 1,
  kAllocationFailed = 3,
  kInvalidValue = 7,
  kNotSupported = 15,
};
enum Operation : int { kPlain = 0, kTransposed = 1 };
enum DataType : int { kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBFloat16 = 14 };
enum ComputeType : int { kCompute32 = 68, kCompute64 = 70, kComputeTf32 = 77 };
enum MathMode : int { kDisallowReducedPrecisionReduction = 16 };
enum Algorithm : int { kDefaultAlgorithm = -1 };

using Create = Status(Handle*);
using SetStream = Status(Handle, cudaStream_t);
using SetWorkspace = Status(Handle, void* workspace, std::size_t bytes);
using SetMathMode = Status(Handle, MathMode);
using GetStatusString = const char*(Status);
using GemmEx = Status(Handle, Operation, Operation, int m, int n, int k, const void* alpha,
                      const void* a, DataType, int lda, const void* b, DataType, int ldb,
                      const void* beta, void* c, DataType, int ldc, ComputeType, Algorithm);

}  // namespace fl::cublas
