// The arithmetic that core/cell.h asks for, over vectors.
//
// Both activations end in a division, so their exponential may as well be a fraction:
//
//   e^(s x) = 2^n * e^(s r) = 2^n * (a + r) / (a - r),   where a = r * coth(s r / 2)
//
// `a` is even and nearly constant, so for float three terms of it do what takes six of e^r. That
// moves work from the multipliers to the adders, and shortens the chain from one step to the next.
#pragma once

#include "cpu/simd/simd.h"

namespace fl::cpu {
namespace {

template <class T>
struct VectorMath {
  using Value = Vector<T>;
  using Scalar = T;

  // 1 / (e^-x + 1)
  static FL_INLINE Value sigmoid(Value x) {
    const auto [power, a, r] = exp<-1>(at_least(at_most(x, kSaturated), -kBias * T(kLn2)));
    return (a - r) / (power * (a + r) + (a - r));
  }

  // (e^2x - 1) / (e^2x + 1). For small x the numerator is just 2r, with no cancellation, and for
  // large positive x it equals the denominator.
  static FL_INLINE Value tanh(Value x) {
    const Bits sign = Bits(x) & Bits(splat(T(-0.0)));
    const auto [power, a, r] = exp<2>(at_most(Value(Bits(x) ^ sign), kSaturated));
    const Value difference = (power - T(1)) * (a + r) + (r + r);
    return Value(Bits(difference) ^ sign) / (power * (a + r) + (a - r));
  }

  // If `c` is a product too, the compiler could otherwise fuse either one.
  static FL_INLINE Value multiply_add(Value a, Value b, Value c) {
    keep_in_register(c);
    return a * b + c;
  }

  static FL_INLINE Value at_most(Value x, T limit) { return cpu::at_most(x, splat(limit)); }
  static FL_INLINE Value at_least(Value x, T limit) { return cpu::at_least(x, splat(limit)); }

 private:
  using Bits = Vector<std::conditional_t<sizeof(T) == 4, uint32_t, uint64_t>>;
  static constexpr double kLn2 = 0.693147180559945309417;
  static constexpr int kMantissaBits = sizeof(T) == 4 ? 23 : 52;
  static constexpr T kBias = sizeof(T) == 4 ? 127 : 1023;
  static constexpr T kSaturated = 40;  // Both activations are 1 from here on.

  struct Exponential {
    Value power, a, r;
  };

  // e^(kScale * x), with power = 2^n and |kScale * r| <= ln 2 / 2.
  template <int kScale>
  static FL_INLINE Exponential exp(Value x) {
    // Adding 1.5 * 2^mantissa rounds to an integer and leaves it, biased, in the low bits.
    constexpr T kRounder = T(int64_t{3} << (kMantissaBits - 1)) + kBias;
    const Value rounded = x * T(kScale / kLn2) + kRounder, n = rounded - kRounder;
    // A float holds ln 2 unusually well, so one fused step is enough. Otherwise it goes in two
    // parts, the first so short that its product is exact.
    Value r;
    if constexpr (sizeof(T) == 4 && kHasFma) {
      r = fused_multiply_add(n, splat(T(-kLn2 / kScale)), x);
    } else {
      r = (x - n * T(0.693359375 / kScale)) + n * T(2.121944400546905827679e-4 / kScale);
    }
    // (y / 2) coth(y / 2) in powers of y^2. For float it is a minimax fit, to within 3e-9. For
    // double it is the Taylor series, whose next term is below 5e-18.
    const Value a = sizeof(T) == 4
                        ? series<kScale>(r * r, {1, 0.08333312798, -0.001383366839})
                        : series<kScale>(r * r, {1, 1. / 12, -1. / 720, 1. / 30240, -1. / 1209600,
                                                 1. / 47900160, -691. / 1307674368000});
    return {Value(Bits(rounded) << kMantissaBits), a, r};
  }

  // 2 / kScale times the polynomial in kScale^2 * square.
  template <int kScale, int kTerms>
  static FL_INLINE Value series(Value square, const double (&lowest_first)[kTerms]) {
    const auto term = [&](int n) FL_LAMBDA {
      return T(lowest_first[n] * 2 / kScale * __builtin_powi(kScale, 2 * n));
    };
    Value sum = splat(term(kTerms - 1));
    unroll<kTerms - 1>([&](int n) FL_LAMBDA { sum = sum * square + term(kTerms - 2 - n); });
    return sum;
  }
};

}  // namespace
}  // namespace fl::cpu
