// One slice's rows of the weight gradients: large products, at the end of each chunk.
#pragma once

#include <utility>

#include "cpu/thin_gradients.h"

namespace fl::cpu {

template <class T>
class WeightGradients {
 public:
  // With `scratch` it may take Winograd's product.
  WeightGradients(Arena& arena, const Kernels<T>& kernels, const Backward& call, const Plan& plan,
                  Range units, char* scratch)
      : kernels_(kernels),
        packer_(kernels),
        sizes_(call.weights.sizes),
        units_(units),
        scratch_(scratch),
        thin_(arena, kernels, call, plan, units),
        lists_(arena, std::max(kernels.panel(), sizes_.projection)),
        spare_(arena.take<T>(std::max(sizes_.output(), call.static_features()))) {
    const int64_t most_features =
        std::max({call.step_features(), call.static_features(),
                  sizes_.layers > 1 ? sizes_.width() : sizes_.output(), units.size()});
    inputs_ = arena.take<T>(packer_.balanced_size(plan.chunk_tokens(), most_features));
  }

  void begin_cell() {
    thin_.begin_cell();
    first_chunk_ = first_block_ = true;
  }

  // `unprojected` has this slice's outputs before any projection, by token.
  void add_chunk(const BackwardCell<T>& cell, const Chunk<T>& chunk, Matrix<T> unprojected) {
    const int64_t tokens = chunk.token_count();
    const bool first = std::exchange(first_chunk_, false);
    thin_.add_chunk(cell, chunk);
    if (thin_.features(cell) == 0)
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
      if (runs(cell.timeline, rows.begin + r)) return cell.static_row(rows.begin + r, spare_);
      // Those of a row that never runs are padding.
      std::fill_n(spare_, cell.static_features, T(0));
      return spare_;
    };
    const Matrix<T>& w_ih = cell.sums.w_ih;
    add_outer_products({w_ih.data + cell.features, w_ih.pitch}, std::exchange(first_block_, false),
                       cell.shared.dz_row, rows.size(), cell.static_features, features_of);
  }

  void end_cell(const BackwardCell<T>& cell) const { thin_.end_cell(cell); }

 private:
  static bool runs(const Timeline& timeline, int64_t row) {
    for (int64_t t = 0; t < timeline.length(row); ++t)
      if (timeline.active(t, row)) return true;
    return false;
  }

  // sum[this slice's gate rows] (+)= the sum over k of dz[k] times the transpose of input(k)
  template <class Input>
  void add_outer_products(Matrix<T> sum, bool first, Matrix<T> dz, int64_t count, int64_t features,
                          Input input) {
    const T* const only = count == 1 ? input(0) : nullptr;
    Operand<T> inputs = only ? Operand<T>{} : packer_.rows(inputs_, count, features, input);
    // Each side has to repay balancing the other.
    if (!only && scratch_ && suits_winograd(count, std::min(features, kGates * units_.size())))
      inputs = packer_.balanced(inputs_, count, features, false, scratch_);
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
  char* scratch_;
  ThinGradients<T> thin_;
  RowLists<T> lists_;
  T *spare_, *inputs_;
  bool first_chunk_ = true, first_block_ = true;  // The first writes, and the others add.
};

}  // namespace fl::cpu
