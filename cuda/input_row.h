// The device side of input.h: one token's features, with every dropout applied.
#pragma once

#include "cuda/device.h"
#include "cuda/input.h"

namespace fl::cuda {

// The product of the two masks on a layer's input, at one step of one sequence.
template <class Number>
class InputMask {
 public:
  FL_DEVICE InputMask(const Layer& layer, int direction, int t, int row) : layer_(layer) {
    const Dropout& dropout = layer.dropout;
    if (dropout.input) input_key_ = layer.mask_key(Purpose::kInput, layer.cell(direction), row, 0);
    if (between_layers())
      between_key_ =
          layer.mask_key(Purpose::kBetweenLayers, layer.index - 1, row, dropout.step_offset + t);
  }

  FL_DEVICE Number operator()(Number x, int column) const {
    if (between_layers()) x = apply(layer_.dropout.between_layers, between_key_, x, column);
    return layer_.dropout.input ? apply(layer_.dropout.input, input_key_, x, column) : x;
  }

 private:
  FL_DEVICE bool between_layers() const {
    return layer_.index > 0 && layer_.dropout.between_layers;
  }

  static FL_DEVICE Number apply(const Rate& rate, uint64_t key, Number x, int column) {
    return is_dropped(rate, key, column) ? 0 : x * Number(rate.scale);
  }

  const Layer& layer_;
  uint64_t input_key_ = 0, between_key_ = 0;
};

// The warp writes the token's features to `target`: zeros if the step is not active. An id that is
// out of range gives zeros too, since its row is marked bad.
template <class T>
FL_DEVICE void gather_input(const Layer& layer, const Input& input, int direction, int t, int row,
                            T* target) {
  const bool active = layer.marks(t, row).active();
  const T* source = nullptr;
  int64_t stride = 0;
  Real<T> scale = 1;
  if (const Words& words = input.words; active && words.ids && words.table) {
    const int64_t id = words.ids(t, row);
    if (words.knows(id) && !words.drops(id, t, layer.stream(row))) source = &words.table.at<T>(id);
    stride = words.table.strides[1];
    scale = words.rate.scale;
  } else if (active && input.x) {
    source = &input.x.at<T>(t, row);
    stride = input.x.strides[2];
  }

  const InputMask<Real<T>> mask(layer, direction, t, row);
  FL_UNROLL(4)
  for (int64_t column = lane_index(); column < input.features; column += kWarpSize) {
    Real<T> x = 0;
    if (column < input.step_features) {
      if (source) x = widen(source[column * stride]) * scale;
    } else if (active) {
      x = widen(input.static_input.at<T>(row, column - input.step_features));
    }
    target[column] = narrow<T>(mask(x, column));
  }
}

}  // namespace fl::cuda
