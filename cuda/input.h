// What a layer's input weights multiply, and its gradient.
#pragma once

#include "cuda/layer.h"
#include "cuda/words.h"

namespace fl::cuda {

// x, tokens or the layer below, then the static features; all before dropout.
struct Input {
  // `below` is the output of the layer below, unless this is the first.
  Input(const Lstm& call, const Layer& layer, void* below);

  Array x;  // [steps, batch, step_features]
  Words words;
  Array static_input;
  int step_features, features;
};

// Gives each direction's input as a matrix, through scratch memory if it is not one as it stands.
class InputStage {
 public:
  InputStage(Context& context, const Lstm& call, bool zero_padding);

  // Directions are asked for in order. The matrix lasts until the next request.
  Matrix matrix(const Layer& layer, const Input& input, int direction);

 private:
  Context& context_;
  bool zero_padding_;  // Of x: a weight's gradient sums over every row, and 0 * NaN is NaN.
  int64_t capacity_;
  void* scratch_ = nullptr;
};

// Takes the gradient of a layer's gates to that of its input.
class InputGradient {
 public:
  InputGradient(Context& context, Products& products, const Lstm& call);

  // `dx` is [steps, batch, step_features]. Either result may be absent.
  void write(const BackwardLayer& layer, const Input& input, std::span<const CellWeights> weights,
             const Array& dx, const Array& dstatic);

 private:
  Context& context_;
  Products& products_;
  int64_t capacity_;
  void* scratch_ = nullptr;
};

}  // namespace fl::cuda
