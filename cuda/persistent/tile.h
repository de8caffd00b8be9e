// A warp's share of the recurrent weights, in registers, and its product with an operand.
#pragma once

#include <numeric>

#include "cuda/device.h"
#include "cuda/persistent/tiling.h"

namespace fl::cuda {

// A sum may run in any order, and a tile's rows may be any rows. So mma's word q + 4j is taken to
// be word 2q + j of the tile, which makes a lane's part of the operand one load; and its row g + 8i
// to be row 2g + i, which makes a lane's results one quad.
struct Fragment {
  // Of register `index` of a thread's packet (row_tile, depth_tile) of the weights.
  FL_DEVICE Fragment(const BlockProduct& product, int thread, int row_tile, int depth_tile,
                     int index) {
    const int warp = thread / kWarpSize, g = thread % kWarpSize / 4, q = thread % 4;
    row = (warp / product.splits * product.row_tiles + row_tile) * kTileRows + 2 * g + index % 2;
    word =
        (warp % product.splits * product.depth_tiles + depth_tile) * kTileWords + 2 * q + index / 2;
  }

  int row, word;
};

// Tensor cores drop the bits that TF32 lacks, so factors are rounded first.
template <Format kFormat>
FL_DEVICE ElementOf<kFormat> as_factor(ElementOf<kFormat> x) {
  if constexpr (kFormat == Format::kTf32) {
    return to_tf32(x);
  } else {
    return x;
  }
}

// The two TF32 parts of a float32 weight hold 22 of its 24 bits.
template <Format kFormat>
FL_DEVICE ElementOf<kFormat> as_weight(ElementOf<kFormat> x) {
  if constexpr (kFormat == Format::kFloat32) {
    return x == x ? float_of((bits_of(x) + 2) & ~3u) : x;
  } else {
    return as_factor<kFormat>(x);
  }
}

template <Format kFormat>
class Accumulator {
 public:
  FL_DEVICE void add(Packet a, Vector<uint32_t, 2> b, int) { mma<ElementOf<kFormat>>(sum_, a, b); }
  FL_DEVICE Quad sum() const { return sum_; }

 private:
  Quad sum_{};
};

// Float32 from three TF32 products. Tensor cores truncate as they add, which would bias a long sum,
// so the large product is added outside them (Ootomo and Yokota, 2022).
template <>
class Accumulator<Format::kFloat32> {
 public:
  FL_DEVICE void add(Packet a, Vector<uint32_t, 2> b, int zero) {
    constexpr uint32_t kTf32Bits = 0xffffe000, kHalfUlp = 0x1000;
    Packet a_low;  // The high part is `a` itself, as tensor cores read it.
    FL_UNROLL()
    for (int i = 0; i < 4; ++i) a_low[i] = difference(a[i], a[i] & (kTf32Bits + zero));
    Vector<uint32_t, 2> b_high, b_low;
    FL_UNROLL()
    for (int i = 0; i < 2; ++i) {
      b_high[i] = (b[i] + kHalfUlp) & kTf32Bits;  // This may lose a NaN, but b_low keeps it.
      b_low[i] = difference(b[i], b_high[i]);
    }
    Quad large{};
    mma<float>(large, a, b_high);
    mma<float>(small_, a_low, b_high);
    mma<float>(small_, a, b_low);
    FL_UNROLL()
    for (int i = 0; i < 4; ++i) large_[i] += large[i];
  }

  FL_DEVICE Quad sum() const {
    return {large_[0] + small_[0], large_[1] + small_[1], large_[2] + small_[2],
            large_[3] + small_[3]};
  }

 private:
  static FL_DEVICE uint32_t difference(uint32_t a, uint32_t b) {
    return bits_of(float_of(a) - float_of(b));
  }

  Quad large_{}, small_{};
};

template <Format kFormat, Tiling kTiling, Pass kPass>
class Tile {
  static constexpr int kRowTiles = BlockProduct(kTiling, kPass).row_tiles;
  static constexpr int kDepthTiles = BlockProduct(kTiling, kPass).depth_tiles;
  // Row tiles in flight: enough to cover mma's latency, few enough to leave their sums room.
  static constexpr int kBand = kFormat == Format::kFloat32 ? std::gcd(kRowTiles, 2)
                               : kRowTiles % 3 == 0        ? 3
                                                           : std::gcd(kRowTiles, 4);

 public:
  // `block` counts through the blocks of both directions.
  FL_DEVICE Tile(const Packet* packed, int block) {
    packed += block * kRowTiles * kDepthTiles * kThreads + thread_index();
    FL_UNROLL()
    for (int m = 0; m < kRowTiles; ++m) {
      FL_UNROLL()
      for (int k = 0; k < kDepthTiles; ++k)
        weights_[m][k] = load<Packet>(packed + (m * kDepthTiles + k) * kThreads);
    }
  }

  // Multiplies by the team's rows of `operand`, in shared memory, and calls
  // `emit(split, pair, quad, sums)` with this thread's partial sums.
  template <class Emit>
  FL_DEVICE void multiply(const Packet* operand, Team team, Emit emit) const {
    constexpr BlockProduct kProduct(kTiling, kPass);
    const Fragment corner(kProduct, thread_index(), 0, 0, 0);
    FL_UNROLL(1)
    for (int first = 0; first < team.rows; first += kTileBatch) {
      // Columns past the team's last row repeat it, and nobody reads their sums.
      const int column = first + lane_index() / 4, pair = first / 2 + lane_index() % 4;
      const uint32_t* const words =
          reinterpret_cast<const uint32_t*>(operand) + corner.word +
          (column < team.rows ? column : team.rows - 1) * kProduct.operand_stride();
      // The compiler cannot tell that this never changes. If it could, it would split float32
      // weights ahead of the time loop, and spill the halves.
      const int zero = first / (2 * kThreads);
      FL_UNROLL()
      for (int band = 0; band < kRowTiles; band += kBand) {
        Accumulator<kFormat> sums[kBand];
        FL_UNROLL()
        for (int k = 0; k < kDepthTiles; ++k) {
          const auto b = load<Vector<uint32_t, 2>>(words + k * kTileWords);
          FL_UNROLL()
          for (int m = 0; m < kBand; ++m) sums[m].add(weights_[band + m][k], b, zero);
        }
        FL_UNROLL()
        for (int m = 0; m < kBand; ++m)
          if (pair < team.pairs())
            emit(warp_index() % kProduct.splits, pair, corner.row / 2 + (band + m) * kTileRows / 2,
                 sums[m].sum());
      }
    }
  }

 private:
  Packet weights_[kRowTiles][kDepthTiles];
};

}  // namespace fl::cuda
