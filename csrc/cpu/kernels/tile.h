// The register tiles of the plain product.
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

constexpr int kMostRows = 6;  // Of any tile: each takes a register for its pointer.

// Two pipes with a latency of four to six cycles need a dozen independent sums, so the shortest
// tiles may span two panels, and a third at the end.
constexpr int kWideVectors = 2 * kPanelVectors, kMostWideRows = 2;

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

// Where vector `v` of a tile's weights is, from the first.
template <class F>
FL_INLINE int64_t vector_offset(int v, int64_t panel_stride) {
  return v / kPanelVectors * panel_stride + v % kPanelVectors * F::kBytes;
}

// A vector with several uses is loaded once, not again as a part of each.
template <int kUses, class Operand>
FL_INLINE Operand shared_by(Operand operand) {
  if constexpr (kUses > 1 && sizeof operand == kVectorBytes) keep_in_register(operand);
  return operand;
}

// sums[r][v] += left(r) * right(v). One side is held in registers while the other passes by.
template <class F, int R, int V, class Left, class Right>
FL_INLINE void add_outer_product(typename F::Sum (&sums)[R][V], Left left, Right right) {
  if constexpr (R < V && sizeof(left(0)) == kVectorBytes) {
    decltype(left(0)) held[R];
    unroll<R>([&](int r) FL_LAMBDA { held[r] = shared_by<V>(left(r)); });
    unroll<V>([&](int v) FL_LAMBDA {
      const auto passing = shared_by<R>(right(v));
      unroll<R>([&](int r)
                    FL_LAMBDA { sums[r][v] = F::multiply_add(sums[r][v], held[r], passing); });
    });
  } else {
    decltype(right(0)) held[V];
    unroll<V>([&](int v) FL_LAMBDA { held[v] = shared_by<R>(right(v)); });
    unroll<R>([&](int r) FL_LAMBDA {
      const auto passing = shared_by<V>(left(r));
      unroll<V>([&](int v)
                    FL_LAMBDA { sums[r][v] = F::multiply_add(sums[r][v], passing, held[v]); });
    });
  }
}

// One group of k, which is `k` bytes along each row of A.
template <class F, int R, int V>
FL_INLINE void add_group(typename F::Sum (&sums)[R][V], const char* const (&a)[R], int64_t k,
                         const char* b, int64_t panel_stride) {
  add_outer_product<F>(
      sums, [&](int r) FL_LAMBDA { return F::broadcast(a[r] + k); },
      [&](int v) FL_LAMBDA { return F::weights(b + vector_offset<F>(v, panel_stride)); });
}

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
  constexpr int kGroupBytes = kPanelVectors * F::kBytes;
  const char* const end = b + tile.groups * kGroupBytes;
  if (tile.next_b) {
    const int64_t lead = smaller(lead_bytes(R), end - b);
    for (int64_t k = 0, distance = lead; b != end; k += a_step, b += kGroupBytes) {
      if (b == end - lead) distance = tile.next_b - b;
      unroll<ceil_div(V * F::kBytes, 64)>([&](int line) FL_LAMBDA {
        __builtin_prefetch(b + vector_offset<F>(line * 64 / F::kBytes, panel_stride) + distance);
      });
      add_group<F>(sums, a, k, b, panel_stride);
    }
  } else {
    for (int64_t k = 0; b != end; k += a_step, b += kGroupBytes) {
      if constexpr (R > kMostStreamingRows) __builtin_prefetch(ahead), ahead += step;
      add_group<F>(sums, a, k, b, panel_stride);
    }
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
  static constexpr int kRows = most_rows<F>(kPanelVectors);  // Beside a panel.

  static constexpr int height(int vectors) {
    return smaller(most_rows<F>(vectors), vectors <= kPanelVectors + 1 ? kMostRows : kMostWideRows);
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
  void (*tiles[kMostVectors][kMostRows])(const Tile<F>&, int64_t) = {};
};

template <class F>
constexpr TileTable<F> kTiles;

}  // namespace
}  // namespace fl::cpu
