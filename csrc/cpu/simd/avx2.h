// AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

namespace fl::cpu {
constexpr int kVectorBytes = 32;
constexpr int kRegisters = 16;
}  // namespace fl::cpu

#include "cpu/simd/vector.h"

namespace fl::cpu {
namespace {

FL_INLINE __m256i first_words(int64_t count) {
  return __m256i(lane_numbers<int32_t>() < static_cast<int32_t>(count));
}

FL_INLINE Floats load_first(const float* from, int64_t count) {
  return _mm256_maskload_ps(from, first_words(count));
}
FL_INLINE Doubles load_first(const double* from, int64_t count) {
  return _mm256_maskload_pd(from, first_words(2 * count));
}
FL_INLINE void store_first(float* to, Floats v, int64_t count) {
  _mm256_maskstore_ps(to, first_words(count), v);
}
FL_INLINE void store_first(double* to, Doubles v, int64_t count) {
  _mm256_maskstore_pd(to, first_words(2 * count), v);
}

FL_INLINE void store_past_cache(float* to, Floats v) { _mm256_stream_ps(to, v); }

FL_INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

// These return their second operand when either is NaN.
FL_INLINE Floats at_most(Floats x, Floats limit) { return _mm256_min_ps(limit, x); }
FL_INLINE Floats at_least(Floats x, Floats limit) { return _mm256_max_ps(limit, x); }

FL_INLINE Floats widen_bfloat16(const char* from) {
  return Floats(_mm256_slli_epi32(_mm256_cvtepu16_epi32(load_as<__m128i>(from)), 16));
}
FL_INLINE Floats widen_float16(const char* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
FL_INLINE Ints widen_bytes(const char* from) {
  return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}

}  // namespace
}  // namespace fl::cpu
