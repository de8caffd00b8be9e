// Copies a strided matrix into panels.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/simd.h"

namespace fl::cpu {
namespace {

// a0 b0 a1 b1 ... from the low or the high halves.
template <int kHalf, class V, int... kLane>
FL_INLINE V zip(V a, V b, std::integer_sequence<int, kLane...>) {
  constexpr int kCount = sizeof...(kLane);
  return shuffle<(kHalf * kCount / 2 + kLane / 2 + kLane % 2 * kCount)...>(a, b);
}

// Each round of zips rotates the bits of (row, lane) by one, so log2(lanes) rounds swap the two.
template <class T>
FL_INLINE void transpose(Vector<T> (&rows)[kLanes<T>]) {
  constexpr int kCount = kLanes<T>;
  constexpr auto kEach = std::make_integer_sequence<int, kCount>{};
  unroll<__builtin_ctz(kCount)>([&](int) FL_LAMBDA {
    Vector<T> next[kCount];
    unroll<kCount / 2>([&](int n) FL_LAMBDA {
      next[2 * n] = zip<0>(rows[n], rows[n + kCount / 2], kEach);
      next[2 * n + 1] = zip<1>(rows[n], rows[n + kCount / 2], kEach);
    });
    unroll<kCount>([&](int n) FL_LAMBDA { rows[n] = next[n]; });
  });
}

// One vector's width of columns, at most `columns` of them real, from a source contiguous in k.
template <class T>
void pack_transposed(T* to, int64_t pitch, const T* from, int64_t stride, int64_t depth,
                     int64_t columns) {
  Vector<T> block[kLanes<T>];
  int64_t k = 0;
  for (; columns >= kLanes<T> && k + kLanes<T> <= depth; k += kLanes<T>) {
    unroll<kLanes<T>>([&](int n) FL_LAMBDA { block[n] = load(from + n * stride + k); });
    transpose<T>(block);
    unroll<kLanes<T>>([&](int n) FL_LAMBDA { store(to + (k + n) * pitch, block[n]); });
  }
  for (; k < depth; k += kLanes<T>) {
    for (int n = 0; n < kLanes<T>; ++n)
      block[n] = n < columns ? load_up_to(from + n * stride + k, depth - k) : Vector<T>{};
    transpose<T>(block);
    for (int n = 0; n < smaller(kLanes<T>, depth - k); ++n) store(to + (k + n) * pitch, block[n]);
  }
}

// One k of every panel.
template <class T>
void pack_row(T* to, int64_t panel_stride, const T* from, int64_t columns) {
  constexpr int kWidth = kPanelVectors * kLanes<T>;
  for (; columns >= kWidth; columns -= kWidth, from += kWidth, to += panel_stride)
    unroll<kPanelVectors>([&](int v)
                              FL_LAMBDA { store(to + v * kLanes<T>, load(from + v * kLanes<T>)); });
  for (int64_t at = 0; at < columns; at += kLanes<T>)
    store(to + at, load_up_to(from + at, columns - at));
}

template <class T>
void pack(const Packing<T>& given) {
  constexpr int kWidth = kPanelVectors * kLanes<T>;
  constexpr int kAhead = 128 / sizeof(T);  // Too many rows go by for the hardware to follow.
  const auto [panels, panel_stride, source, k_stride, column_stride, depth, columns] = given;

  for (int64_t column = 0; column < columns; column += kLanes<T>) {
    T* to = panels + column / kWidth * panel_stride + column % kWidth;
    const int64_t left = columns - column;
    if (!source) {
      for (int64_t k = 0; k < depth; ++k) store(to + k * kWidth, Vector<T>{});
      continue;
    }
    const T* from = source + column * column_stride;
    if (column_stride == 1) {
      for (int64_t k = 0; k < depth; ++k) {
        __builtin_prefetch(from + k * k_stride + kAhead);
        store(to + k * kWidth, load_up_to(from + k * k_stride, left));
      }
    } else if (k_stride == 1) {
      pack_transposed(to, kWidth, from, column_stride, depth, left);
    } else {
      for (int64_t k = 0; k < depth; ++k)
        for (int n = 0; n < kLanes<T>; ++n)
          to[k * kWidth + n] = n < left ? from[k * k_stride + n * column_stride] : 0;
    }
  }
}

}  // namespace
}  // namespace fl::cpu
