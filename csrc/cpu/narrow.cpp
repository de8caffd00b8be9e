#include "cpu/narrow.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "core/error.h"

namespace fl::cpu {
namespace {

using std::uint16_t;
using std::uint8_t;

// A contiguous float32 matrix of the given shape in `storage`, zeroed.
View in_storage(View like, std::vector<float>& storage) {
  storage.assign(like.count(), 0);
  like.data = storage.data();
  like.dtype = DType::kFloat32;
  like.strides[0] = like.shape[1];
  like.strides[1] = 1;
  return like;
}

// Both round to nearest, ties to even.
uint16_t to_bfloat16(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return static_cast<uint16_t>(std::isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

uint16_t to_float16(float x) {
  const float size = std::fabs(x);
  if (std::isnan(x)) return 0x7e00;
  if (size >= 65520) fail(Fault::kValue, "weights must fit float16, up to 65504, got ", x);
  const auto bits = std::bit_cast<uint32_t>(size);
  const uint32_t magnitude = size < 0x1p-14f
                                 ? static_cast<uint32_t>(std::lrint(size * 0x1p24f))
                                 : (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  return static_cast<uint16_t>(magnitude | (std::signbit(x) ? 0x8000 : 0));
}

template <class Narrow, class Convert>
void regroup(char* to, const float* from, int64_t depth, int64_t width, int group,
             Convert convert) {
  auto* out = reinterpret_cast<Narrow*>(to);
  for (int64_t first = 0; first < depth; first += group)
    for (int64_t n = 0; n < width; ++n)
      for (int64_t k = first; k < first + group; ++k)
        *out++ = convert(k < depth ? from[k * width + n] : 0.0f, n);
}

}  // namespace

void narrow_panel(Format format, char* to, float* scales, int64_t stride, const float* from,
                  int64_t depth, int64_t width, int group) {
  if (format == Format::kBFloat16)
    return regroup<uint16_t>(to, from, depth, width, group,
                             [](float x, int64_t) { return to_bfloat16(x); });
  if (format == Format::kFloat16)
    return regroup<uint16_t>(to, from, depth, width, group,
                             [](float x, int64_t) { return to_float16(x); });
  std::fill_n(scales, width, 0.0f);
  for (int64_t k = 0; k < depth; ++k)
    for (int64_t n = 0; n < width; ++n) {
      const float x = from[k * width + n];
      if (!std::isfinite(x)) fail(Fault::kValue, "weights must be finite for int8, got ", x);
      scales[n] = std::max(scales[n], std::fabs(x) / 127);
    }
  const auto level = [&](float x, int64_t n) {
    return std::clamp(scales[n] > 0 ? std::lrint(x / scales[n]) : 0, -127L, 127L);
  };
  regroup<uint8_t>(to, from, depth, width, group,
                   [&](float x, int64_t n) { return static_cast<uint8_t>(128 + level(x, n)); });
  float* sums = scales;
  int64_t k = 0;
  do {
    std::fill_n(sums += stride, width, 0.0f);
    for (const int64_t end = k + block_depth(depth, k); k < end; ++k)
      for (int64_t n = 0; n < width; ++n)
        sums[n] += static_cast<float>(level(from[k * width + n], n));
  } while (k < depth);
}

View as_pairs(const View& matrix, std::vector<float>& storage) {
  View pairs = matrix;
  pairs.shape[1] = ceil_div(matrix.shape[1], 2);
  pairs.strides[0] /= 2;
  if (matrix.strides[1] == 1 && (matrix.shape[1] | matrix.strides[0]) % 2 == 0 &&
      reinterpret_cast<uintptr_t>(matrix.data) % sizeof(float) == 0)
    return pairs;
  pairs = in_storage(pairs, storage);
  for (int64_t row = 0; row < matrix.shape[0]; ++row)
    for (int64_t k = 0; k < matrix.shape[1]; ++k)
      std::memcpy(reinterpret_cast<char*>(pairs.at<float>(row)) + 2 * k,
                  matrix.at<uint16_t>(row, k), 2);
  return pairs;
}

void unpair_panel(char* to, const float* from, int64_t depth, int64_t width) {
  auto* out = reinterpret_cast<uint16_t*>(to);
  for (int64_t k = 0; k < depth; ++k)
    for (int64_t n = 0; n < width; ++n)
      *out++ =
          static_cast<uint16_t>(std::bit_cast<uint32_t>(from[k / 2 * width + n]) >> k % 2 * 16);
}

}  // namespace fl::cpu
