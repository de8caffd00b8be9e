// The product of rows with a packed matrix: the loops that feed the tiles.
#pragma once

#include "cpu/kernels/tile.h"

namespace fl::cpu {
namespace {

// The columns, cut into the strips that tiles go down: a panel each, or two if `wide`. A last strip
// that is too thin to fill the pipes joins the one before it, if one tile then takes all the rows.
// A single vector also joins unless that makes for short tiles over weights too deep for L1.
template <class F>
class Strips {
 public:
  FL_INLINE Strips(uint64_t vectors, int64_t rows, int64_t depth, bool wide)
      : wide_(wide), regular_(vectors / kPanelVectors >> wide), rest_(vectors & (width() - 1)) {
    if (regular_ == 0 || rest_ == 0 || rest_ > kPanelVectors) return;
    const int height = kTiles<F>.heights[width() + rest_ - 1];
    if (rows > height && (rest_ > 1 || (height < 4 && depth > 128))) return;
    --regular_;
    rest_ += width();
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

constexpr int64_t kMayFitL1 = 64 << 10, kSureToFitL2 = 512 << 10, kWellBeyondL2 = 1536 << 10,
                  kSureToFitL3 = 9 << 20;

// With more tiles than this to a block, they do better to share the prefetching of the next one.
constexpr int kMostLedTiles = 2;

// What tiles prefetch.
enum class Fetch {
  kNextBlock,  // Each a share of the next block of weights. The shortest tiles have no time for it.
  kUpcoming,   // Each a share of the caller's upcoming memory.
  kOwn,        // The first tile its own weights, a little ahead.
};

// `bytes` are this product's weights, and `swept` all that pass between two readings of them.
template <class T>
FL_INLINE Fetch choose_fetch(const Product<T>& p, int64_t tiles, int64_t bytes, int64_t swept) {
  // Nearer than L3 and further, the hardware's own prefetcher does better alone.
  if (p.rows <= kMostStreamingRows)
    return swept > kWellBeyondL2 && swept <= kSureToFitL3 ? Fetch::kOwn : Fetch::kNextBlock;
  if (p.upcoming.data && bytes <= kSureToFitL2) return Fetch::kUpcoming;
  return tiles <= kMostLedTiles && swept > kSureToFitL2 ? Fetch::kOwn : Fetch::kNextBlock;
}

// Where A is strided, a tile reads a line of it for every k. Under a tile of three rows, that line
// and B's are more than L2 delivers, so blocks are then short enough for both to stay in L1.
template <class F>
FL_INLINE int64_t depth_from(const Product<typename F::Scalar>& p, int64_t k) {
  constexpr int64_t kStaysInL1 = 96;
  if (TileTable<F>::kRows <= 3 && p.a_step != 1) return even_block(p.depth, k, kStaysInL1, 1);
  return block_depth(p.depth, k);
}

// Each block of each strip is fetched once, and meets every row from L2.
template <class F>
void product(const Product<typename F::Scalar>& p, const Panels& panels) {
  constexpr int kVector = kLanes<typename F::Scalar>, kWidth = kPanelVectors * kVector;
  constexpr int kGroupBytes = kPanelVectors * F::kBytes;
  if (p.rows == 0) return;
  const bool whole_depth = p.depth == panels.depth;
  F::Rows::prepare(p, panels.scratch, whole_depth);
  const int64_t bytes = ceil_div(p.columns, kWidth) * panels.stride;
  const int64_t swept = larger(bytes, p.swept_bytes);

  // From L2 and L3, plain weights arrive no faster than one panel's four sums take them, and arrive
  // best as a single stream.
  const bool wide = p.rows <= TileTable<F>::height(kWideVectors) &&
                    (F::kGroup > 1 || F::kBytes < 64 || bytes <= kMayFitL1 || swept > kSureToFitL3);
  const Strips<F> strips(ceil_div(p.columns, kVector), p.rows, p.depth, wide);
  const Stack usual(p.rows, TileTable<F>::kRows);

  const Fetch fetch = choose_fetch(p, usual.tiles, bytes, swept);
  int64_t ahead_step = 0;
  if (fetch == Fetch::kUpcoming) {
    ahead_step = smaller(64, ceil_div(p.upcoming.bytes, usual.tiles * bytes / kGroupBytes + 1));
  } else if (fetch == Fetch::kNextBlock) {
    ahead_step = usual.tiles == 1 ? 64 : smaller(64, ceil_div(kGroupBytes, usual.tiles));
  }
  const char* ahead = static_cast<const char*>(p.upcoming.data);
  const auto block = [&](int64_t strip, int64_t k) FL_LAMBDA {
    return panels.data + strips.panel(strip) * panels.stride +
           (p.first_k + k) / F::kGroup * kGroupBytes;
  };

  for (int64_t left = strips.count() - 1; left >= 0; --left) {
    const int64_t strip = p.descending ? left : strips.count() - 1 - left;
    const int64_t next_strip = left == 0 ? strip : p.descending ? strip - 1 : strip + 1;
    const int64_t column = strips.panel(strip) * kWidth, vectors = strips.vectors(strip);
    const int height = kTiles<F>.heights[vectors - 1];
    const Stack stack = height == TileTable<F>::kRows ? usual : Stack(p.rows, height);
    Levels levels = panels.levels;
    int64_t k = 0;
    do {
      const int64_t depth = depth_from<F>(p, k), lead = p.first_k % F::kGroup;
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
      if (fetch != Fetch::kUpcoming) ahead = k < p.depth ? block(strip, k) : block(next_strip, 0);
      for (int64_t index = 0, row = 0; index < stack.tiles; ++index) {
        const int64_t rows = stack.rows(index);
        tile.next_b = fetch == Fetch::kOwn && index == 0 ? ahead : nullptr;
        tile.ahead = ahead;
        kTiles<F>.tiles[vectors - 1][rows - 1](tile, row);
        ahead += tile.groups * ahead_step;
        row += rows;
      }
    } while (k < p.depth);
  }
}

}  // namespace
}  // namespace fl::cpu
