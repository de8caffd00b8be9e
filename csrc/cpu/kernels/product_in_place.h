// The product of rows with the caller's own weights, for calls too short to repay packing.
#pragma once

#include "cpu/kernels/product_column_major.h"
#include "cpu/kernels/tile.h"

namespace fl::cpu {
namespace {

// A tile is a quad of weight rows, as many as fill 16 bytes of C, by up to kDotRows rows of A. Its
// sums run along k and are folded at the end.
template <class T>
inline constexpr int kQuad = 16 / sizeof(T);
template <class T>
using Quad = VectorOf<T, kQuad<T>>;
template <class F>
inline constexpr int kDotRows = most_rows<F>(4);

// Halves the number of partial sums of `a` and of `b` within each 16 bytes, and joins them.
template <class T, int... kLane>
FL_INLINE Vector<T> add_pairs(Vector<T> a, Vector<T> b, std::integer_sequence<int, kLane...>) {
  constexpr int kHalf = kQuad<T> / 2;
  constexpr auto even = [](int lane) {
    const int within = lane % kQuad<T>;
    return lane - within + within % kHalf * 2 + within / kHalf * kLanes<T>;
  };
  return shuffle<even(kLane)...>(a, b) + shuffle<(even(kLane) + 1)...>(a, b);
}

// The sum of the lanes of each vector.
template <class T>
FL_INLINE Quad<T> fold(const Vector<T> (&sums)[kQuad<T>]) {
  constexpr auto kEach = std::make_integer_sequence<int, kLanes<T>>{};
  Vector<T> joined = add_pairs<T>(sums[0], sums[1], kEach);
  if constexpr (kQuad<T> == 4)
    joined = add_pairs<T>(joined, add_pairs<T>(sums[2], sums[3], kEach), kEach);
  Quad<T> parts[kVectorBytes / 16];
  __builtin_memcpy(parts, &joined, sizeof joined);
  unroll<kVectorBytes / 16 - 1>([&](int n) FL_LAMBDA { parts[0] += parts[n + 1]; });
  return parts[0];
}

template <class F>
inline constexpr int64_t kItem = F::kBytes / kLanes<typename F::Scalar>;

// The first `count` weights of a vector, and zeros.
template <class F, class T = typename F::Scalar>
FL_INLINE Vector<T> first_weights(const char* from, int64_t count) {
  if constexpr (kItem<F> == sizeof(T)) return load_first(reinterpret_cast<const T*>(from), count);
  char some[F::kBytes] = {};
  __builtin_memcpy(some, from, count * kItem<F>);
  return F::weights(some);
}

// `columns` of the quad exist in C.
template <class F, int R, class T = typename F::Scalar>
FL_INLINE void dot_tile(const Product<T>& p, const char* const (&quad)[kQuad<T>], int64_t row,
                        int64_t column, int64_t columns, const char* ahead, int64_t ahead_step) {
  Vector<T> sums[R][kQuad<T>];
  const T* a[R];
  const char* w[kQuad<T>];
  unroll<kQuad<T>>([&](int q) FL_LAMBDA { w[q] = quad[q]; });
  unroll<R>([&](int r) FL_LAMBDA {
    a[r] = p.a[row + r];
    unroll<kQuad<T>>([&](int q) FL_LAMBDA { sums[r][q] = Vector<T>{}; });
  });
  const auto accumulate = [&](int64_t k, int64_t count) FL_LAMBDA {
    const auto weights = [&](int q) FL_LAMBDA {
      const char* from = w[q] + k * kItem<F>;
      return count == kLanes<T> ? F::weights(from) : first_weights<F>(from, count);
    };
    add_outer_product<F>(
        sums, [&](int r) FL_LAMBDA { return load_up_to(a[r] + k, count); }, weights);
  };
  const int64_t depth = p.depth;
  int64_t k = 0;
  for (; k + kLanes<T> <= depth; k += kLanes<T>) {
    accumulate(k, kLanes<T>);
    if constexpr (R > 2) {
      __builtin_prefetch(ahead);
      __builtin_prefetch(ahead + ahead_step);
      ahead += 2 * ahead_step;
    }
  }
  if (k < depth) accumulate(k, depth & (kLanes<T> - 1));

  unroll<R>([&](int r) FL_LAMBDA {
    Quad<T> result = fold<T>(sums[r]);
    const T* init = p.init ? p.init[row + r] + column : nullptr;
    T* c = p.c[row + r] + column;
    if (columns >= kQuad<T>) {
      if (init) result += load_as<Quad<T>>(init);
      __builtin_memcpy(c, &result, sizeof result);
    } else {
      for (int q = 0; q < columns; ++q) c[q] = result[q] + (init ? init[q] : 0);
    }
  });
}

// Goes through the weights in the order of memory, with tiles of R rows and one less.
template <class F, int R, class T = typename F::Scalar>
void product_by_rows(const Product<T>& given, const WeightRows& weights, int64_t tiles) {
  const Product<T> p = given;
  const int64_t stride = weights.stride * kItem<F>, gate_stride = weights.gate_stride,
                count = weights.count;
  const int64_t full_tiles = p.rows - (R - 1) * tiles;
  const int gates = gate_stride ? kGates : 1;
  const int64_t quads = ceil_div(count, kQuad<T>);
  const int64_t ahead_step = smaller(64, ceil_div(kQuad<T> * F::kBytes, 2 * tiles));
  for (int turn = 0; turn < gates; ++turn) {
    const int gate = p.descending ? gates - 1 - turn : turn;
    const char* const first =
        static_cast<const char*>(weights.data) + gate * gate_stride * stride + p.first_k * kItem<F>;
    for (int64_t done = 0; done < quads; ++done) {
      const uint64_t unit = (p.descending ? quads - 1 - done : done) * kQuad<T>;
      const int64_t column = gate_column<T>(unit, gate, gates, count);
      const char* quad[kQuad<T>];
      unroll<kQuad<T>>([&](int q)
                           FL_LAMBDA { quad[q] = first + smaller(unit + q, count - 1) * stride; });
      const char* ahead = quad[0] + (p.descending ? -2 : 2) * kQuad<T> * stride;
      for (int64_t index = 0, row = 0; index < (R == 1 ? 1 : tiles); ++index) {
        if (R == 1 || index < full_tiles) {
          dot_tile<F, R>(p, quad, row, column, count - unit, ahead, ahead_step);
          row += R;
        } else if constexpr (R > 1) {
          dot_tile<F, R - 1>(p, quad, row, column, count - unit, ahead, ahead_step);
          row += R - 1;
        }
        ahead += p.depth / kLanes<T> * 2 * ahead_step;
      }
    }
  }
}

template <class F, class T = typename F::Scalar>
void product_in_place(const Product<T>& p, const WeightRows& weights) {
  if (p.rows == 0) return;
  if (weights.k_stride != 1) return product_column_major(p, weights);
  const int64_t tiles = ceil_div(p.rows, kDotRows<F>), rows = ceil_div(p.rows, tiles);
  unroll<kDotRows<F>>([&](auto less) FL_LAMBDA {
    if (rows == less + 1) product_by_rows<F, less + 1>(p, weights, tiles);
  });
}

}  // namespace
}  // namespace fl::cpu
