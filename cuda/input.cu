#include "cuda/input_row.h"

namespace fl::cuda {
namespace {

struct Staging {
  Layer layer;
  Input input;
  int direction;
  void* target;
};

template <class T>
FL_KERNEL void stage_kernel(FL_PARAMETER(Staging) p) {
  const Layer& layer = p.layer;
  each_by_warp(layer.tokens(), [&](int64_t token) {
    gather_input(layer, p.input, p.direction, token / layer.batch, token % layer.batch,
                 static_cast<T*>(p.target) + token * p.input.features);
  });
}

struct Unstaging {
  // The gradient of a token's features, as one direction's weights saw them.
  template <class Number>
  FL_DEVICE const Number* features_of(int direction, int64_t token) const {
    return static_cast<const Number*>(staged) + (direction * layer.tokens() + token) * features;
  }

  Layer layer;
  const void* staged;  // Real [directions, steps * batch, features]
  int step_features, features;
  Array dx, dstatic;
};

template <class T>
FL_KERNEL void unstage_kernel(FL_PARAMETER(Unstaging) p) {
  using Number = Real<T>;
  const Layer& layer = p.layer;
  each_by_warp(p.dx ? layer.tokens() : 0, [&](int64_t token) {
    const int t = token / layer.batch, row = token % layer.batch;
    const InputMask<Number> first(layer, 0, t, row), second(layer, 1, t, row);
    for (int64_t column = lane_index(); column < p.step_features; column += kWarpSize) {
      Number sum = first(p.features_of<Number>(0, token)[column], column);
      if (layer.directions == 2) sum += second(p.features_of<Number>(1, token)[column], column);
      p.dx.at<T>(t, row, column) = narrow<T>(sum);
    }
  });

  const int static_features = p.features - p.step_features;
  each_by_thread(p.dstatic ? int64_t{layer.batch} * static_features : 0, [&](int64_t i) {
    const int row = i / static_features, feature = i % static_features;
    const int column = p.step_features + feature;
    Number total = 0;
    for (int direction = 0; direction < layer.directions; ++direction) {
      Number sum = 0;
      for (int t = 0; t < layer.steps; ++t)
        sum += p.features_of<Number>(direction, layer.token(t, row))[column];
      total += InputMask<Number>(layer, direction, 0, row)(sum, column);
    }
    p.dstatic.at<T>(row, feature) = narrow<T>(total);
  });
}

// Whether the weights multiply something other than the bare x.
bool is_transformed(const Lstm& call, int64_t layer) {
  if (call.dropout.input) return true;
  return layer > 0 ? static_cast<bool>(call.dropout.between_layers)
                   : call.tokens || call.static_features() > 0;
}

}  // namespace

Input::Input(const Lstm& call, const Layer& layer, void* below) {
  features = step_features = call.weights.sizes.input_of(layer.index);
  if (layer.index > 0) {
    x = layer.matrix(below, features, layer.dtype).sequence(layer.batch);
    return;
  }
  x = Array(call.x);
  words = Words(call.tokens, call.dropout.step_offset);
  static_input = Array(call.static_input);
  step_features = call.step_features();
}

InputStage::InputStage(Context& context, const Lstm& call, bool zero_padding)
    : context_(context), call_(call) {
  if (!is_transformed(call, 0) && !zero_padding)
    x_ =
        Matrix::of(Array(call.x), call.steps, call.batch, call.step_features(), call.weights.dtype);
  if (!x_ || is_transformed(call, call.weights.sizes.layers - 1))
    scratch_ = context.allocate(call.steps * call.batch * widest_input(call.weights.sizes),
                                call.weights.dtype);
}

Matrix InputStage::matrix(const Layer& layer, const Input& input, int direction) {
  if (layer.index == 0 && x_) return *x_;
  if (layer.index > 0 && !is_transformed(call_, layer.index))
    return layer.matrix(input.x.data, input.features, layer.dtype);

  const Matrix staged = layer.matrix(scratch_, input.features, layer.dtype);
  if (direction == 0 || layer.dropout.input)
    context_.launch(with_type(layer.dtype, []<class T>(T) { return stage_kernel<T>; }),
                    context_.covering(staged.rows * kWarpSize),
                    Staging{layer, input, direction, scratch_});
  return staged;
}

InputGradient::InputGradient(Context& context, Products& products, const Lstm& call)
    : context_(context),
      products_(products),
      call_(call),
      w_ih_(matrices_of(context, call.weights, &CellWeights::w_ih)) {}

void InputGradient::write(const BackwardLayer& layer, const Input& input, const Array& dx,
                          const Array& dstatic) {
  if (!dx && !dstatic) return;
  const auto direct = Matrix::of(dx, layer.steps, layer.batch, input.features, layer.dtype);
  if (dx && direct && !is_transformed(call_, layer.index)) {
    products_.assign(*direct, layer.dgates_of(0), w_ih_[layer.cell(0)]);
    if (layer.directions == 2) products_.add(*direct, layer.dgates_of(1), w_ih_[layer.cell(1)]);
    return;
  }

  const int64_t tokens = layer.tokens();
  const DType wide = widened(layer.dtype);
  if (!scratch_)
    scratch_ =
        context_.allocate(layer.directions * tokens * widest_input(call_.weights.sizes), wide);
  for (int d = 0; d < layer.directions; ++d)
    products_.assign(
        layer.matrix(advanced(scratch_, d * tokens * input.features, wide), input.features, wide),
        layer.dgates_of(d), w_ih_[layer.cell(d)]);
  context_.launch(
      with_type(layer.dtype, []<class T>(T) { return unstage_kernel<T>; }),
      context_.covering(std::max(tokens * kWarpSize, int64_t{layer.batch} * input.features)),
      Unstaging{layer, scratch_, input.step_features, input.features, dx, dstatic});
}

}  // namespace fl::cuda
