// Conversions between float panels and the narrow formats, for packing.
#pragma once

#include <bit>
#include <vector>

#include "core/view.h"
#include "cpu/kernels.h"

namespace fl::cpu {

inline float from_bfloat16(std::uint16_t bits) {
  return std::bit_cast<float>(uint32_t{bits} << 16);
}

inline float from_float16(std::uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fff;
  const float size =
      magnitude < 0x400
          ? static_cast<float>(magnitude) * 0x1p-24f
          : std::bit_cast<float>((magnitude << 13) + ((magnitude < 0x7c00 ? 112u : 224u) << 23));
  return bits & 0x8000 ? -size : size;
}

// Rewrites one float panel, [depth][width], as [depth / group][width][group]. For kInt8, `scales`
// heads a column of rows `stride` apart, whose others receive the sums of each block of k.
void narrow_panel(Format format, char* to, float* scales, int64_t stride, const float* from,
                  int64_t depth, int64_t width, int group);

// A 16-bit matrix as floats that each hold two k, which packing can move without looking at them.
// It goes through `storage` unless its rows already are whole, aligned pairs.
View as_pairs(const View& matrix, std::vector<float>& storage);

// Rewrites a panel of such pairs with a group of 1.
void unpair_panel(char* to, const float* from, int64_t depth, int64_t width);

}  // namespace fl::cpu
