// The product of rows with a packed matrix: register tiles, and the loops that feed them.
#pragma once

#include "cpu/kernels/formats.h"

namespace fl::cpu {
namespace {

// A tile of R rows by V vectors needs R * V accumulators, one register for each operand on its
// shorter side, and one for the operand that passes by. Beside one panel that allows 6 rows with
// 32 registers and 3 with 16.
template <class F>
constexpr bool fits(int rows, int vectors) {
  return rows * vectors + (rows < vectors ? rows : vectors) + 1 + F::kSpare <= kRegisters;
}

template <class F>
constexpr int most_rows(int vectors) {
  int rows = 0;
  while (fits<F>(rows + 1, vectors)) ++rows;
  return rows;
}

// Two pipes with a latency of four to six cycles need a dozen independent sums, so the shortest
// tiles may span two panels, and a third at the end.
constexpr int kWideVectors = 2 * kPanelVectors, kMostVectors = 3 * kPanelVectors, kMostWideRows = 2;

// A tile this short waits for its weights, not for arithmetic.
constexpr int kMostStreamingRows = 2;

// How far ahead a tile prefetches its own weights, in bytes. They then wait in L1, and so are
// filled just once.
constexpr int64_t lead_bytes(int rows) { return rows <= kMostStreamingRows ? 1024 : 4096; }

template <class F>
struct Tile {
  using T = typename F::Scalar;
  typename F::Rows a;
  const T* const* init;
  T* const* c;
  const char* b;
  int64_t groups;  // Of k.
  int64_t panel_stride;
  Levels levels;
  int64_t column, last_lanes;  // The first column, and how much of the last vector exists.
  bool streams;                // Whether the weights come from beyond L2.
  const char* next_b;          // If given, the tile prefetches its weights and runs on into these.
  const char* ahead;           // If not, it prefetches a little of this at each k.
  int64_t ahead_step;
};

template <class F, int R, int V>
void multiply_tile(const Tile<F>& tile, int64_t row) {
  using T = typename F::Scalar;
  typename F::Sum sums[R][V];
  const char* a[R];
  unroll<R>([&](int r) FL_LAMBDA {
    a[r] = tile.a[row + r];
    unroll<V>([&](int v) FL_LAMBDA { sums[r][v] = typename F::Sum{}; });
  });

  // Beside weights that large, the sums' own memory is far away too.
  if (tile.streams)
    for (int r = 0; r < R; ++r)
      unroll<ceil_div(V * kVectorBytes, 64)>([&](int line) FL_LAMBDA {
        const int64_t at = tile.column + line * 64 / sizeof(T);
        if (tile.init) __builtin_prefetch(tile.init[row + r] + at);
        __builtin_prefetch(tile.c[row + r] + at, 1);
      });

  const char *b = tile.b, *ahead = tile.ahead;
  const int64_t panel_stride = tile.panel_stride, a_step = tile.a.step, step = tile.ahead_step;
  const auto address = [&](int v) FL_LAMBDA {
    return b + v / kPanelVectors * panel_stride + v % kPanelVectors * F::kBytes;
  };
  const auto weights = [&](int v) FL_LAMBDA { return F::weights(address(v)); };
  const char* const end = b + tile.groups * kPanelVectors * F::kBytes;
  int64_t k = 0;
  const auto add_group = [&]() FL_LAMBDA {
    if constexpr (R < V) {
      decltype(F::broadcast(b)) held[R];
      unroll<R>([&](int r) FL_LAMBDA { held[r] = F::broadcast(a[r] + k); });
      unroll<V>([&](int v) FL_LAMBDA {
        auto passing = weights(v);
        if constexpr (R > 1) keep_in_register(passing);
        unroll<R>([&](int r)
                      FL_LAMBDA { sums[r][v] = F::multiply_add(sums[r][v], held[r], passing); });
      });
    } else {
      decltype(weights(0)) held[V];
      unroll<V>([&](int v) FL_LAMBDA { held[v] = weights(v); });
      unroll<R>([&](int r) FL_LAMBDA {
        const auto passing = F::broadcast(a[r] + k);
        unroll<V>([&](int v)
                      FL_LAMBDA { sums[r][v] = F::multiply_add(sums[r][v], passing, held[v]); });
      });
    }
    k += a_step, b += kPanelVectors * F::kBytes;
  };
  if (tile.next_b) {
    const int64_t lead = smaller(lead_bytes(R), end - b);
    for (int64_t distance = lead; b != end; add_group()) {
      if (b == end - lead) distance = tile.next_b - b;
      unroll<ceil_div(V * F::kBytes, 64)>([&](int line) FL_LAMBDA {
        __builtin_prefetch(address(line * 64 / F::kBytes) + distance);
      });
    }
  } else {
    for (; b != end; add_group())
      if constexpr (R > kMostStreamingRows) __builtin_prefetch(ahead), ahead += step;
  }

  const int64_t column = tile.column, last_lanes = tile.last_lanes;
  // Before any store, so that what rows and columns have in common is loaded once.
  Vector<T> results[R][V];
  unroll<R>([&](int r) FL_LAMBDA {
    unroll<V>([&](int v) FL_LAMBDA {
      results[r][v] = F::finish(sums[r][v], a[r], tile.levels, column + v * kLanes<T>);
      keep_in_register(results[r][v]);  // Or only some tiles would fuse it with the sum below.
    });
  });
  unroll<R>([&](int r) FL_LAMBDA {
    const T* init = tile.init ? tile.init[row + r] + column : nullptr;
    T* c = tile.c[row + r] + column;
    unroll<V>([&](int v) FL_LAMBDA {
      const int64_t at = v * kLanes<T>, lanes = v == V - 1 ? last_lanes : kLanes<T>;
      Vector<T> result = results[r][v];
      if (init) result += load_up_to(init + at, lanes);
      store_up_to(c + at, result, lanes);
    });
  });
}

template <class F>
struct TileTable {
  static constexpr int kRows = most_rows<F>(kPanelVectors);

