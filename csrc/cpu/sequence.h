// Rows of numbers by step and batch row, in a caller's array or in scratch.
#pragma once

#include <algorithm>
#include <cstring>

#include "core/error.h"
#include "core/view.h"
#include "cpu/block.h"
#include "cpu/kernels.h"
#include "cpu/range.h"

namespace fl::cpu {

// One row, of any stride.
template <class T>
struct Strided {
  Strided(T* data, int64_t stride = 1) : data(data), stride(stride) {}
  Strided from(int64_t column) const { return {data + column * stride, stride}; }

  void read(T* to, int64_t count) const {
    if (stride == 1) return void(std::copy_n(data, count, to));
    for (int64_t i = 0; i < count; ++i) to[i] = data[i * stride];
  }
  void write(const T* values, int64_t count) const {
    if (stride == 1) return void(std::copy_n(values, count, data));
    for (int64_t i = 0; i < count; ++i) data[i * stride] = values[i];
  }
  void zero(int64_t count) const {
    if (stride == 1) return void(std::fill_n(data, count, T(0)));
    for (int64_t i = 0; i < count; ++i) data[i * stride] = 0;
  }

  // The row itself if it is contiguous, and otherwise a copy in `spare`.
  const T* contiguous(T* spare, int64_t count) const {
    if (stride == 1) return data;
    read(spare, count);
    return spare;
  }

  T* data;
  int64_t stride;
};

// A private copy of a row that other cores have just written. Copying has all of its lines in
// flight at once, where a product would miss on them one by one, and again after each eviction.
template <class T>
const T* fetched(T* copy, const T* row, int64_t count) {
  std::copy_n(row, count, copy);
  return copy;
}

// Starts taking a row from the cores that have read it. A store would wait for that, and hold up
// every store behind it. Unless it is inlined, GCC drops the call as having no effect.
template <class T>
FL_INLINE void claim(T* row, int64_t count) {
  for (int64_t i = 0; i < count; i += kCacheLine / sizeof(T)) __builtin_prefetch(row + i, 1);
}

// The last axis of `view` under the given leading indices.
template <class T>
Strided<T> row_of(const View& view, int64_t i = 0, int64_t j = 0, int64_t k = 0) {
  return {view.at<T>(i, j, k), view.inner_stride()};
}

template <class T>
struct Sequence {
  Sequence() = default;
  Sequence(T* data, int64_t batch, int64_t pitch)
      : data(data), step_stride(batch * pitch), row_stride(pitch) {}

  // A view of [batch, width] is the same at every step.
  explicit Sequence(const View& view) {
    if (!view) return;
    data = view.at<T>();
    step_stride = view.shape.rank == 3 ? view.strides[0] : 0;
    row_stride = view.strides[view.shape.rank - 2];
    stride = view.inner_stride();
  }

  explicit operator bool() const { return data != nullptr; }
  Strided<T> operator()(int64_t t, int64_t row) const {
    return {data + ((t - first_step) * step_stride + row * row_stride), stride};
  }

  // Where the rows of one step start, from a column on.
  Matrix<T> at(int64_t t, int64_t column = 0) const {
    return data ? Matrix<T>{(*this)(t, 0).from(column).data, row_stride} : Matrix<T>{};
  }

  // Where the steps of one row start, from `t` on, `delta` at a time.
  Matrix<T> along(int64_t t, int64_t row, int64_t delta) const {
    return data ? Matrix<T>{(*this)(t, row).data, delta * step_stride} : Matrix<T>{};
  }

  // The memory of some adjacent rows.
  Upcoming span(int64_t t, Range rows) const {
    return {(*this)(t, rows.begin).data, rows.size() * row_stride * int64_t{sizeof(T)}};
  }

  T* data = nullptr;
  int64_t step_stride = 0, row_stride = 0, stride = 1;
  int64_t first_step = 0;  // The step that `data` points at.
};

// A framework's result may be fresh memory, which costs far less to touch in huge pages.
inline void prefer_huge_pages(const View& view) {
  const int64_t count = view.count();
  if (!view || count * size_of(view.dtype) < 2 * kHugePage) return;
  int64_t last = 0;
  for (int axis = 0; axis < view.shape.rank; ++axis)
    last += (view.shape[axis] - 1) * view.strides[axis];
  if (last == count - 1) prefer_huge_pages(view.data, count * size_of(view.dtype));
}

// Calls run(T{}) with the scalar type of `dtype`, if the CPU computes in it.
template <class Run>
void with_scalar(DType dtype, Device device, const char* name, Run run) {
  if (device != Device{}) fail(Fault::kValue, name, " must be on the cpu like x, got ", device);
  if (dtype == DType::kFloat32) return run(float{});
  if (dtype == DType::kFloat64) return run(double{});
  fail(Fault::kType, name, " must be float32 or float64 on the CPU, got ", dtype);
}

}  // namespace fl::cpu
