// Dense matrices on the device.
#pragma once

#include <optional>

#include "core/arguments.h"
#include "cuda/context.h"

namespace fl::cuda {

// Row-major, with `stride` elements from one row to the next.
struct Matrix {
  static Matrix dense(void* data, int64_t rows, int64_t columns, DType dtype) {
    return {data, rows, columns, columns, dtype};
  }

  static Matrix allocate(Context& context, int64_t rows, int64_t columns, DType dtype) {
    return dense(context.allocate(rows * columns, dtype), rows, columns, dtype);
  }

  // A two-axis view, or the [steps * batch] rows of a sequence, if its strides make it a matrix.
  static std::optional<Matrix> of(const View& view);
  static std::optional<Matrix> of(const Array& sequence, int64_t steps, int64_t batch,
                                  int64_t columns, DType dtype);

  Matrix slice(int64_t first_row, int64_t count) const {
    return {advanced(data, first_row * stride, dtype), count, columns, stride, dtype};
  }

  Array array() const { return {data, stride, 1}; }
  Array sequence(int64_t batch) const { return {data, batch * stride, stride, 1}; }

  void* data = nullptr;
  int64_t rows = 0, columns = 0, stride = 0;
  DType dtype = DType::kFloat32;
};

// Copies between two-axis arrays of one dtype. An absent source is zeros.
void copy(Context& context, const Array& source, const Array& target, int64_t rows, int64_t columns,
          DType dtype);

// One array of every cell: itself if it is a matrix, or else a copy that is. Empty if it is absent.
std::vector<Matrix> matrices_of(Context& context, const Weights& weights,
                                View CellWeights::* array);

}  // namespace fl::cuda
