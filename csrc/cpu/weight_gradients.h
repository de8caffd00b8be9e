// One slice's rows of the weight gradients: large products, at the end of each chunk.
#pragma once

#include <utility>

#include "cpu/backward_cell.h"
#include "cpu/operands.h"

namespace fl::cpu {

template <class T>
class WeightGradients {
 public:
  WeightGradients(Arena& arena, const Kernels<T>& kernels, const Backward& call, const Plan& plan,
                  Range units)
      : kernels_(kernels),
        packer_(kernels),
        sizes_(call.weights.sizes),
        units_(units),
        width_(kGates * units.size()),
        lists_(arena, std::max(kernels.panel(), sizes_.projection)),
        bias_(arena.take<T>(2, width_)),
        spare_(arena.take<T>(std::max(sizes_.output(), call.static_features()))) {
    const int64_t most_features =
        std::max({call.step_features(), call.static_features(),
                  sizes_.layers > 1 ? sizes_.width() : sizes_.output(), units.size()});
    inputs_ = arena.take<T>(packer_.size(plan.chunk_tokens(), most_features));
  }

  void begin_cell() {
    std::fill_n(bias_, width_, T(0));
    first_chunk_ = first_block_ = true;
  }

  // `unprojected` has this slice's outputs before any projection, by token.
  void add_chunk(const BackwardCell<T>& cell, const Chunk<T>& chunk, Matrix<T> unprojected) {
    const int64_t tokens = chunk.token_count();
    if (cell.sums.bias && tokens > 0) add_to_bias(cell.shared.dz, tokens);
    const bool first = std::exchange(first_chunk_, false);
    add_outer_products(cell.sums.w_ih, first, cell.dz_by_source(), chunk.source_count(),
                       cell.features, [&](int64_t source) { return chunk.sources()[source]; });
    const auto h_of = [&](int64_t token) -> const T* {
      const T* h = cell.h(chunk[token].position, chunk[token].row).data;
      if (!cell.call.dropout.recurrent) return h;
      cell.masks.recurrent(spare_, h, nullptr, chunk[token].row, {0, sizes_.output()});
      return spare_;
    };
    add_outer_products(cell.sums.w_hh, first, cell.shared.dz, tokens, sizes_.output(), h_of);
    if (!sizes_.projection) return;
    for (int64_t row = 0; row < sizes_.projection; ++row) {
      lists_.a[row] = cell.shared.dh.data + row;
      lists_.init[row] = lists_.c[row] = cell.sums.w_hr[row] + units_.begin;
    }
    packer_.matrix(inputs_, unprojected.data, unprojected.pitch, 1, tokens, units_.size())
        .multiply(kernels_, {sizes_.projection, units_.size(), tokens, lists_.a,
                             first ? nullptr : lists_.init, lists_.c, cell.shared.dh.pitch});
  }

  // The columns of the static features, from dz summed over each row's steps.
  void add_block(const BackwardCell<T>& cell, Range rows) {
    const auto features_of = [&](int64_t r) -> const T* {
      // Those of a row that never runs are padding.
      return runs(cell.timeline, rows.begin + r) ? cell.static_row(rows.begin + r, spare_)
                                                 : nullptr;
    };
    const Matrix<T>& w_ih = cell.sums.w_ih;
    add_outer_products({w_ih.data + cell.features, w_ih.pitch}, std::exchange(first_block_, false),
                       cell.shared.dz_row, rows.size(), cell.static_features, features_of);
  }

  void end_cell(const BackwardCell<T>& cell) const {
    if (cell.sums.bias) packer_.to_weight_order(cell.sums.bias, bias_, units_, sizes_.hidden);
  }

 private:
  static bool runs(const Timeline& timeline, int64_t row) {
    for (int64_t t = 0; t < timeline.length(row); ++t)
      if (timeline.active(t, row)) return true;
    return false;
  }

  // Summing in two levels keeps the rounding error down.
  void add_to_bias(Matrix<T> dz, int64_t tokens) {
    T* sum = bias_ + width_;
    for (int64_t token = 0; token < tokens; ++token)
      kernels_.add(sum, 1, dz[token] + kGates * units_.begin, token ? sum : nullptr, width_);
    kernels_.add(bias_, 1, sum, bias_, width_);
  }

  // sum[this slice's gate rows] (+)= the sum over k of dz[k] times the transpose of input(k)
  template <class Input>
  void add_outer_products(Matrix<T> sum, bool first, Matrix<T> dz, int64_t count, int64_t features,
                          Input input) {
    const T* const only = count == 1 ? input(0) : nullptr;
    const Operand<T> inputs = only ? Operand<T>{} : packer_.rows(inputs_, count, features, input);
    for (int64_t unit = units_.begin; unit < units_.end; unit += kernels_.lanes) {
      int64_t rows = 0;
      const auto list = [&](int gate, Range some, int64_t column) {
        for (int64_t n = 0; n < some.size(); ++n, ++rows) {
          lists_.a[rows] = dz.data + kGates * unit + column + n;
          lists_.init[rows] = lists_.c[rows] = sum[gate * sizes_.hidden + some.begin + n];
        }
      };
      packer_.for_each_gate_vector({unit, std::min(unit + kernels_.lanes, units_.end)}, list);
      // With few tokens the time goes into writing, which is quickest a few whole rows at a time.
      if (only) {
        for (int64_t r = 0; r < rows; ++r)
          kernels_.add(lists_.c[r], *lists_.a[r], only, first ? nullptr : lists_.c[r], features);
        continue;
      }
      for_each_piece({0, rows}, count <= 16 ? 4 : rows, [&](Range some) {
        inputs.multiply(kernels_, {some.size(), features, count, lists_.a + some.begin,
                                   first ? nullptr : lists_.init + some.begin,
                                   lists_.c + some.begin, dz.pitch});
        return true;
      });
    }
  }

  const Kernels<T>& kernels_;
  Packer<T> packer_;
  const Sizes& sizes_;
  Range units_;
  int64_t width_;  // This slice's columns of dz.
  RowLists<T> lists_;
  T *bias_, *spare_, *inputs_;
  bool first_chunk_ = true, first_block_ = true;  // The first writes, and the others add.
};

}  // namespace fl::cpu
