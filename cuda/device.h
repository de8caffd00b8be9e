// What every kernel builds on the primitives: conversions, the cell's math, and loops over a grid.
#pragma once

#include <cmath>

#include "core/cell.h"
#include "cuda/primitives.h"

namespace fl::cuda {

FL_DEVICE float widen(float x) { return x; }
FL_DEVICE double widen(double x) { return x; }
FL_DEVICE float widen(Half x) { return from_half(x); }
FL_DEVICE float widen(BFloat16 x) { return float_of(uint32_t{x.bits} << 16); }

template <class T>
FL_DEVICE T narrow(Real<T> x) {
  if constexpr (std::is_same_v<T, Half>) {
    return to_half(x);
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    return to_bfloat16(x);
  } else {
    return x;
  }
}

FL_DEVICE float not_a_number() { return float_of(0x7fc00000); }

// x times a dropout mask's value. What is dropped is zero even if it was not finite.
template <class Number>
FL_DEVICE Number masked(Number x, Number scale) {
  return scale == 0 ? 0 : x * scale;
}

template <class Number>
struct ScalarMath {
  using Value = Number;
  using Scalar = Number;

  static FL_INLINE Value sigmoid(Value x) { return divide(Value(1), std::exp(-x) + 1); }

  // Through expm1, so that small inputs keep their relative accuracy.
  static FL_INLINE Value tanh(Value x) {
    const Value e = std::expm1(at_most(x + x, 40));
    return divide(e, e + 2);
  }

  // b >= 1, and may be infinite.
  static FL_INLINE float divide(float a, float b) { return quotient(a, b); }
  static FL_INLINE double divide(double a, double b) { return a / b; }
  static FL_INLINE Value multiply_add(Value a, Value b, Value c) { return std::fma(a, b, c); }
  static FL_INLINE Value at_most(Value x, Value limit) { return x > limit ? limit : x; }
  static FL_INLINE Value at_least(Value x, Value limit) { return x < limit ? limit : x; }
};

FL_DEVICE int lane_index() { return static_cast<unsigned>(thread_index()) % kWarpSize; }
FL_DEVICE int warp_index() { return static_cast<unsigned>(thread_index()) / kWarpSize; }

// Calls `body` with each index below `count` in one thread of the grid.
template <class Body>
FL_DEVICE void each_by_thread(int64_t count, Body body) {
  const int64_t stride = int64_t{block_count()} * kThreads;
  for (int64_t i = int64_t{block_index()} * kThreads + thread_index(); i < count; i += stride)
    body(i);
}

// The same, in all lanes of one warp.
template <class Body>
FL_DEVICE void each_by_warp(int64_t count, Body body) {
  const int64_t stride = int64_t{block_count()} * kWarps;
  for (int64_t i = int64_t{block_index()} * kWarps + warp_index(); i < count; i += stride) body(i);
}

}  // namespace fl::cuda
