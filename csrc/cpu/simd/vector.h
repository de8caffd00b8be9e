// Vectors of the target's width, and portable forms of the operations that a target may replace.
//
// A target's header defines kVectorBytes and kRegisters, includes this, and adds plain overloads,
// which win over these templates. Like all per-target code it has internal linkage.
#pragma once

#include <type_traits>
#include <utility>

#include "core/base.h"

namespace fl::cpu {
namespace {

template <class T, int kCount>
struct VectorTypes {
  typedef T Aligned __attribute__((vector_size(kCount * sizeof(T))));
  typedef T Unaligned __attribute__((vector_size(kCount * sizeof(T)), aligned(alignof(T))));
};

template <class T, int kCount>
using VectorOf = typename VectorTypes<T, kCount>::Aligned;

template <class T>
inline constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T>
using Vector = VectorOf<T, kLanes<T>>;

#if defined(__AVX2__) || defined(__aarch64__)
inline constexpr bool kHasFma = true;
#else
inline constexpr bool kHasFma = false;
#endif

using Floats = Vector<float>;
using Doubles = Vector<double>;
using Ints = Vector<int32_t>;

// Calls body(0) to body(kCount - 1) with constant indices, so that arrays stay in registers.
template <class Body, int... kIndex>
FL_INLINE constexpr void unroll(Body& body, std::integer_sequence<int, kIndex...>) {
  (body(std::integral_constant<int, kIndex>{}), ...);
}
template <int kCount, class Body>
FL_INLINE constexpr void unroll(Body body) {
  unroll(body, std::make_integer_sequence<int, kCount>{});
}
#define FL_LAMBDA __attribute__((always_inline))

FL_INLINE constexpr int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }
FL_INLINE constexpr int64_t larger(int64_t a, int64_t b) { return a > b ? a : b; }

template <class V>
FL_INLINE V load_as(const void* from) {
  V v;
  __builtin_memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
FL_INLINE Vector<T> load(const T* from) {
  return load_as<Vector<T>>(from);
}

// Through a typed pointer, since a memcpy would be taken to overwrite every pointer in memory.
template <class T>
FL_INLINE void store(T* to, Vector<T> v) {
  *reinterpret_cast<typename VectorTypes<T, kLanes<T>>::Unaligned*>(to) = v;
}

// To an aligned address, without fetching its line. Other threads may see it late, but not after an
// atomic update by this one.
template <class T, class V>
FL_INLINE void store_past_cache(T* to, V v) {
  store(to, v);
}

template <class T>
FL_INLINE Vector<T> splat(T x) {
  return x - Vector<T>{};
}

// 0, 1, 2 ...
template <class T, int kCount = kLanes<T>>
FL_INLINE VectorOf<T, kCount> lane_numbers() {
  VectorOf<T, kCount> numbers{};
  unroll<kCount>([&](int lane) FL_LAMBDA { numbers[lane] = lane; });
  return numbers;
}

// Stops the compiler from merging the making of `v` into its uses: as a memory operand that is
// loaded again for each, or as half of a fused multiply-add.
template <class V>
FL_INLINE void keep_in_register([[maybe_unused]] V& v) {
#if defined(__x86_64__)
  asm("" : "+v"(v));
#elif defined(__aarch64__)
  asm("" : "+w"(v));
#endif
}

// The first `count` lanes, 0 <= count < kLanes. Loads fill the rest with zeros.
template <class T>
FL_INLINE Vector<T> load_first(const T* from, int64_t count) {
  Vector<T> v{};
  for (int lane = 0; lane < kLanes<T>; ++lane)
    if (lane < count) v[lane] = from[lane];
  return v;
}

template <class T>
FL_INLINE void store_first(T* to, Vector<T> v, int64_t count) {
  for (int lane = 0; lane < kLanes<T>; ++lane)
    if (lane < count) to[lane] = v[lane];
}

// a * b + c with one rounding, whatever the optimiser's settings. Only where kHasFma.
template <class V>
V fused_multiply_add(V a, V b, V c) = delete;

// Both pass a NaN in `x` through.
template <class V>
FL_INLINE V at_most(V x, V limit) {
  return limit < x ? limit : x;
}

template <class V>
FL_INLINE V at_least(V x, V limit) {
  return limit > x ? limit : x;
}

// One vector of narrow weights, widened. `Void` only makes these templates.
template <class Void>
FL_INLINE Floats widen_bfloat16(const Void* from) {
  const auto narrow = load_as<VectorOf<std::uint16_t, kLanes<float>>>(from);
  return Floats(__builtin_convertvector(narrow, Vector<uint32_t>) << 16);
}

template <class Void>
FL_INLINE Floats widen_float16(const Void* from) {
  const auto narrow = load_as<VectorOf<std::uint16_t, kLanes<float>>>(from);
  const auto bits = __builtin_convertvector(narrow, Vector<uint32_t>);
  const auto magnitude = Ints(bits & 0x7fff);
  const Floats normal = Floats((magnitude << 13) + (magnitude >= 0x7c00 ? 224 << 23 : 112 << 23));
  const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24f;
  return Floats(Vector<uint32_t>(magnitude < 0x400 ? subnormal : normal) | (bits & 0x8000) << 16);
}

template <class Void>
FL_INLINE Ints widen_bytes(const Void* from) {
  return __builtin_convertvector(load_as<VectorOf<std::uint8_t, kLanes<float>>>(from), Ints);
}

// Lanes kIndex... of a followed by b.
template <int... kIndex, class V>
FL_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kIndex...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){kIndex...});
#endif
}

}  // namespace
}  // namespace fl::cpu
