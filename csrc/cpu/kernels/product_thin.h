// Products with too few sums to fill the pipes. Groups of k take turns among several chains of
// them.
#pragma once

#include "cpu/kernels/tile.h"

namespace fl::cpu {
namespace {

// z[r] += a[r] * B, over one block of k.
template <class F, int kChains, int R, int V, class T = typename F::Scalar>
FL_INLINE void add_product(Vector<T> (&z)[R][V], const T* const* a, const Panels& b) {
  constexpr int kGroupBytes = kPanelVectors * F::kBytes;
  const Product<T> product{.rows = R, .depth = b.depth, .a = a};
  F::Rows::prepare(product, b.scratch, true);
  const typename F::Rows prepared(product, b.scratch, 0);
  const char* rows[R];
  unroll<R>([&](int r) FL_LAMBDA { rows[r] = prepared[r]; });

  typename F::Sum sums[kChains][R][V] = {};
  const auto add = [&](int chain, int64_t group) FL_LAMBDA {
    add_group<F>(sums[chain], rows, group * prepared.step, b.data + group * kGroupBytes, b.stride);
  };
  const int64_t groups = ceil_div(b.depth, F::kGroup);
  int64_t group = 0;
  for (; group + kChains <= groups; group += kChains)
    unroll<kChains>([&](int chain) FL_LAMBDA { add(chain, group + chain); });
  for (; group < groups; ++group) add(0, group);

  unroll<R * V>([&](int n) FL_LAMBDA {
    const int r = n / V, v = n % V;
    unroll<kChains - 1>([&](int chain) FL_LAMBDA { sums[0][r][v] += sums[chain + 1][r][v]; });
    Vector<T> term = F::finish(sums[0][r][v], rows[r], b.levels, v * kLanes<T>);
    keep_in_register(term);  // Or whether it fuses with the sum might depend on R.
    z[r][v] += term;
  });
}

template <class T, int R, int V>
void thin_tile(const Product<T>& p, const Panels& b) {
  const auto each = [&](auto visit) FL_LAMBDA {
    unroll<R * V>([&](int n) FL_LAMBDA { visit(n / V, n % V, n % V * kLanes<T>); });
  };
  Vector<T> z[R][V];
  each([&](int r, int v, int64_t at) FL_LAMBDA {
    z[r][v] = p.init ? load_up_to(p.init[r] + at, p.columns - at) : Vector<T>{};
  });
  add_product<Full<T>, R * V <= 3 ? 4 : 2>(z, p.a, b);
  each([&](int r, int v, int64_t at)
           FL_LAMBDA { store_up_to(p.c[r] + at, z[r][v], p.columns - at); });
}

template <class T>
void thin_product(const Product<T>& p, const Panels& b) {
  constexpr int kWidths = kPanelVectors - 1;
  unroll<kMostStreamingRows * kWidths>([&](auto n) FL_LAMBDA {
    constexpr int R = n / kWidths + 1, V = n % kWidths + 1;
    if (p.rows == R && ceil_div(p.columns, kLanes<T>) == V) thin_tile<T, R, V>(p, b);
  });
}

}  // namespace
}  // namespace fl::cpu