  static constexpr int height(int vectors) {
    if (vectors <= kPanelVectors) return kRows;
    return smaller(most_rows<F>(vectors), vectors == kPanelVectors + 1 ? kRows : kMostWideRows);
  }

  constexpr TileTable() {
    unroll<kMostVectors>([&](auto v) {
      constexpr int kVectors = v + 1;
      heights[v] = height(kVectors);
      unroll<height(kVectors)>([&](auto r) { tiles[v][r] = multiply_tile<F, r + 1, kVectors>; });
    });
  }

  // Both by vectors - 1, and the tiles then by rows - 1.
  int heights[kMostVectors] = {};
  void (*tiles[kMostVectors][kRows])(const Tile<F>&, int64_t) = {};
};

template <class F>
constexpr TileTable<F> kTiles;

// The columns, cut into the strips that tiles go down: a panel each, or two if `wide`. A last strip
// that is too thin to fill the pipes joins the one before it.
template <class F>
class Strips {
 public:
  FL_INLINE Strips(uint64_t vectors, int64_t rows, bool wide)
      : wide_(wide), regular_(vectors / kPanelVectors >> wide), rest_(vectors & (width() - 1)) {
    if (regular_ > 0 && rest_ > 0 && rest_ <= kPanelVectors &&
        (rest_ == 1 || rows <= kTiles<F>.heights[width() + rest_ - 1])) {
      --regular_;
      rest_ += width();
    }
  }

  FL_INLINE int64_t count() const { return regular_ + (rest_ > 0); }
  FL_INLINE int64_t panel(int64_t strip) const { return strip << wide_; }
  FL_INLINE int64_t vectors(int64_t strip) const { return strip == regular_ ? rest_ : width(); }

 private:
  FL_INLINE int64_t width() const { return kPanelVectors << wide_; }

  bool wide_;
  int64_t regular_, rest_;
};

// Rows, cut into tiles of near-equal height.
struct Stack {
  FL_INLINE Stack(int64_t rows, int height) : tiles(1), least_rows(rows), taller_tiles(0) {
    if (rows <= height) return;
    tiles = ceil_div(rows, height);
    least_rows = rows / tiles;
    taller_tiles = rows % tiles;
  }
  FL_INLINE int64_t rows(int64_t tile) const { return least_rows + (tile < taller_tiles); }

