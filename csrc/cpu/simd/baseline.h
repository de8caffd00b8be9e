// SSE2, or whatever the compiler makes of 16-byte vectors elsewhere.
#pragma once

namespace fl::cpu {
constexpr int kVectorBytes = 16;
constexpr int kRegisters = 15;  // Without FMA, one of the 16 holds each product.
}  // namespace fl::cpu

#include "cpu/simd/vector.h"
