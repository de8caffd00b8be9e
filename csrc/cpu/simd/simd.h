// The vector layer for the flags that this translation unit is compiled with.
#pragma once

#if defined(__AVX512F__)
#include "cpu/simd/avx512.h"
#elif defined(__AVX2__)
#include "cpu/simd/avx2.h"
#elif defined(__aarch64__)
#include "cpu/simd/neon.h"
#else
#include "cpu/simd/baseline.h"
#endif

namespace fl::cpu {
namespace {

// As load_first and store_first, for any count from 0 up, and quick for whole vectors.
template <class T>
FL_INLINE Vector<T> load_up_to(const T* from, int64_t count) {
  return count >= kLanes<T> ? load(from) : load_first(from, count);
}

template <class T>
FL_INLINE void store_up_to(T* to, Vector<T> v, int64_t count) {
  count >= kLanes<T> ? store(to, v) : store_first(to, v, count);
}

// Combines all lanes, leaving the result in each.
template <int kDistance = kLanes<float> / 2, class Combine>
FL_INLINE Floats across_lanes(Floats v, Combine combine) {
  if constexpr (kDistance == 0) {
    return v;
  } else {
    const Floats swapped = [&]<int... kLane>(std::integer_sequence<int, kLane...>) FL_LAMBDA {
      return shuffle<(kLane ^ kDistance)...>(v, v);
    }(std::make_integer_sequence<int, kLanes<float>>{});
    return across_lanes<kDistance / 2>(combine(v, swapped), combine);
  }
}

FL_INLINE Floats sum_of_lanes(Floats v) {
  return across_lanes(v, [](Floats a, Floats b) FL_LAMBDA { return a + b; });
}

FL_INLINE Floats largest_lane(Floats v) {
  return across_lanes(v, [](Floats a, Floats b) FL_LAMBDA { return at_least(a, b); });
}

}  // namespace
}  // namespace fl::cpu
