// Element-wise passes over one row.
#pragma once

#include "core/masks.h"
#include "cpu/kernels.h"
#include "cpu/simd/simd.h"

namespace fl::cpu {
namespace {

// out[i] = combine(a[i], b[i], i), a vector at a time, where a null `b` reads as zeros.
template <class T, class Combine>
FL_INLINE void transform(T* out, const T* a, const T* b, int64_t count, Combine combine) {
  const Vector<T> zeros{};
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>)
    store(out + i, combine(load(a + i), b ? load(b + i) : zeros, i));
  if (const int64_t tail = count - i)
    store_first(out + i, combine(load_first(a + i, tail), b ? load_first(b + i, tail) : zeros, i),
                tail);
}

template <class T>
void add(T* out, T scale, const T* a, const T* b, int64_t count) {
  using V = Vector<T>;
  if (b) return transform(out, a, b, count, [=](V x, V y, int64_t) { return scale * x + y; });
  transform<T>(out, a, nullptr, count, [=](V x, V, int64_t) { return scale * x; });
}

template <class T>
void mix(T* out, const T* a, const T* b, int64_t count, const Mask<T>& given) {
  using V = Vector<T>;
  using Units = VectorOf<uint32_t, kLanes<T>>;
  const Mask<T> mask = given;
  const Units lanes = lane_numbers<uint32_t, kLanes<T>>();
  transform(out, a, b, count, [&](V x, V y, int64_t i) FL_LAMBDA {
    const Units draws = draw(mask.key, lanes + static_cast<uint32_t>(mask.first_unit + i));
    using Wide = decltype(x < y);
    const Wide dropped = __builtin_convertvector(draws, Wide) < mask.threshold;
    return (dropped ? splat(mask.a_dropped) : splat(mask.a_kept)) * x +
           (dropped ? splat(mask.b_dropped) : splat(mask.b_kept)) * y;
  });
}

}  // namespace
}  // namespace fl::cpu