  int64_t tiles, least_rows, taller_tiles;
};

constexpr int64_t kMayFitL1 = 64 << 10, kSureToFitL2 = 512 << 10, kSureToFitL3 = 9 << 20;
// With more tiles than this to a block, they do better to share the prefetching of the next one.
constexpr int kMostLedTiles = 2;

// Each block of each strip is fetched once and meets every row from L2, while the next one is
// prefetched.
template <class F>
void product(const Product<typename F::Scalar>& p, const Panels& panels) {
  constexpr int kVector = kLanes<typename F::Scalar>, kWidth = kPanelVectors * kVector;
  constexpr int kGroupBytes = kPanelVectors * F::kBytes;
  if (p.rows == 0) return;
  const bool whole_depth = p.depth == panels.depth;
  F::Rows::prepare(p, panels.scratch, whole_depth);
  const int64_t bytes = ceil_div(p.columns, kWidth) * panels.stride;

  // Plain weights arrive from L2 no faster than one panel's four sums take them, and arrive best as
  // a single stream.
  const int64_t swept = larger(bytes, p.swept_bytes);
  const bool wide = p.rows <= TileTable<F>::height(kWideVectors) &&
                    (F::kGroup > 1 || F::kBytes < 64 || bytes <= kMayFitL1 || swept > kSureToFitL3);
  const Strips<F> strips(ceil_div(p.columns, kVector), p.rows, wide);
  const Stack usual(p.rows, TileTable<F>::kRows);

  const bool fetches_upcoming =
      p.upcoming.data && p.rows > kMostStreamingRows && bytes <= kSureToFitL2;
  const bool leads =
      p.rows <= kMostStreamingRows
          ? swept > kSureToFitL2 && swept <= kSureToFitL3
          : !fetches_upcoming && usual.tiles <= kMostLedTiles && swept > kSureToFitL2;
  const int64_t ahead_step =
      leads ? 0
      : fetches_upcoming
          ? smaller(64, ceil_div(p.upcoming.bytes, usual.tiles * bytes / kGroupBytes + 1))
      : usual.tiles == 1 ? 64
                         : smaller(64, ceil_div(kGroupBytes, usual.tiles));
  const char* ahead = static_cast<const char*>(p.upcoming.data);
  const auto block = [&](int64_t strip, int64_t k) FL_LAMBDA {
    return panels.data + strips.panel(strip) * panels.stride +
           (p.first_k + k) / F::kGroup * kGroupBytes;
  };

  for (int64_t left = strips.count() - 1; left >= 0; --left) {
    const int64_t strip = p.descending ? left : strips.count() - 1 - left;
    const int64_t next_strip = left == 0 ? strip : p.descending ? strip - 1 : strip + 1;
    const int64_t column = strips.panel(strip) * kWidth, vectors = strips.vectors(strip);
    const Stack stack =
        vectors <= kPanelVectors ? usual : Stack(p.rows, kTiles<F>.heights[vectors - 1]);
    Levels levels = panels.levels;
    int64_t k = 0;
    do {
      const int64_t depth = block_depth(p.depth, k), lead = p.first_k % F::kGroup;
      Tile<F> tile{.a = {p, panels.scratch, k},
                   .init = k == 0 ? p.init : p.c,
                   .c = p.c,
                   .b = block(strip, k),
                   .groups = depth ? ceil_div(lead + depth, F::kGroup) : 0,
                   .panel_stride = panels.stride,
                   .levels = levels,
                   .column = p.first_column + column,
                   .last_lanes = p.columns - column - (vectors - 1) * kVector,
                   .streams = bytes > kSureToFitL2,
                   .ahead_step = ahead_step};
      k += depth;
      if (whole_depth) levels.sums += levels.block_stride;
      if (!fetches_upcoming) ahead = k < p.depth ? block(strip, k) : block(next_strip, 0);
      for (int64_t index = 0, row = 0; index < stack.tiles; ++index) {
        const int64_t rows = stack.rows(index);
        tile.next_b = leads && index == 0 ? ahead : nullptr;
        tile.ahead = ahead;
        kTiles<F>.tiles[vectors - 1][rows - 1](tile, row);
        ahead += tile.groups * ahead_step;
        row += rows;
      }
    } while (k < p.depth);
  }
}

template <class F>
constexpr ProductKernel<typename F::Scalar> kProduct{product<F>, F::kGroup};

}  // namespace
}  // namespace fl::cpu
