// The product of rows with column-major weights, as Keras and Flax keep them, read in place.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/simd.h"

namespace fl::cpu {
namespace {

// Where one of `gates` gates of one of `count` units lies among the columns of C.
template <class T>
FL_INLINE int64_t gate_column(uint64_t unit, int gate, int gates, int64_t count) {
  const int64_t first = unit - unit % kLanes<T>;
  return first * gates + gate * smaller(kLanes<T>, count - first) + unit % kLanes<T>;
}

// The weights for one k are contiguous. A pass takes a band of a few k across one gate's units, and
// adds its sums to C. Those streams are too many and too short for the hardware to follow, so each
// tile prefetches further along them, and past their end the start of the next band.
constexpr int64_t kBandDepth = 16, kBandBytesAhead = 512;
constexpr int kBandRows = kRegisters / 4;
template <int R>
inline constexpr int kBandVectors = R <= kBandRows / 2 ? 4 : 2;  // Sums fill half the registers.

template <class T>
struct Band {
  const T* weights;  // At the band's first k.
  int64_t next;      // From there to the next band's.
  int64_t k_stride, k, depth;
  const T* const* init;
  int64_t units;
  int gate, gates;
};

// V whole vectors from `unit` on, or with V = 1 what is left.
template <class T, int R, int V>
FL_INLINE void band_tile(const Product<T>& p, const Band<T>& band, int64_t row, int64_t unit) {
  Vector<T> sums[R][V] = {};
  const T* w = band.weights + unit;
  int64_t ahead = smaller(kBandBytesAhead / sizeof(T), band.units);
  if (unit + ahead >= band.units) ahead += band.next - band.units;
  for (int64_t k = band.k; k < band.k + band.depth; ++k, w += band.k_stride) {
    Vector<T> held[V];
    unroll<V>([&](int v) FL_LAMBDA {
      held[v] = V > 1 ? load(w + v * kLanes<T>) : load_up_to(w, band.units - unit);
      __builtin_prefetch(w + v * kLanes<T> + ahead);
    });
    unroll<R>([&](int r) FL_LAMBDA {
      const T a = p.a[row + r][k];
      unroll<V>([&](int v) FL_LAMBDA { sums[r][v] += a * held[v]; });
    });
  }
  unroll<R>([&](int r) FL_LAMBDA {
    const T* const init = band.init ? band.init[row + r] : nullptr;
    T* const c = p.c[row + r];
    unroll<V>([&](int v) FL_LAMBDA {
      const int64_t at = gate_column<T>(unit + v * kLanes<T>, band.gate, band.gates,
                                        V > 1 ? INT64_MAX : band.units);
      const int64_t lanes = V > 1 ? kLanes<T> : band.units - unit;
      store_up_to(c + at, init ? sums[r][v] + load_up_to(init + at, lanes) : sums[r][v], lanes);
    });
  });
}

template <class T, int R>
void band_pass(const Product<T>& given, const Band<T>& given_band, int64_t row) {
  const Product<T> p = given;  // Copies, which the stores cannot alias.
  const Band<T> band = given_band;
  int64_t unit = 0;
  for (; unit + kBandVectors<R> * kLanes<T> <= band.units; unit += kBandVectors<R> * kLanes<T>)
    band_tile<T, R, kBandVectors<R>>(p, band, row, unit);
  for (; unit < band.units; unit += kLanes<T>) band_tile<T, R, 1>(p, band, row, unit);
}

template <class T>
void product_column_major(const Product<T>& p, const WeightRows& weights) {
  const T* const data = static_cast<const T*>(weights.data);
  const int gates = weights.gate_stride ? kGates : 1;
  int64_t k = 0;
  do {
    for (int gate = 0; gate < gates; ++gate) {
      const Band<T> band{
          .weights = data + gate * weights.gate_stride + (p.first_k + k) * weights.k_stride,
          .next = gate + 1 < gates ? weights.gate_stride
                                   : kBandDepth * weights.k_stride - gate * weights.gate_stride,
          .k_stride = weights.k_stride,
          .k = k,
          .depth = smaller(kBandDepth, p.depth - k),
          .init = k == 0 ? p.init : p.c,
          .units = weights.count,
          .gate = gate,
          .gates = gates};
      for (int64_t row = 0; row < p.rows; row += kBandRows)
        unroll<kBandRows>([&](auto less) FL_LAMBDA {
          if (smaller(kBandRows, p.rows - row) == less + 1) band_pass<T, less + 1>(p, band, row);
        });
    }
    k += kBandDepth;
  } while (k < p.depth);
}

}  // namespace
}  // namespace fl::cpu
