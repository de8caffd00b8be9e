// Where crews sum the weight gradients, and how those sums reach the caller.
#pragma once

#include "cpu/backward_cell.h"

namespace fl::cpu {

// Each slice of the batch has its own term of a cell's gradients. The first is the caller's arrays,
// if their rows are contiguous. Layers take turns with the others, except in a wavefront.
template <class T>
class WeightTotals {
 public:
  WeightTotals(Arena& arena, const Kernels<T>& kernels, const Backward& call, const Plan& plan)
      : kernels_(kernels), call_(call), sizes_(call.weights.sizes), plan_(plan) {
    if (call.dweights.empty()) return;
    bool contiguous = true;
    for (const CellWeights& cell : call.dweights)
      for (const View* view : {&cell.w_ih, &cell.w_hh, &cell.w_hr})
        if (*view) {
          contiguous &= view->inner_stride() == 1 && view->data;
          prefer_huge_pages(*view);
        }
    const int64_t gates = kGates * sizes_.hidden;
    const int64_t input = std::max(sizes_.input, sizes_.layers > 1 ? sizes_.width() : 0);
    const int64_t cells = plan.layer_crews ? sizes_.layers : sizes_.directions;
    terms_ = arena.make<WeightSums<T>>(plan.batch_slices * cells, [&](int64_t index) {
      T* bias = call.dweights[0].b_ih ? arena.take<T>(gates) : nullptr;
      if (index < cells && contiguous) return WeightSums<T>{.bias = bias};
      return WeightSums<T>{take_matrix<T>(arena, gates, input),
                           take_matrix<T>(arena, gates, sizes_.output()),
                           take_matrix<T>(arena, sizes_.projection, sizes_.hidden), bias};
    });
  }

  WeightSums<T> term(int64_t layer, int64_t direction, int64_t batch_slice) const {
    if (!terms_) return {};
    const WeightSums<T>& own =
        terms_[plan_.layer_crews ? layer : batch_slice * sizes_.directions + direction];
    if (own.w_hh.data) return own;
    const CellWeights& wanted = call_.dweights[sizes_.cell(layer, direction)];
    const auto matrix = [](const View& view) { return Matrix<T>{view.at<T>(), view.strides[0]}; };
    return {matrix(wanted.w_ih), matrix(wanted.w_hh), matrix(wanted.w_hr), own.bias};
  }

  // Adds up one part of a layer's terms, in a fixed order, into the caller's arrays.
  void deliver(int64_t layer, int part, int parts) const {
    if (!terms_) return;
    for (int64_t direction = 0; direction < sizes_.directions; ++direction) {
      const CellWeights& wanted = call_.dweights[sizes_.cell(layer, direction)];
      const WeightSums<T> first = term(layer, direction, 0);
      const auto add_up = [&](const View& view, Matrix<T> WeightSums<T>::* field) {
        const Range rows = share(view.shape[0], part, parts);
        for (int64_t slice = 1; slice < plan_.batch_slices; ++slice) {
          const Matrix<T> sum = first.*field, more = term(layer, direction, slice).*field;
          for (int64_t row = rows.begin; row < rows.end; ++row)
            kernels_.add(sum[row], 1, more[row], sum[row], view.shape[1]);
        }
        if ((first.*field).data == view.data) return;
        if (view.strides[0] == 1) return write_column_major(view, first.*field, rows);
        for (int64_t row = rows.begin; row < rows.end; ++row)
          row_of<T>(view, row).write((first.*field)[row], view.shape[1]);
      };
      add_up(wanted.w_ih, &WeightSums<T>::w_ih);
      add_up(wanted.w_hh, &WeightSums<T>::w_hh);
      add_up(wanted.w_hr, &WeightSums<T>::w_hr);

      if (!first.bias) continue;
      const Range some = share(kGates * sizes_.hidden, part, parts, kMaxLanes);
      T* bias = first.bias + some.begin;
      for (int64_t slice = 1; slice < plan_.batch_slices; ++slice)
        kernels_.add(bias, 1, term(layer, direction, slice).bias + some.begin, bias, some.size());
      for (const View* view : {&wanted.b_ih, &wanted.b_hh})
        if (*view) row_of<T>(*view, some.begin).write(bias, some.size());
    }
  }

 private:
  // Packing a block into one panel transposes it.
  void write_column_major(const View& view, Matrix<T> sum, Range rows) const {
    constexpr int64_t kDepth = 64;
    T block[kDepth * kPanelVectors * kMaxLanes];
    const int64_t width = kernels_.panel();
    for (int64_t k = 0; k < view.shape[1]; k += kDepth)
      for (int64_t row = rows.begin; row < rows.end; row += width) {
        const int64_t depth = std::min(kDepth, view.shape[1] - k);
        const int64_t count = std::min(width, rows.end - row);
        kernels_.pack({block, 0, sum[row] + k, 1, sum.pitch, depth, count});
        for (int64_t n = 0; n < depth; ++n)
          std::copy_n(block + n * width, count, view.at<T>(row, k + n));
      }
  }

  const Kernels<T>& kernels_;
  const Backward& call_;
  const Sizes& sizes_;
  const Plan& plan_;
  WeightSums<T>* terms_ = nullptr;  // By slice of the batch and direction, or else by layer.
};

}  // namespace fl::cpu
