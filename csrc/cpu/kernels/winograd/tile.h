// The register tiles of Winograd's product.
#pragma once

#include "cpu/kernels/winograd/balance.h"

namespace fl::cpu {
namespace {

// A tile of R rows by V vectors holds R * V sums, 3 * V vectors of B, two of A and the two factors:
// 11 by 2, or 4 by 4. The tall kind asks less of L2, and takes a panel in two passes.
constexpr int kMostOnePassRows = 4;

// One panel over one block of k.
struct PairTile {
  FL_INLINE bool admits(const BalancedRow& row, int half) const {
    return row.scale <= demands[half].most_scale;
  }

  const float* b;
  int64_t depth;
  const float *scales, *minus_excess;
  Demands demands[2];
  const float* const* init;
  float* const* c;
  int64_t column, columns;
  const char* ahead;
  int64_t ahead_step;
};

// For kFetches: the tile prefetches its own weights, kLead k ahead, and runs on into `ahead`.
constexpr int kOwnWeights = 0;
constexpr int64_t kLead = 24;

// Pairs the first third of k with the second, and takes the last as it is. With each three k it
// prefetches kFetches times.
template <int kFetches, int R, int V>
FL_INLINE void sum_pairs(Floats (&sums)[R][V], const BalancedRow* a, const float* b, int64_t depth,
                         const char*& ahead, int64_t ahead_step) {
  const int64_t third = third_of(depth), lead = smaller(kLead, third);
  const auto at = [&](int n, int64_t k)
                      FL_LAMBDA { return (n / V * third + k) * kPanel + n % V * kLanes<float>; };
  const float* own = b + lead * kPanel;
  for (int64_t even = 0; even < third; even += 2)
    unroll<2>([&](auto odd) FL_LAMBDA {
      const int64_t k = even + odd;
      if (!odd && k == third - lead) own = reinterpret_cast<const float*>(ahead) - k * kPanel;
      Floats held[3][V];
      unroll<3 * V>([&](int n) FL_LAMBDA { held[n / V][n % V] = load(b + at(n, k)); });
      unroll<R>([&](int r) FL_LAMBDA {
        const Floats z = splat(a[r].thirds[2][k]);
        unroll<V>([&](int v) FL_LAMBDA { add_term(sums[r][v], z, held[2][v]); });
        const Floats x = splat(a[r].thirds[0][k]), y = splat(a[r].thirds[1][k]);
        unroll<V>([&](int v)
                      FL_LAMBDA { add_pair<odd>(sums[r][v], x, y, held[0][v], held[1][v]); });
        for (int n = r * kFetches / R; n < (r + 1) * kFetches / R; ++n, ahead += ahead_step)
          __builtin_prefetch(ahead);
        if constexpr (kFetches == kOwnWeights)
          for (int n = r * 3 * V / R; n < (r + 1) * 3 * V / R; ++n)
            __builtin_prefetch(own + at(n, k));
      });
    });
  for (int64_t k = third; k < depth - 2 * third; ++k)
    unroll<R * V>([&](int n) FL_LAMBDA {
      add_term(sums[n / V][n % V], splat(a[n / V].thirds[2][k]), load(b + at(2 * V + n % V, k)));
    });
}

// Bit 2 * r + half stands for half a panel of a tile's row r.
using Halves = uint32_t;

// Writes the rows whose sums stand out from the noise, and returns the others. With unrelated
// operands the largest of 32 sums is three times the noise, and one in millions is below it.
template <int kFirst, int R, int V>
FL_INLINE Halves write_half(const PairTile& tile, int half, const Floats (&sums)[R][V],
                            const BalancedRow* a, int64_t row) {
  const int64_t column = tile.column + half * kHalf, columns = tile.columns - half * kHalf;
  const float* const scales_at = tile.scales + half * kHalf;
  const Floats scales[] = {load(scales_at), load(scales_at + kLanes<float>)};
  const Floats noise = splat(tile.demands[half].noise);
  const float* const* const init = tile.init;
  float* const* const c = tile.c;
  Halves left = 0;
  const auto write = [&](bool adds, int64_t count) FL_LAMBDA {
    unroll<R>([&](int r) FL_LAMBDA {
      const Floats* const sum = sums[r] + kFirst;
      if (!tile.admits(a[r], half) ||
          !any_above(larger_magnitude(sum[0], sum[1]), noise + a[r].noise)) [[unlikely]]
        return void(left |= 1u << (2 * r + half));
      unroll<2>([&](int v) FL_LAMBDA {
        const int64_t at = column + v * kLanes<float>;
        const int64_t lanes = count - smaller(v * kLanes<float>, count);
        const Floats base = adds ? load_up_to(init[row + r] + at, lanes) : Floats{};
        store_up_to(c[row + r] + at, fused_multiply_add(sum[v], scales[v] * a[r].scale, base),
                    lanes);
      });
    });
  };
  if (columns >= kHalf) {
    init ? write(true, kHalf) : write(false, kHalf);
  } else if (columns > 0) {
    write(init, columns);
  }
  return left;
}

// Returns what it has left unwritten.
template <int R, int kFetches>
Halves multiply_pairs(const PairTile& tile, const BalancedRow* a, int64_t row) {
  constexpr int V = R <= kMostOnePassRows ? kPanelVectors : kPanelVectors / 2;
  const char* ahead = tile.ahead;
  Halves left = 0;
  for (int half = 0; half * kHalf < tile.columns; half += V / 2) {
    Floats sums[R][V];
    unroll<R * V>([&](int n) FL_LAMBDA {
      const int r = n / V, at = half * kHalf + n % V * kLanes<float>;
      sums[r][n % V] = load(tile.minus_excess + at) + a[r].minus_excess;
      if (tile.init) __builtin_prefetch(tile.init[row + r] + tile.column + at);
    });
    if constexpr (kFetches == kOwnWeights) {
      const int64_t done = (half + V / 2) * kHalf;
      ahead = done < tile.columns ? reinterpret_cast<const char*>(tile.b + done) : tile.ahead;
    }
    sum_pairs<kFetches>(sums, a, tile.b + half * kHalf, tile.depth, ahead, tile.ahead_step);
    unroll<V / 2>([&](auto n)
                      FL_LAMBDA { left |= write_half<2 * n>(tile, half + n, sums, a, row); });
  }
  return left;
}

// By rows - 1.
template <int kFetches>
struct PairTiles {
  constexpr PairTiles() {
    unroll<kMostPairRows>([&](auto r) { tiles[r] = multiply_pairs<r + 1, kFetches>; });
  }
  Halves (*tiles[kMostPairRows])(const PairTile&, const BalancedRow*, int64_t) = {};
};

template <int kFetches>
constexpr PairTiles<kFetches> kPairTiles;

}  // namespace
}  // namespace fl::cpu
