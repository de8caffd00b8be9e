// Formats for dot-product instructions, which multiply several k per lane and need A narrowed too.
#pragma once

#include "cpu/kernels/formats.h"
#include "cpu/simd/dot.h"

namespace fl::cpu {
namespace {

// visit(vector, its first k), with zeros past the end.
template <class Visit>
FL_INLINE void along_row(const float* from, int64_t count, Visit visit) {
  int64_t k = 0;
  for (; count - k >= kLanes<float>; k += kLanes<float>) visit(load(from + k), k);
  if (k < count) visit(load_first(from + k, count - k), k);
}

// Each narrowed row follows a line of its own, for what its format notes about it.
constexpr int64_t kNoteBytes = 64;

// The rows, narrowed into the scratch a block of k at a time, and padded with zeros to whole groups
// at both ends. A group takes kStep bytes; more than four are F::spread's doing.
template <class F, int kStep = 4>
struct NarrowRows {
  static constexpr int64_t step = kStep;

  static FL_INLINE void prepare(const Product<float>& product, char* scratch, bool whole_depth) {
    constexpr int64_t kItem = 4 / F::kGroup;
    const int64_t lead = product.first_k % F::kGroup * kItem;
    int64_t k = 0;
    do {
      const NarrowRows rows(product, scratch, k);
      const int64_t depth = block_depth(product.depth, k);
      // In two passes, so that the scheduler sees past one row's chain to the next.
      for (int64_t row = 0; row < product.rows; ++row)
        F::measure(product.a[row] + k, depth, rows[row] - kNoteBytes, whole_depth);
      for (int64_t row = 0; row < product.rows; ++row) {
        char* to = rows[row];
        __builtin_memset(to, 0, 4);
        __builtin_memset(to + lead + depth * kItem, 0, 4);
        F::narrow(product.a[row] + k, depth, to + lead, to - kNoteBytes);
      }
      if constexpr (kStep > 4)
        for (int64_t row = 0; row < product.rows; ++row) F::spread(rows[row], lead + depth);
      k += depth;
    } while (k < product.depth);
  }

