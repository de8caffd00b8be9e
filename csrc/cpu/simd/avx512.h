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

FL_INLINE void store_past_cache(float* to, Floats v) { _mm512_stream_ps(to, v); }

FL_INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  return _mm512_fmadd_ps(a, b, c);
}

// These return their second operand when either is NaN.
FL_INLINE Floats at_most(Floats x, Floats limit) { return _mm512_min_ps(limit, x); }
FL_INLINE Floats at_least(Floats x, Floats limit) { return _mm512_max_ps(limit, x); }

// Only Winograd's product needs these, so they have no portable form.
FL_INLINE Floats square_root(Floats x) { return _mm512_sqrt_ps(x); }
FL_INLINE Floats larger_magnitude(Floats a, Floats b) { return _mm512_range_ps(a, b, 0b1011); }
FL_INLINE int count_nonzero(Floats x) {
  return __builtin_popcount(_mm512_cmp_ps_mask(x, Floats{}, _CMP_NEQ_UQ));
}
FL_INLINE bool any(Ints x) { return _mm512_test_epi32_mask(__m512i(x), __m512i(x)); }
FL_INLINE bool any_above(Floats x, Floats limit) {
  return _mm512_cmp_ps_mask(x, limit, _CMP_GT_OQ);
}

// These two stay in the register of `sum` and in the order written. Left to itself the compiler
// spends issue slots on moves, and gathers like operations, which leaves pipes idle in turn.
FL_INLINE void add_term(Floats& sum, Floats a, Floats b) {
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
}

// sum += (a0 + b1) * (b0 + a1), or with both inner signs turned.
template <bool kMinus>
FL_INLINE void add_pair(Floats& sum, Floats a0, Floats a1, Floats b0, Floats b1) {
  Floats left, right;
  if constexpr (kMinus) {
    asm volatile("vsubps %6, %3, %1; vsubps %4, %5, %2; vfmadd231ps %2, %1, %0"
                 : "+v"(sum), "=&v"(left), "=v"(right)
                 : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
  } else {
    asm volatile("vaddps %6, %3, %1; vaddps %4, %5, %2; vfmadd231ps %2, %1, %0"
                 : "+v"(sum), "=&v"(left), "=v"(right)
                 : "v"(a0), "v"(a1), "v"(b0), "v"(b1));
  }
}

FL_INLINE Floats widen_bfloat16(const char* from) {
  return Floats(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_as<__m256i>(from)), 16));
}
FL_INLINE Floats widen_float16(const char* from) { return _mm512_cvtph_ps(load_as<__m256i>(from)); }
FL_INLINE Ints widen_bytes(const char* from) {
  return Ints(_mm512_cvtepu8_epi32(load_as<__m128i>(from)));
}

}  // namespace
}  // namespace fl::cpu
