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
struct UnitWeights {
  // Of the vector of units from the mask's `first`-th on.
  FL_INLINE UnitWeights(const Mask<T>& mask, int64_t first) {
    using Wide = decltype(a < b);
    const auto units =
        lane_numbers<uint32_t, kLanes<T>>() + static_cast<uint32_t>(mask.first_unit + first);
    const Wide dropped = __builtin_convertvector(draw(mask.key, units), Wide) < mask.threshold;
    a = dropped ? splat(mask.a_dropped) : splat(mask.a_kept);
    b = dropped ? splat(mask.b_dropped) : splat(mask.b_kept);
  }
  Vector<T> a, b;
};

template <class T>
void mix(T* out, const T* a, const T* b, int64_t count, const Mask<T>& given) {
  const Mask<T> mask = given;
  transform(out, a, b, count, [&](Vector<T> x, Vector<T> y, int64_t i) FL_LAMBDA {
    const UnitWeights<T> weights(mask, i);
    return weights.a * x + weights.b * y;
  });
}

template <class T>
void split_by_mask(T* a, T* b, const T* in, int64_t count, const Mask<T>& given) {
  const Mask<T> mask = given;
  for (int64_t i = 0; i < count; i += kLanes<T>) {
    const UnitWeights<T> weights(mask, i);
    const Vector<T> x = load_up_to(in + i, count - i);
    store_up_to(a + i, weights.a * x, count - i);
    store_up_to(b + i, weights.b * x, count - i);
  }
}

}  // namespace
}  // namespace fl::cpu
