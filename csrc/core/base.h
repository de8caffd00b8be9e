// What every other file assumes: fixed-width integers and functions that inline on any device.
#pragma once

#include <cstddef>
#include <cstdint>

// Always inlined, so code shared with a per-target translation unit leaves no symbol behind for
// the linker to merge across instruction sets.
#ifdef __CUDACC__
#define FL_INLINE __host__ __device__ __forceinline__
#else
#define FL_INLINE inline __attribute__((always_inline))
#endif

namespace fl {

using std::int32_t;
using std::int64_t;
using std::uint32_t;
using std::uint64_t;

inline constexpr int kGates = 4;  // In PyTorch's order: input, forget, candidate, output.

FL_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
FL_INLINE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace fl
