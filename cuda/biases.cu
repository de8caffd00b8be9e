#include "cuda/biases.h"
#include "cuda/device.h"

namespace fl::cuda {
namespace {

struct BiasSums {
  const void* rows;
  int directions, batch, columns;
  Array db_ih[2], db_hh[2];
};

template <class T>
FL_KERNEL void bias_kernel(FL_PARAMETER(BiasSums) p) {
  each_by_thread(int64_t{p.directions} * p.columns, [&](int64_t i) {
    const int direction = i >= p.columns, column = i - direction * p.columns;
    const auto* rows = static_cast<const Real<T>*>(p.rows) + column;
    double sum = 0;  // Free here, where loads set the pace, and a batch may be very long.
    FL_UNROLL(16)
    for (int row = 0; row < p.batch; ++row)
      sum += rows[(int64_t{direction} * p.batch + row) * p.columns];
    p.db_ih[direction].at<T>(column) = narrow<T>(sum);
    if (p.db_hh[direction]) p.db_hh[direction].at<T>(column) = narrow<T>(sum);
  });
}

}  // namespace

void write_bias_gradients(Context& context, const BackwardLayer& layer,
                          std::span<const CellWeights> dweights) {
  if (!dweights[0].b_ih) return;
  BiasSums sums{layer.dbiases, layer.directions, layer.batch, kGates * layer.hidden};
  for (int d = 0; d < layer.directions; ++d) {
    sums.db_ih[d] = Array(dweights[d].b_ih);
    sums.db_hh[d] = Array(dweights[d].b_hh);
  }
  context.launch(with_type(layer.dtype, []<class T>(T) { return bias_kernel<T>; }),
                 context.covering(int64_t{sums.directions} * sums.columns), sums);
}

}  // namespace fl::cuda
