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

// In pieces, because a masked store takes some forty operations on AMD's cores before Zen 4.
FL_INLINE void store_first(float* to, Floats v, int64_t count) {
  __m128 rest = _mm256_castps256_ps128(v);
  if (count & 4) _mm_storeu_ps(to, rest), to += 4, rest = _mm256_extractf128_ps(v, 1);
  if (count & 2) _mm_storeu_si64(to, __m128i(rest)), to += 2, rest = _mm_movehl_ps(rest, rest);
  if (count & 1) *to = rest[0];
}
FL_INLINE void store_first(double* to, Doubles v, int64_t count) {
  __m128d rest = _mm256_castpd256_pd128(v);
  if (count & 2) _mm_storeu_pd(to, rest), to += 2, rest = _mm256_extractf128_pd(v, 1);
  if (count & 1) *to = rest[0];
}

FL_INLINE void store_past_cache(float* to, Floats v) { _mm256_stream_ps(to, v); }

FL_INLINE Floats fused_multiply_add(Floats a, Floats b, Floats c) {
  return _mm256_fmadd_ps(a, b, c);
}

// These return their second operand when either is NaN.
FL_INLINE Floats at_most(Floats x, Floats limit) { return _mm256_min_ps(limit, x); }
FL_INLINE Floats at_least(Floats x, Floats limit) { return _mm256_max_ps(limit, x); }

// One operation beside the loads. In assembly, so that its pattern takes no register from a tile.
FL_INLINE Floats widen_bfloat16(const char* from) {
  static constexpr Ints kPattern = {0x0100ffff, 0x0302ffff, 0x0504ffff, 0x0706ffff,
                                    0x0908ffff, 0x0b0affff, 0x0d0cffff, 0x0f0effff};
  auto wide = Floats(_mm256_broadcastsi128_si256(load_as<__m128i>(from)));
  asm("vpshufb %1, %0, %0" : "+x"(wide) : "m"(kPattern));
  return wide;
}
FL_INLINE Floats widen_float16(const char* from) { return _mm256_cvtph_ps(load_as<__m128i>(from)); }
FL_INLINE Ints widen_bytes(const char* from) {
  return Ints(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
}

}  // namespace
}  // namespace fl::cpu
