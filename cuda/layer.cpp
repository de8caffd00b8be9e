#include "cuda/layer.h"

namespace fl::cuda {

Layer::Layer(const Lstm& call, int64_t index, Marks marks)
    : index(index),
      steps(call.steps),
      batch(call.batch),
      hidden(call.weights.sizes.hidden),
      output(call.weights.sizes.output()),
      directions(call.weights.sizes.directions),
      reverse(call.reverse),
      dtype(call.weights.dtype),
      marks(marks),
      slots(call.slots),
      dropout(call.dropout) {}

Array state_of(const View& state, const Layer& layer) {
  Array array(state);
  array.data = advanced(state.data, layer.cell(0) * state.strides[0], state.dtype);
  return array;
}

Array cells_of(const View& cells, const Layer& layer, int direction) {
  return {advanced(cells.data, layer.cell(direction) * cells.strides[1], cells.dtype),
          cells.strides[0], cells.strides[2], cells.strides[3]};
}

Array output_of(const View& y, Output output) {
  return output == Output::kLast ? Array(y.data, 0, y.strides[0], y.strides[1]) : Array(y);
}

}  // namespace fl::cuda
