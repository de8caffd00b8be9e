// A borrowed, strided array on some device.
#pragma once

#include <initializer_list>
#include <iosfwd>

#include "core/base.h"

namespace fl {

enum class DType : unsigned char {
  kFloat32,
  kFloat64,
  kFloat16,
  kBFloat16,
  kInt32,
  kInt64,
  kInt8,
  kUInt8,
  kBool,
};

const char* name_of(DType dtype);  // As NumPy spells it.

FL_INLINE constexpr int size_of(DType dtype) {
  constexpr int kBytes[] = {4, 8, 2, 2, 4, 8, 1, 1, 1};
  return kBytes[static_cast<int>(dtype)];
}

FL_INLINE constexpr bool is_float(DType dtype) { return dtype <= DType::kBFloat16; }

// The type of sums and of the cell state.
FL_INLINE constexpr DType widened(DType dtype) {
  return dtype == DType::kFloat64 ? dtype : DType::kFloat32;
}

struct Device {
  int cuda = -1;  // The ordinal of a CUDA device, or -1 for the CPU.
  bool operator==(const Device&) const = default;
};

inline constexpr int kMaxRank = 4;

struct Shape {
  Shape() = default;
  Shape(std::initializer_list<int64_t> list) {
    for (int64_t size : list) sizes[rank++] = size;
  }
  FL_INLINE int64_t& operator[](int axis) { return sizes[axis]; }
  FL_INLINE int64_t operator[](int axis) const { return sizes[axis]; }
  bool operator==(const Shape&) const = default;

  int rank = 0;
  int64_t sizes[kMaxRank] = {};
};

struct View {
  FL_INLINE explicit operator bool() const { return name != nullptr; }

  FL_INLINE int64_t count() const {
    int64_t count = 1;
    for (int axis = 0; axis < shape.rank; ++axis) count *= shape[axis];
    return count;
  }

  // The address of an element, or of the first element under a shorter index.
  template <class T>
  FL_INLINE T* at(int64_t i = 0, int64_t j = 0, int64_t k = 0) const {
    return static_cast<T*>(data) + (i * strides[0] + j * strides[1] + k * strides[2]);
  }

  FL_INLINE int64_t inner_stride() const { return shape.rank ? strides[shape.rank - 1] : 0; }

  void swap_leading_axes();

  const char* name = nullptr;  // The argument's name in errors. Null marks an absent argument.
  void* data = nullptr;
  Shape shape;
  int64_t strides[kMaxRank] = {};  // In elements. Zero and negative strides are allowed.
  Device device;
  DType dtype = DType::kFloat32;
  bool writable = false;
};

// An int32 or int64 array of one or two axes, small enough to pass to a CUDA kernel.
struct Indices {
  Indices() = default;
  explicit Indices(const View& view)
      : data(view.data),
        strides{view.strides[0], view.strides[1]},
        wide(view.dtype == DType::kInt64) {}

  FL_INLINE explicit operator bool() const { return data != nullptr; }
  FL_INLINE int64_t operator()(int64_t i, int64_t j = 0) const {
    const int64_t offset = i * strides[0] + j * strides[1];
    return wide ? static_cast<const int64_t*>(data)[offset]
                : static_cast<const int32_t*>(data)[offset];
  }

  const void* data = nullptr;
  int64_t strides[2] = {};
  bool wide = false;
};

// The same for a boolean [steps, batch] array.
struct Flags {
  Flags() = default;
  explicit Flags(const View& view)
      : data(static_cast<const unsigned char*>(view.data)),
        strides{view.strides[0], view.strides[1]} {}

  FL_INLINE explicit operator bool() const { return data != nullptr; }
  FL_INLINE bool operator()(int64_t t, int64_t row) const {
    return data[t * strides[0] + row * strides[1]] != 0;
  }

  const unsigned char* data = nullptr;
  int64_t strides[2] = {};
};

std::ostream& operator<<(std::ostream& out, DType dtype);
std::ostream& operator<<(std::ostream& out, Device device);
std::ostream& operator<<(std::ostream& out, const Shape& shape);

}  // namespace fl
