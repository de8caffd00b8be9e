// Formats for dot-product instructions, which multiply several k per lane and need A narrowed too.
#pragma once

#include "cpu/kernels/formats.h"
#include "cpu/simd/dot.h"

namespace fl::cpu {
namespace {

// The rows, narrowed into the scratch a block of k at a time. Each follows a line of its own for
// what F::narrow notes about it, and is padded with zeros to whole groups at both ends.
template <class F>
struct NarrowRows {
  static constexpr int64_t kLine = 64, kItem = 4 / F::kGroup;
  static constexpr int64_t step = 4;

  static void prepare(const Product<float>& product, char* scratch, bool whole_depth) {
    const int64_t lead = product.first_k % F::kGroup * kItem;
    int64_t k = 0;
    do {
      const NarrowRows rows(product, scratch, k);
      const int64_t depth = block_depth(product.depth, k);
      for (int64_t row = 0; row < product.rows; ++row) {
        char* to = rows[row];
        __builtin_memset(to, 0, step);
        __builtin_memset(to + lead + depth * kItem, 0, step);
        F::narrow(product.a[row] + k, depth, to + lead, to - kLine, whole_depth);
      }
      k += depth;
    } while (k < product.depth);
  }

  FL_INLINE NarrowRows(const Product<float>& product, char* scratch, int64_t k) {
    const int64_t depth = block_depth(product.depth, 0);
    pitch = round_up(depth * kItem, kLine) + 2 * kLine;
    data = scratch + kLine + (k ? k / depth * product.rows * pitch : 0);
  }
  FL_INLINE char* operator[](int64_t row) const { return data + row * pitch; }

  char* data;
  int64_t pitch;
};

#ifdef FL_HAS_BFLOAT16_DOT
struct DotBFloat16 {
  using Scalar = float;
  using Sum = Floats;
  using Rows = NarrowRows<DotBFloat16>;
  static constexpr int kGroup = 2, kBytes = kVectorBytes, kSpare = 0;

  static FL_INLINE void narrow(const float* from, int64_t count, char* to, char*, bool) {
    for (int64_t k = 0; k < count; k += kLanes<float>)
      store_bfloat16(to + 2 * k, load_up_to(from + k, count - k));
  }
  static FL_INLINE Ints weights(const char* from) { return load_as<Ints>(from); }
  static FL_INLINE Ints broadcast(const char* from) { return splat(load_as<int32_t>(from)); }
  static FL_INLINE Sum multiply_add(Sum sum, Ints a, Ints b) { return dot_bfloat16(sum, a, b); }
  static FL_INLINE Floats finish(Sum sum, const char*, const Levels&, int64_t) { return sum; }
};
#endif

#ifdef FL_HAS_INT8_DOT
// Each row of A is mapped to +-127 on its own, so that sequences stay independent. The sums are
// exact: a block of k keeps them below 2^31.
struct DotInt8 {
  using Scalar = float;
  using Sum = Ints;
  using Rows = NarrowRows<DotInt8>;
  static constexpr int kGroup = 4, kBytes = kVectorBytes, kSpare = 0;

  // a = centre + scale * level
  struct Note {
    float centre, scale;
    int32_t excess;  // What the weights' offset adds to each sum.
  };

  // A centre other than 0 needs the sums of the weights, which are known for whole blocks only.
  static FL_INLINE void narrow(const float* from, int64_t count, char* to, char* note_at,
                               bool may_centre) {
    const auto lower = [](Floats a, Floats b) FL_LAMBDA { return at_most(a, b); };
    const auto higher = [](Floats a, Floats b) FL_LAMBDA { return at_least(a, b); };
    Floats low{}, high{};
    for (int64_t k = 0; k < count; k += kLanes<float>) {
      const Floats x = load_up_to(from + k, count - k);
      low = lower(low, x);
      high = higher(high, x);
    }
    low = higher(across_lanes(low, lower), splat(-0x1p100f));
    high = lower(largest_lane(high), splat(0x1p100f));
    const Floats centre = may_centre ? (high + low) * 0.5f : Floats{};
    const Floats reach = higher(higher(high - centre, centre - low), splat(0x1p-100f));

    const Floats to_levels = 127.0f / reach, rounder = splat(0x1.8p23f);
    Floats total{};  // Exact, and it carries any NaN to the scale.
    for (int64_t k = 0; k < count; k += kLanes<float>) {
      const Floats x = higher(lower(load_up_to(from + k, count - k), high), low);
      Floats rounded = (x - centre) * to_levels + rounder;
      if (count - k < kLanes<float>)
        rounded = lane_numbers<int32_t>() < static_cast<int32_t>(count - k) ? rounded : rounder;
      store_int8(to + k, Ints(rounded));
      total += rounded - rounder;
    }
    total = sum_of_lanes(total);
    const Note note{centre[0], reach[0] * (1.0f / 127) + total[0] * 0.0f,
                    kDotWeightOffset * static_cast<int32_t>(total[0] == total[0] ? total[0] : 0)};
    __builtin_memcpy(note_at, &note, sizeof note);
  }
  static FL_INLINE Ints weights(const char* from) { return load_int8_weights(from); }
  static FL_INLINE Ints broadcast(const char* from) { return splat(load_as<int32_t>(from)); }
  static FL_INLINE Sum multiply_add(Sum sum, Ints a, Ints b) { return dot_int8(sum, a, b); }
  static FL_INLINE Floats finish(Sum sum, const char* row, const Levels& levels, int64_t column) {
    const auto note = load_as<Note>(row - Rows::kLine);
    return (__builtin_convertvector(sum - note.excess, Floats) * note.scale +
            load(levels.sums + column) * note.centre) *
           load(levels.scales + column);
  }
};
#endif

}  // namespace
}  // namespace fl::cpu
