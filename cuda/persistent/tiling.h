// The geometry of the persistent kernels, which the plan and the kernels both compute from.
//
// A team of blocks takes some rows of the batch through all steps of one direction. Each block owns
// `units` hidden units: it holds their 4 * units rows of w_hh in registers, and each of its threads
// holds the state of one unit of one row. A step multiplies that slice of the weights by
//
//   forward    h of all units, which the team has gathered; the sums are the block's own gates.
//   backward   the gradient of the block's own gates; the sums, for all units, go to their owners.
#pragma once

#include <iterator>

#include "cuda/types.h"

namespace fl::cuda {

enum class Tier { kSteps, kSingleStep, kBlock, kCluster, kGrid };
enum class Pass { kForward, kBackward };

// kFloat32 splits each factor into two TF32 numbers.
enum class Format { kFloat16, kBFloat16, kTf32, kFloat32 };

template <Format kFormat>
using ElementOf =
    std::conditional_t<kFormat == Format::kFloat16, Half,
                       std::conditional_t<kFormat == Format::kBFloat16, BFloat16, float>>;

FL_INLINE constexpr int size_of(Format format) { return format < Format::kTf32 ? 2 : 4; }

// One mma multiplies [kTileRows, kTileWords] of the weights by kTileBatch rows of the batch.
inline constexpr int kTileRows = 16, kTileWords = 8, kTileBatch = 8;
inline constexpr int kWordBytes = 4;

struct Tiling {
  Tier tier;
  int element_bytes;
  int units;      // Per block.
  int reach;      // The largest hidden size. Smaller ones are padded with zeros.
  int splits[2];  // By Pass: how many warps share the depth of one sum.
};

// The weights take units * reach * element_bytes / 256 of a thread's 255 registers, and the rest of
// a step needs about 100. More splits mean fewer reads of the operand, and more partial sums.
inline constexpr Tiling kTilings[] = {
    {Tier::kBlock, 2, 64, 64, {1, 4}},     // 32 registers
    {Tier::kBlock, 2, 128, 128, {1, 4}},   // 128
    {Tier::kCluster, 2, 32, 256, {2, 1}},  // 64
    {Tier::kCluster, 2, 32, 512, {4, 1}},  // 128
    {Tier::kGrid, 2, 16, 512, {4, 1}},     // 64
    {Tier::kGrid, 2, 16, 1024, {8, 1}},    // 128
    {Tier::kGrid, 2, 12, 1536, {8, 1}},    // 144, on 128 of an H100's 132 processors
    {Tier::kBlock, 4, 64, 64, {1, 4}},     // 64
    {Tier::kCluster, 4, 32, 128, {2, 1}},  // 64
    {Tier::kCluster, 4, 32, 256, {4, 1}},  // 128
    {Tier::kGrid, 4, 16, 256, {4, 1}},     // 64
    {Tier::kGrid, 4, 16, 512, {8, 1}},     // 128
    {Tier::kGrid, 4, 8, 768, {8, 1}},      // 96
    {Tier::kGrid, 4, 8, 1024, {8, 1}},     // 128
};
inline constexpr int kTilingCount = std::size(kTilings);

// One step's product. Warp w has band w / splits of its rows and part w % splits of its depth.
struct BlockProduct {
  FL_INLINE constexpr BlockProduct(const Tiling& tiling, Pass pass)
      : rows(pass == Pass::kForward ? kGates * tiling.units : tiling.reach),
        words((pass == Pass::kForward ? tiling.reach : kGates * tiling.units) *
              tiling.element_bytes / kWordBytes),
        splits(tiling.splits[static_cast<int>(pass)]),
        row_tiles(rows / kTileRows / (kWarps / splits)),
        depth_tiles(words / kTileWords / splits) {}

  // The weights are packed as [block, row tile, depth tile, thread] packets.
  FL_INLINE constexpr int packets_per_thread() const { return row_tiles * depth_tiles; }

  // Between the operand's rows. An odd number of tiles puts four rows' fragments in distinct banks.
  FL_INLINE constexpr int operand_stride() const { return (words / kTileWords | 1) * kTileWords; }

  int rows, words, splits;
  int row_tiles, depth_tiles;  // Per warp.
};

struct Team {
  // Sums travel as quads: two neighbouring rows of the product, by a pair of rows of the batch.
  FL_INLINE constexpr int pairs() const { return (rows + 1) / 2; }

  int blocks = 0;
  int rows = 0;  // Of the batch.
};

// A block's memory. Sizes and offsets are in packets.
//
//   shared    two mbarriers | outbox | operands [copy, row, word] | sums [copy, part, pair, quad]
//   mailbox   in global memory, twice for each grid team: what all its blocks hand over at one step
struct Layout {
  static constexpr int kPacketWords = sizeof(Packet) / kWordBytes;
  static constexpr int kOutbox = 1, kOperands = kOutbox + kThreads / kPacketWords;

  FL_INLINE constexpr Layout(const Tiling& tiling, Pass pass, Team team) {
    const BlockProduct product(tiling, pass);
    const bool forward = pass == Pass::kForward, cluster = tiling.tier == Tier::kCluster;
    operand_stride = product.operand_stride() / kPacketWords;
    operand = team.rows * operand_stride;
    sums_offset = kOperands + (cluster || !forward ? 2 : 1) * operand;

    // Two quads of padding spread a warp's stores over the banks. A grid's backward sums need none,
    // since they are copied whole from its mailbox.
    quads = (forward ? kGates * tiling.units : tiling.units) / 2;
    pair_stride = quads + (forward || tiling.tier != Tier::kGrid ? 2 : 0);
    parts = (forward ? 1 : team.blocks) * product.splits;
    sums = parts * team.pairs() * pair_stride;
    shared = sums_offset + (cluster && !forward ? 2 : 1) * sums;
    if (tiling.tier == Tier::kGrid)
      mailbox = forward ? operand : parts * team.pairs() * team.blocks * quads;
  }

  FL_INLINE constexpr int shared_bytes() const { return shared * sizeof(Packet); }

  int operand_stride = 0, operand = 0;
  int quads = 0, pair_stride = 0, parts = 0, sums = 0, sums_offset = 0;
  int shared = 0, mailbox = 0;
};

}  // namespace fl::cuda
