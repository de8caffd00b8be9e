// How a register tile multiplies weights of each format.
//
// A format gives:
//   Scalar, Sum        the type of C, and of one vector of accumulators
//   kGroup, kBytes     the k per lane, and the bytes of one packed vector
//   kSpare             registers that unpacking a vector needs
//   kSpeed             its rate of multiply-adds, where that of whole Scalars is 1
//   Rows               the rows of A from one block of k on, which prepare() may convert
//   weights(from)      one vector of B
//   broadcast(from)    one group of A in every lane
//   multiply_add(sum, a, b)
//   finish(sum, row, levels, column)   the sum as Scalars, given where its row of A starts
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/simd.h"

namespace fl::cpu {
namespace {

template <class T>
struct Full {
  using Scalar = T;
  using Sum = Vector<T>;
  static constexpr int kGroup = 1, kBytes = kVectorBytes, kSpare = 0;
  static constexpr float kSpeed = 1;

  struct Rows {
    static FL_INLINE void prepare(const Product<T>&, char*, bool) {}
    FL_INLINE Rows(const Product<T>& product, char*, int64_t k)
        : a(product.a), offset(k * product.a_step), step(product.a_step * int64_t{sizeof(T)}) {}
    FL_INLINE const char* operator[](int64_t row) const {
      return reinterpret_cast<const char*>(a[row] + offset);
    }
    const T* const* a;
    int64_t offset;
    int64_t step;  // Bytes from one group to the next.
  };

  static FL_INLINE Sum weights(const char* from) { return load_as<Sum>(from); }
  static FL_INLINE Sum broadcast(const char* from) { return splat(load_as<T>(from)); }
  static FL_INLINE Sum multiply_add(Sum sum, Sum a, Sum b) { return a * b + sum; }
  static FL_INLINE Sum finish(Sum sum, const char*, const Levels&, int64_t) { return sum; }
};

// Columns that have a scale each.
struct Scaled : Full<float> {
  static FL_INLINE Floats finish(Floats sum, const char*, const Levels& levels, int64_t column) {
    return sum * load(levels.scales + column);
  }
};

// Narrow weights that are widened as they are loaded. They save traffic, not arithmetic.
struct WidenedBFloat16 : Full<float> {
  static constexpr int kBytes = kVectorBytes / 2;
  static FL_INLINE Floats weights(const char* from) { return widen_bfloat16(from); }
};

struct WidenedFloat16 : Full<float> {
  static constexpr int kBytes = kVectorBytes / 2;
  static FL_INLINE Floats weights(const char* from) { return widen_float16(from); }
};

struct WidenedInt8 : Scaled {
  static constexpr int kBytes = kVectorBytes / 4, kSpare = 1;
  static FL_INLINE Floats weights(const char* from) {
    return __builtin_convertvector(widen_bytes(from) - 128, Floats);
  }
};

}  // namespace
}  // namespace fl::cpu