  FL_INLINE NarrowRows(const Product<float>& product, char* scratch, int64_t k) {
    const int64_t depth = block_depth(product.depth, 0);
    pitch = round_up(depth * kStep / F::kGroup, 64) + 64 + kNoteBytes;
    data = scratch + kNoteBytes + (k ? k / depth * product.rows * pitch : 0);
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
  static constexpr float kSpeed = 2;

  static FL_INLINE void measure(const float*, int64_t, char*, bool) {}
  static FL_INLINE void narrow(const float* from, int64_t count, char* to, char*) {
    along_row(from, count, [to](Floats x, int64_t k) FL_LAMBDA { store_bfloat16(to + 2 * k, x); });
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
struct Int8Levels {
  using Scalar = float;
  using Sum = Ints;
  static constexpr int kGroup = 4, kBytes = kVectorBytes, kSpare = 0;

  // a = centre + scale * level
  struct Note {
    float centre, scale;
    float to_levels;
    int32_t excess;  // What the weights' offset adds to each sum.
  };

  static FL_INLINE Floats finite(Floats x) {
    return at_least(at_most(x, splat(0x1p100f)), splat(-0x1p100f));
  }

  // A centre other than 0 needs the sums of the weights, which are known for whole blocks only.
  static FL_INLINE void measure(const float* from, int64_t count, char* note_at, bool may_centre) {
    Floats low{}, high{};
    along_row(from, count, [&](Floats x, int64_t) FL_LAMBDA {
      low = at_most(low, x);
      high = at_least(high, x);
    });
    const Floats below = at_most(largest_lane(-low), splat(0x1p100f));
    const Floats above = at_most(largest_lane(high), splat(0x1p100f));
    const float centre = may_centre ? (above[0] - below[0]) * 0.5f : 0;
    const float reach =
        at_least(may_centre ? (above + below) * 0.5f : at_least(above, below), splat(0x1p-100f))[0];
    Note& note = *reinterpret_cast<Note*>(note_at);
    note.centre = centre;
    note.scale = reach * (1.0f / 127);
    note.to_levels = 127 / reach;
  }

  static FL_INLINE void narrow(const float* from, int64_t count, char* to, char* note_at) {
    Note& note = *reinterpret_cast<Note*>(note_at);
    const Floats centre = splat(note.centre), to_levels = splat(note.to_levels),
                 rounder = splat(0x1.8p23f);
    Floats total{};  // Exact, and it carries any NaN to the scale.
    along_row(from, count, [&](Floats x, int64_t k) FL_LAMBDA {
      Floats rounded = (finite(x) - centre) * to_levels + rounder;
      if (count - k < kLanes<float>)
        rounded = lane_numbers<int32_t>() < static_cast<int32_t>(count - k) ? rounded : rounder;
      store_int8(to + k, Ints(rounded));
      total += rounded - rounder;
    });
    const float sum = sum_of_lanes(total)[0];
    note.scale += sum * 0.0f;
    note.excess = kDotWeightOffset * static_cast<int32_t>(sum == sum ? sum : 0);
  }

  static FL_INLINE Floats finish(Sum sum, const char* row, const Levels& levels, int64_t column) {
    const auto note = load_as<Note>(row - kNoteBytes);
    const Floats level = __builtin_convertvector(sum - note.excess, Floats);
    return fused_multiply_add(level, splat(note.scale), load(levels.sums + column) * note.centre) *
           load(levels.scales + column);
  }
};

#ifndef FL_INT8_DOT_SATURATES
struct DotInt8 : Int8Levels {
  using Rows = NarrowRows<DotInt8>;
  static constexpr float kSpeed = 4;

  static FL_INLINE Ints weights(const char* from) { return load_int8_weights(from); }
  static FL_INLINE Ints broadcast(const char* from) { return splat(load_as<int32_t>(from)); }
  static FL_INLINE Sum multiply_add(Sum sum, Ints a, Ints b) { return dot_int8(sum, a, b); }
};

#else
// AVX2 adds neighbouring products in 16 bits, which only terms of opposite signs are sure to fit.
// So levels at even k are made positive and those at odd k negative. Where that flips a level, the
// tile flips its weight's bits to match:
//
//   a * w = -a * (255 - w) + 255 * a
//
// The last term belongs to the row alone, and goes into its excess.
struct DotInt8 : Int8Levels {
  using Rows = NarrowRows<DotInt8, 8>;
  static constexpr float kSpeed = 1.75;

  struct Group {
    Ints levels, flips;
  };

  // Puts its flips after each group of levels. It goes backwards, to do so in place.
  static FL_INLINE void spread(char* row, int64_t count) {
    using Bytes = Vector<int8_t>;
    const Ints zero_weights = splat(static_cast<int32_t>(0x80808080));
    __builtin_memset(row + count, 0, kVectorBytes);
    Ints excess{};
    for (int64_t at = round_up(count, kVectorBytes); (at -= kVectorBytes) >= 0;) {
      const auto given = load_as<Bytes>(row + at);
      const Bytes flipped = (given < 0) ^ Bytes(splat(static_cast<int32_t>(0xff00ff00)));
      const auto levels = Ints((given ^ flipped) - flipped), flips = Ints(flipped);
      excess = dot_int8(excess, levels, flips, &zero_weights);
      const Ints spread[] = {shuffle<0, 8, 1, 9, 2, 10, 3, 11>(levels, flips),
                             shuffle<4, 12, 5, 13, 6, 14, 7, 15>(levels, flips)};
      __builtin_memcpy(row + 2 * at, spread, sizeof spread);
    }
    // It is the product with weights of zero. A float holds it exactly.
    reinterpret_cast<Note*>(row - kNoteBytes)->excess =
        static_cast<int32_t>(sum_of_lanes(__builtin_convertvector(excess, Floats))[0]);
  }

  static FL_INLINE const Ints* weights(const char* from) {
    return reinterpret_cast<const Ints*>(from);
  }
  static FL_INLINE Group broadcast(const char* from) {
    return {splat(load_as<int32_t>(from)), splat(load_as<int32_t>(from + 4))};
  }
  static FL_INLINE Sum multiply_add(Sum sum, Group a, const Ints* b) {
    return dot_int8(sum, a.levels, a.flips, b);
  }
};
#endif
#endif

}  // namespace
}  // namespace fl::cpu
