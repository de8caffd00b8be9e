// The plain types that host code hands to kernels.
#pragma once

#include <type_traits>

#include "core/view.h"

namespace fl::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kThreads = 256;  // In a block of any kernel.
inline constexpr int kWarps = kThreads / kWarpSize;

// The 16-bit types are storage only. All arithmetic is in Real.
struct Half {
  std::uint16_t bits;
};

struct BFloat16 {
  std::uint16_t bits;
};

template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

// Elements that move in one access.
template <class T, int kCount>
struct alignas(kCount * sizeof(T)) Vector {
  FL_INLINE T& operator[](int i) { return elements[i]; }
  FL_INLINE const T& operator[](int i) const { return elements[i]; }
  T elements[kCount];
};

using Packet = Vector<uint32_t, 4>;  // The widest access.
using Quad = Vector<float, 4>;

// Up to three axes of a View, at a third of its size among a kernel's parameters.
struct Array {
  Array() = default;
  explicit Array(const View& view)
      : data(view.data), strides{view.strides[0], view.strides[1], view.strides[2]} {}
  Array(void* data, int64_t outer, int64_t middle, int64_t inner = 0)
      : data(data), strides{outer, middle, inner} {}

  FL_INLINE explicit operator bool() const { return data != nullptr; }

  template <class T>
  FL_INLINE T& at(int64_t i, int64_t j = 0, int64_t k = 0) const {
    return static_cast<T*>(data)[i * strides[0] + j * strides[1] + k * strides[2]];
  }

  void* data = nullptr;
  int64_t strides[3] = {};
};

// `pointer`, moved on by `count` elements. Null stays null.
inline void* advanced(void* pointer, int64_t count, DType dtype) {
  return pointer ? static_cast<char*>(pointer) + count * size_of(dtype) : nullptr;
}

// Calls `function` with a value of the type that stores `dtype`.
template <class Function>
auto with_type(DType dtype, Function function) {
  if (dtype == DType::kFloat64) return function(double{});
  if (dtype == DType::kFloat16) return function(Half{});
  if (dtype == DType::kBFloat16) return function(BFloat16{});
  return function(float{});
}

}  // namespace fl::cuda
