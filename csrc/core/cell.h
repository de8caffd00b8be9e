// The LSTM cell equations, over a SIMD vector or a CUDA scalar.
//
// `Math` supplies the number type and the few operations that differ between devices:
//   Value, Scalar            a vector and its element, or one scalar type twice
//   sigmoid(x), tanh(x)      accurate in relative terms, for tiny results too
//   multiply_add(a, b, c)    a * b + c, rounded the same way wherever it is inlined
//   at_most(x, limit), at_least(x, limit)
// Each returns NaN for a NaN.
#pragma once

#include "core/base.h"

namespace fl {

template <class Value>
struct Gates {
  Value i, f, g, o;
};

// ONNX's variations on the cell, for inference.
struct Variant {
  double clip = 0;       // Bound on each gate's pre-activation; 0 for none.
  bool coupled = false;  // f = 1 - i.
};

template <class Math>
struct Cell {
  using Value = typename Math::Value;
  using Scalar = typename Math::Scalar;

  struct Peepholes {
    Value i, f, o;
  };

  struct Step {
    Gates<Value> gates;  // After their activations.
    Value c;
    Value h;  // Before any projection.
  };

  struct StepGradient {
    Gates<Value> gates;  // With respect to the pre-activations.
    Value c;             // With respect to the previous cell state.
  };

  static constexpr Scalar kOne = 1;

  // With the default arguments everything but the plain cell folds away.
  static FL_INLINE Step forward(Gates<Value> z, Value c_before, Variant variant = {},
                                const Peepholes* peepholes = nullptr) {
    if (peepholes) {
      z.i += peepholes->i * c_before;
      z.f += peepholes->f * c_before;
    }
    const Value i = Math::sigmoid(clipped(z.i, variant));
    const Value f = variant.coupled ? kOne - i : Math::sigmoid(clipped(z.f, variant));
    const Value g = Math::tanh(clipped(z.g, variant));
    const Value c = next_c(i, f, g, c_before);
    if (peepholes) z.o += peepholes->o * c;
    const Value o = Math::sigmoid(clipped(z.o, variant));
    return {{i, f, g, o}, c, emit(o, c)};
  }

  static FL_INLINE Value emit(Value o, Value c) { return o * Math::tanh(c); }

  // `dh` and `dc` are the gradients of Step::h and Step::c from outside this step.
  static FL_INLINE StepGradient backward(Gates<Value> gates, Value c_before, Value dh, Value dc) {
    const auto [i, f, g, o] = gates;
    const Value squashed = Math::tanh(next_c(i, f, g, c_before));
    dc += dh * o * (kOne - squashed * squashed);
    return {{dc * g * i * (kOne - i), dc * c_before * f * (kOne - f), dc * i * (kOne - g * g),
             dh * squashed * o * (kOne - o)},
            dc * f};
  }

  // Step::h again, for the gradient of a projection.
  static FL_INLINE Value output(Gates<Value> gates, Value c_before) {
    return emit(gates.o, next_c(gates.i, gates.f, gates.g, c_before));
  }

 private:
  static FL_INLINE Value next_c(Value i, Value f, Value g, Value c_before) {
    return Math::multiply_add(f, c_before, i * g);
  }
  static FL_INLINE Value clipped(Value x, Variant variant) {
    if (variant.clip == 0) return x;
    const auto bound = static_cast<Scalar>(variant.clip);
    return Math::at_least(Math::at_most(x, bound), -bound);
  }
};

}  // namespace fl
