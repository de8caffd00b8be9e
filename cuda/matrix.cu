#include "cuda/matrix.h"

#include <climits>

#include "cuda/device.h"

namespace fl::cuda {
namespace {

struct Copy {
  Array source, target;
  int64_t rows, columns;
};

template <class T>
FL_KERNEL void copy_kernel(FL_PARAMETER(Copy) p) {
  each_by_thread(p.rows * p.columns, [&](int64_t i) {
    const int64_t row = i / p.columns, column = i % p.columns;
    p.target.at<T>(row, column) = p.source ? p.source.at<T>(row, column) : T{};
  });
}

}  // namespace

void copy(Context& context, const Array& source, const Array& target, int64_t rows, int64_t columns,
          DType dtype) {
  const auto kernel = size_of(dtype) == 8   ? copy_kernel<uint64_t>
                      : size_of(dtype) == 4 ? copy_kernel<uint32_t>
                      : size_of(dtype) == 2 ? copy_kernel<std::uint16_t>
                                            : copy_kernel<std::uint8_t>;
  context.launch(kernel, context.covering(rows * columns), Copy{source, target, rows, columns});
}

std::optional<Matrix> Matrix::of(const Array& sequence, int64_t steps, int64_t batch,
                                 int64_t columns, DType dtype) {
  const auto [outer, middle, inner] = sequence.strides;
  const int64_t stride = batch > 1 ? middle : steps > 1 ? outer : columns;
  if ((columns > 1 && inner != 1) || stride < columns || stride > INT_MAX ||
      (steps > 1 && outer != batch * stride))
    return std::nullopt;
  return Matrix{sequence.data, steps * batch, columns, stride, dtype};
}

std::optional<Matrix> Matrix::of(const View& view) {
  return of({view.data, 0, view.strides[0], view.strides[1]}, 1, view.shape[0], view.shape[1],
            view.dtype);
}

std::vector<Matrix> matrices_of(Context& context, const Weights& weights,
                                View CellWeights::* array) {
  std::vector<Matrix> matrices;
  for (const CellWeights& cell : weights.cells) {
    const View& view = cell.*array;
    if (!view) break;
    std::optional<Matrix> matrix = Matrix::of(view);
    if (!matrix) {
      matrix = Matrix::allocate(context, view.shape[0], view.shape[1], view.dtype);
      copy(context, Array(view), matrix->array(), matrix->rows, matrix->columns, view.dtype);
    }
    matrices.push_back(*matrix);
  }
  return matrices;
}

}  // namespace fl::cuda
