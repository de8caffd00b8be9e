// AVX-512 F, BW, DQ and VL.
#pragma once

// GCC 12 warns about the undefined vectors inside its own intrinsics.
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>

namespace fl::cpu {
constexpr int kVectorBytes = 64;
constexpr int kRegisters = 32;
}  // namespace fl::cpu

#include "cpu/simd/vector.h"

namespace fl::cpu {
namespace {

FL_INLINE __mmask16 first_lanes(int64_t count) { return static_cast<__mmask16>((1u << count) - 1); }

FL_INLINE Floats load_first(const float* from, int64_t count) {
  return _mm512_maskz_loadu_ps(first_lanes(count), from);
}
FL_INLINE Doubles load_first(const double* from, int64_t count) {
  return _mm512_maskz_loadu_pd(static_cast<__mmask8>(first_lanes(count)), from);
}
FL_INLINE void store_first(float* to, Floats v, int64_t count) {
  _mm512_mask_storeu_ps(to, first_lanes(count), v);
}
FL_INLINE void store_first(double* to, Doubles v, int64_t count) {
  _mm512_mask_storeu_pd(to, static_cast<__mmask8>(first_lanes(count)), v);
}

FL_INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}

// These return their second operand when either is NaN.
FL_INLINE Floats at_most(Floats x, Floats limit) { return _mm512_min_ps(limit, x); }
FL_INLINE Floats at_least(Floats x, Floats limit) { return _mm512_max_ps(limit, x); }

FL_INLINE Floats widen_bfloat16(const char* from) {
  return Floats(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_as<__m256i>(from)), 16));
}
FL_INLINE Floats widen_float16(const char* from) { return _mm512_cvtph_ps(load_as<__m256i>(from)); }
FL_INLINE Ints widen_bytes(const char* from) {
  return Ints(_mm512_cvtepu8_epi32(load_as<__m128i>(from)));
}

}  // namespace
}  // namespace fl::cpu
