#pragma once

#include <arm_neon.h>

namespace fl::cpu {
constexpr int kVectorBytes = 16;
constexpr int kRegisters = 32;
}  // namespace fl::cpu

#include "cpu/simd/vector.h"

namespace fl::cpu {
namespace {

FL_INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) { return vfmaq_f32(c, a, b); }

FL_INLINE Floats at_most(Floats x, Floats limit) { return vminq_f32(x, limit); }
FL_INLINE Floats at_least(Floats x, Floats limit) { return vmaxq_f32(x, limit); }

FL_INLINE Floats widen_bfloat16(const char* from) {
  return Floats(vshll_n_u16(load_as<uint16x4_t>(from), 16));
}

FL_INLINE Floats widen_float16(const char* from) {
  return vcvt_f32_f16(load_as<float16x4_t>(from));
}

FL_INLINE Ints widen_bytes(const char* from) {
  return Ints(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load_as<uint32_t>(from))))));
}

}  // namespace
}  // namespace fl::cpu
