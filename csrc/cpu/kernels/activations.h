// The arithmetic that core/cell.h asks for, over several vectors at once.
#pragma once

#include "cpu/simd/simd.h"

namespace fl::cpu {
namespace {

// kCount vectors treated as one value. A cell is one long chain of dependent operations, longer
// than the scheduler looks ahead, so independent chains are interleaved in the instruction stream.
template <class T, int kCount>
struct Bundle {
  template <class Make>
  static FL_INLINE Bundle of(Make make) {
    Bundle result;
    unroll<kCount>([&](int n) FL_LAMBDA { result.v[n] = make(n); });
    return result;
  }

  Bundle() = default;
  FL_INLINE Bundle(T x) : Bundle(of([x](int) FL_LAMBDA { return splat(x); })) {}

  friend FL_INLINE Bundle operator+(Bundle a, Bundle b) {
    return of([&](int n) FL_LAMBDA { return a.v[n] + b.v[n]; });
  }
  friend FL_INLINE Bundle operator-(Bundle a, Bundle b) {
    return of([&](int n) FL_LAMBDA { return a.v[n] - b.v[n]; });
  }
  friend FL_INLINE Bundle operator*(Bundle a, Bundle b) {
    return of([&](int n) FL_LAMBDA { return a.v[n] * b.v[n]; });
  }
  FL_INLINE Bundle operator-() const {
    return of([&](int n) FL_LAMBDA { return -v[n]; });
  }
  FL_INLINE void operator+=(Bundle other) { *this = *this + other; }

  Vector<T> v[kCount];
};

template <class T, int kCount>
struct VectorMath {
  using Value = Bundle<T, kCount>;
  using Scalar = T;

  static FL_INLINE Value exp(Value x) {
    const auto [whole, fraction] = reduce(x);
    const Value mantissa = fraction * slope<false>(fraction) + T(1);
    return Value::of([&, &whole = whole](int n)
                         FL_LAMBDA { return scale(mantissa.v[n], whole.v[n]); });
  }

  // 2^w * 2^f - 1 = 2^w * (2^f - 1) + (2^w - 1), which for small x is just f * slope(f).
  static FL_INLINE Value expm1(Value x) {
    const auto [whole, fraction] = reduce(x);
    const Value power =
        Value::of([&whole = whole](int n) FL_LAMBDA { return scale(splat(T(1)), whole.v[n]); });
    return (power * fraction) * slope<true>(fraction) + (power - T(1));
  }

  static FL_INLINE Value divide(Value a, Value b) {
    return Value::of([&](int n) FL_LAMBDA { return a.v[n] / b.v[n]; });
  }
  static FL_INLINE Value at_most(Value x, T limit) {
    return Value::of([&](int n) FL_LAMBDA { return cpu::at_most(x.v[n], splat(limit)); });
  }
  static FL_INLINE Value at_least(Value x, T limit) {
    return Value::of([&](int n) FL_LAMBDA { return cpu::at_least(x.v[n], splat(limit)); });
  }

 private:
  static constexpr double kLn2 = 0.693147180559945309417;

  static FL_INLINE Exponent<Value> reduce(Value x) {
    Exponent<Value> result;
    unroll<kCount>([&](int n) FL_LAMBDA {
      const Exponent<Vector<T>> parts = split(x.v[n] * T(1 / kLn2));
      result.whole.v[n] = parts.whole;
      result.fraction.v[n] = parts.fraction;
    });
    return result;
  }

  // (2^f - 1) / f for |f| <= 1/2. For float these are minimax fits: the first to a relative error
  // of 2e-8 in the quotient, the second, a term shorter, to 1e-7 in 2^f. For double it is the
  // Taylor series, whose next term is below 2e-17.
  template <bool kRelative>
  static FL_INLINE Value slope(Value f) {
    if constexpr (sizeof(T) == 4 && kRelative) {
      return horner(f, {0.000154035122f, 0.00133907353f, 0.00961823761f, 0.0555035733f,
                        0.240226492f, 0.693147182f});
    } else if constexpr (sizeof(T) == 4) {
      return horner(f, {0.00132647273f, 0.00967151299f, 0.0555073358f, 0.240222424f, 0.693147004f});
    } else {
      Value sum = taylor(13);
      unroll<12>([&](auto n) FL_LAMBDA {
        constexpr T kCoefficient = taylor(12 - n);
        sum = sum * f + kCoefficient;
      });
      return sum;
    }
  }

  static constexpr T taylor(int n) { return n == 0 ? 1 : taylor(n - 1) * T(kLn2) / T(n); }

  template <int kTerms>
  static FL_INLINE Value horner(Value x, const T (&highest_first)[kTerms]) {
    Value sum = highest_first[0];
    unroll<kTerms - 1>([&](int n) FL_LAMBDA { sum = sum * x + highest_first[n + 1]; });
    return sum;
  }
};

}  // namespace
}  // namespace fl::cpu
