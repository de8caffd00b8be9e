// One slice's gradients of the bias, and of the weights of an input with only a few features.
//
// Summed along the features, these would leave most lanes idle. So they are summed transposed, as a
// few rows times dz, where the bias is the weight of a feature that is always 1.
#pragma once

#include "cpu/backward_cell.h"
#include "cpu/operands.h"

namespace fl::cpu {

template <class T>
class ThinGradients {
 public:
  ThinGradients(Arena& arena, const Kernels<T>& kernels, const Backward& call, const Plan& plan,
                Range units)
      : kernels_(kernels),
        hidden_(call.weights.sizes.hidden),
        units_(units),
        features_(call.tokens || call.step_features() > kMostFeatures ? 0 : call.step_features()),
        inputs_{arena.take<T>(1 + features_, plan.chunk_tokens()), plan.chunk_tokens()},
        sums_{arena.take<T>(2 * (1 + features_), kGates * units.size()), kGates * units.size()} {
    std::fill_n(inputs_[0], plan.chunk_tokens(), T(1));
  }

  // How many features of the cell's input are summed here: all or none.
  int64_t features(const BackwardCell<T>& cell) const { return cell.layer == 0 ? features_ : 0; }

  void begin_cell() { std::fill_n(sums_.data, (1 + features_) * sums_.pitch, T(0)); }

  // Summing each chunk apart keeps the rounding error down.
  void add_chunk(const BackwardCell<T>& cell, const Chunk<T>& chunk) {
    const int64_t tokens = chunk.token_count(), rows = 1 + features(cell);
    if (tokens == 0 || (rows == 1 && !cell.sums.bias)) return;
    const T* a[1 + kMostFeatures];
    T* c[1 + kMostFeatures];
    for (int64_t row = 0; row < rows; ++row) {
      a[row] = inputs_[row];
      c[row] = sums_[rows + row];
      for (int64_t token = 0; row > 0 && token < tokens; ++token)
        inputs_[row][token] = chunk.sources()[token][row - 1];
    }
    const Matrix<T> dz = cell.shared.dz;
    const Operand<T> own_dz{.rows = {dz.data + kGates * units_.begin, 1, dz.pitch, 0, sums_.pitch}};
    own_dz.multiply(kernels_, {rows, sums_.pitch, tokens, a, nullptr, c});
    kernels_.add(sums_[0], 1, sums_[rows], sums_[0], rows * sums_.pitch);
  }

  void end_cell(const BackwardCell<T>& cell) const {
    const Packer packer(kernels_);
    if (cell.sums.bias) packer.to_weight_order(cell.sums.bias, sums_[0], units_, hidden_);
    if (!cell.sums.w_ih.data || features(cell) == 0) return;
    packer.for_each_gate_vector(units_, [&](int gate, Range some, int64_t column) {
      for (int64_t unit = some.begin; unit < some.end; ++unit, ++column)
        for (int64_t feature = 0; feature < features_; ++feature)
          cell.sums.w_ih[gate * hidden_ + unit][feature] = sums_[1 + feature][column];
    });
  }

 private:
  static constexpr int64_t kMostFeatures = 11;

  const Kernels<T>& kernels_;
  int64_t hidden_;
  Range units_;
  int64_t features_;
  Matrix<T> inputs_;  // A row of ones and one for each feature, by token.
  Matrix<T> sums_;    // Those rows times dz: over the cell, and then over the chunk.
};

}  // namespace fl::cpu
