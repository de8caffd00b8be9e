#include "cuda/device.h"
#include "cuda/matrix.h"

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

}  // namespace fl::cuda
