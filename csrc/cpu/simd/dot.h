// The dot-product instructions that this translation unit's flags allow.
//
// In each, a lane of `a` and of `b` holds one group of k. The weights `b` of dot_int8 are too high
// by kDotWeightOffset, since x86 multiplies unsigned by signed bytes.
#pragma once

#include "cpu/simd/simd.h"

namespace fl::cpu {
namespace {

#if defined(__AVX512BF16__)
#define FL_HAS_BFLOAT16_DOT
FL_INLINE Floats dot_bfloat16(Floats sum, Ints a, Ints b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}
FL_INLINE void store_bfloat16(char* to, Floats v) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), __m256i(_mm512_cvtneps_pbh(v)));
}

#elif defined(__AVX512VNNI__) || defined(__AVXVNNI__)
#define FL_HAS_INT8_DOT
constexpr int32_t kDotWeightOffset = 128;
FL_INLINE Ints load_int8_weights(const char* from) { return load_as<Ints>(from); }

// In assembly, because GCC copies every accumulator around the intrinsic.
FL_INLINE Ints dot_int8(Ints sum, Ints a, Ints b) {
#ifdef __AVX512VNNI__
  asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(b), "v"(a));
#else
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(b), "x"(a));
#endif
  return sum;
}

#elif defined(__AVX2__) && !defined(__AVX512F__)
#define FL_HAS_INT8_DOT
#define FL_INT8_DOT_SATURATES
constexpr int32_t kDotWeightOffset = 128;

// Of `a` and of `*b ^ flips`. The sum of each two products must fit 16 bits. In assembly, so that
// `b` is read again at each use: a tile has no register to keep it in.
FL_INLINE Ints dot_int8(Ints sum, Ints a, Ints flips, const Ints* b) {
  Ints term;
  asm("vpxor %4, %3, %1; vpmaddubsw %2, %1, %1; vpmaddwd %5, %1, %1; vpaddd %1, %0, %0"
      : "+x"(sum), "=&x"(term)
      : "x"(a), "x"(flips), "m"(*b), "x"(splat(0x00010001)));
  return sum;
}

#elif defined(__ARM_FEATURE_BF16_VECTOR_ARITHMETIC)
#define FL_HAS_BFLOAT16_DOT
FL_INLINE Floats dot_bfloat16(Floats sum, Ints a, Ints b) {
  return vbfdotq_f32(sum, vreinterpretq_bf16_s32(a), vreinterpretq_bf16_s32(b));
}
FL_INLINE void store_bfloat16(char* to, Floats v) {
  const bfloat16x4_t narrow = vcvt_bf16_f32(v);
  __builtin_memcpy(to, &narrow, sizeof narrow);
}

#elif defined(__ARM_FEATURE_DOTPROD)
#define FL_HAS_INT8_DOT
constexpr int32_t kDotWeightOffset = 0;
FL_INLINE Ints load_int8_weights(const char* from) {
  return Ints(load_as<uint8x16_t>(from) ^ 0x80);
}
FL_INLINE Ints dot_int8(Ints sum, Ints a, Ints b) {
  return vdotq_s32(sum, int8x16_t(b), int8x16_t(a));
}
#endif

#ifdef FL_HAS_INT8_DOT
// The low byte of each lane.
FL_INLINE void store_int8(char* to, Ints v) {
#if defined(__AVX512VNNI__)
  const __m128i bytes = _mm512_cvtepi32_epi8(__m512i(v));
#elif defined(__AVX2__)
  const auto halves = Ints(_mm256_shuffle_epi8(__m256i(v), __m256i(splat(0x0c080400))));
  const int32_t bytes[] = {halves[0], halves[4]};
#else
  const int32_t bytes = Ints(vqtbl1q_u8(uint8x16_t(v), uint8x16_t(splat(0x0c080400))))[0];
#endif
  __builtin_memcpy(to, &bytes, sizeof bytes);
}
#endif

}  // namespace
}  // namespace fl::cpu
