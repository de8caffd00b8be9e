// What a layer's input weights multiply, and its gradient.
#pragma once

#include "cuda/layer.h"
#include "cuda/products.h"
#include "cuda/words.h"

namespace fl::cuda {

inline int64_t widest_input(const Sizes& sizes) {
  return std::max(sizes.input, sizes.input_of(sizes.layers - 1));
}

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
  // With `zero_padding`, x is zero at steps that are not active. A weight's gradient needs that,
  // since it sums over every row, and 0 * NaN is NaN.
  InputStage(Context& context, const Lstm& call, bool zero_padding);

  // Directions are asked for in order. The matrix lasts until the next request.
  Matrix matrix(const Layer& layer, const Input& input, int direction);

 private:
  Context& context_;
  const Lstm& call_;
  std::optional<Matrix> x_;  // If the first layer can take it as it stands.
  void* scratch_ = nullptr;
};

// Takes the gradient of a layer's gates to that of its input.
class InputGradient {
 public:
  InputGradient(Context& context, Products& products, const Lstm& call);

  // `dx` is [steps, batch, step_features]. Either result may be absent.
  void write(const BackwardLayer& layer, const Input& input, const Array& dx, const Array& dstatic);

 private:
  Context& context_;
  Products& products_;
  const Lstm& call_;
  std::vector<Matrix> w_ih_;
  void* scratch_ = nullptr;
};

}  // namespace fl::cuda
