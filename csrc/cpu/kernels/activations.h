// The arithmetic that core/cell.h asks for, over vectors.
#pragma once

#include "cpu/simd/simd.h"

namespace fl::cpu {
namespace {

template <class T>
struct VectorMath {
  using Value = Vector<T>;
  using Scalar = T;

  // e^x = 2^n * e^r = 2^n * r * slope(r) + 2^n
  static FL_INLINE Value exp(Value x) {
    const auto [power, r] = reduce(at_most(x, kBias * T(kLn2)));
    return (power * r) * slope<false>(r) + power;
  }

  // For small x this is just x * slope(x).
  static FL_INLINE Value expm1(Value x) {
    const auto [power, r] = reduce(x);
    return (power * r) * slope<true>(r) + (power - T(1));
  }

  static FL_INLINE Value divide(Value a, Value b) { return a / b; }
  static FL_INLINE Value at_most(Value x, T limit) { return cpu::at_most(x, splat(limit)); }
  static FL_INLINE Value at_least(Value x, T limit) { return cpu::at_least(x, splat(limit)); }

 private:
  static constexpr double kLn2 = 0.693147180559945309417;
  static constexpr int kMantissaBits = sizeof(T) == 4 ? 23 : 52;
  static constexpr T kBias = sizeof(T) == 4 ? 127 : 1023;

  struct Reduced {
    Value power, r;
  };

  // x = n * ln 2 + r, with |r| <= ln 2 / 2 and power = 2^n.
  static FL_INLINE Reduced reduce(Value x) {
    using Bits = Vector<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
    // Adding 1.5 * 2^mantissa rounds to an integer and leaves it, biased, in the low bits.
    constexpr T kRounder = T(int64_t{3} << (kMantissaBits - 1)) + kBias;
    x = at_least(x, (1 - kBias) * T(kLn2));
    const Value rounded = x * T(1 / kLn2) + kRounder, n = rounded - kRounder;
    const auto power = Value(Bits(rounded) << kMantissaBits);
    // A float holds ln 2 unusually well, so one fused step is enough. Otherwise it goes in two
    // parts, the first so short that its product is exact.
    if constexpr (sizeof(T) == 4 && kHasFma)
      return {power, fused_multiply_add(n, splat(T(-kLn2)), x)};
    return {power, (x - n * T(0.693359375)) + n * T(2.121944400546905827679e-4)};
  }

  // (e^r - 1) / r. For float these are minimax fits: the first to a relative error of 2e-8 in the
  // quotient, the second, a term shorter, to 9e-8 in e^r. For double it is the Taylor series, whose
  // next term is below 2e-17.
  template <bool kRelative>
  static FL_INLINE Value slope(Value r) {
    if constexpr (sizeof(T) == 4 && kRelative) {
      return horner(r, {0.00138888729f, 0.00836909469f, 0.0416671373f, 0.166665062f, 0.499999970f,
                        1.00000000f});
    } else if constexpr (sizeof(T) == 4) {
      return horner(r, {0.00829028338f, 0.0418980978f, 0.166676372f, 0.499991477f, 0.999999702f});
    } else {
      Value sum = splat(taylor(13));
      unroll<12>([&](auto n) FL_LAMBDA {
        constexpr T kCoefficient = taylor(12 - n);
        sum = sum * r + kCoefficient;
      });
      return sum;
    }
  }

  static constexpr T taylor(int n) { return n == 0 ? 1 : taylor(n - 1) / T(n); }

  template <int kTerms>
  static FL_INLINE Value horner(Value x, const T (&highest_first)[kTerms]) {
    Value sum = splat(highest_first[0]);
    unroll<kTerms - 1>([&](int n) FL_LAMBDA { sum = sum * x + highest_first[n + 1]; });
    return sum;
  }
};

}  // namespace
}  // namespace fl::cpu
