// What one slice multiplies by going forward: its part of a pack, or of the caller's arrays.
#pragma once

#include <utility>

#include "cpu/packed.h"
#include "cpu/plan.h"

namespace fl::cpu {

template <class T>
class SliceWeights {
 public:
  // `units` are the slice's of c, and `outputs` its of h.
  SliceWeights(Arena& arena, const Kernels<T>& kernels, const Forward& call, const Packed* packed,
               const Plan& plan, Range units, Range outputs)
      : kernels_(kernels),
        weights_(call.weights),
        packed_(packed),
        pack_(plan.pack),
        input_{units, true, plan.projects_once() && call.static_features() == 0},
        recurrent_{units, true, plan.recurs_once()},
        projection_{outputs, false, false} {
    take_scratch(arena, plan);
    if (packed) {
      if (plan.copies_packed) copy_ = arena.take<char>(packed->most_cell_bytes());
      return;
    }
    int64_t most = 0;
    for (const CellWeights& w : weights_.cells)
      most = std::max(most,
                      room(w.w_ih, input_) + room(w.w_hh, recurrent_) + room(w.w_hr, projection_));
    memory_ = arena.take<T>(most + 2 * Packer(kernels).gate_pitch(units.size()));
  }

  // Makes the operands those of a cell, unless they already are.
  void select(int64_t cell) {
    if (std::exchange(cell_, cell) == cell || input_.rows.size() + projection_.rows.size() == 0)
      return;
    operands_ = packed_ ? from_packed(packed_->operands<T>(cell, copy_))
                        : from_arrays(weights_.cells[cell]);
  }

  const CellOperands<T>* operator->() const { return &operands_; }

 private:
  // This slice's rows of one matrix.
  struct Part {
    int64_t columns() const { return rows.size() * (gates ? kGates : 1); }
    Range rows;
    bool gates, read_once;
    char* scratch = nullptr;
  };

  void take_scratch(Arena& arena, const Plan& plan) {
    const Sizes& sizes = weights_.sizes;
    const bool narrow = packed_ && packed_->format() != Format::kFull;
    if (narrow)
      input_.scratch =
          arena.take<char>(plan.chunk_tokens(),
                           product_scratch(std::max({sizes.input, sizes.width(), sizes.hidden})));
    if (plan.winograd_chunks) input_.scratch = arena.take<char>(kWinogradScratch);
    if (narrow || plan.winograd_steps) recurrent_.scratch = projection_.scratch = input_.scratch;
  }

  bool in_place(const View& w) const { return !pack_ && readable_in_place(w); }
  static bool balances(const View& w, const Part& part) {
    return part.scratch && suits_winograd(w.shape[1], w.shape[0]);
  }
  static bool packs_late(const View& w, const Part& part) {
    return part.read_once && !balances(w, part) && w.data && w.inner_stride() == 1;
  }

  int64_t room(const View& w, const Part& part) const {
    if (!w || in_place(w)) return 0;
    const Packer packer(kernels_);
    if (packs_late(w, part))
      return packer.size(w.shape[1], LatePanels<T>::kRoom * kernels_.panel());
    return packer.balanced_size(w.shape[1], part.columns());
  }

  CellOperands<T> from_packed(const CellOperands<T>& all) const {
    const int64_t width = kernels_.panel(), panel = input_.rows.begin / kernels_.lanes;
    const auto own = [&](const Operand<T>& whole, const Part& part) {
      Operand<T> operand = whole.from_panel(part.gates ? panel : part.rows.begin / width, width);
      operand.panels.scratch = part.scratch;
      return operand;
    };
    return {own(all.input, input_), own(all.recurrent, recurrent_),
            own(all.projection, projection_), all.bias + panel * width,
            all.peepholes ? all.peepholes + panel * width : nullptr};
  }

  CellOperands<T> from_arrays(const CellWeights& w) const {
    const Packer packer(kernels_);
    const Range units = input_.rows;
    const int64_t pitch = packer.gate_pitch(units.size());
    T* next = memory_ + 2 * pitch;
    const auto operand = [&](const View& array, const Part& part) -> Operand<T> {
      const Range rows = part.rows;
      if (!array) return {};
      if (in_place(array))
        return {.format = format_of(array.dtype),
                .rows = {array.at<char>(rows.begin * size_of(array.dtype)), array.strides[0],
                         array.strides[1], part.gates ? weights_.sizes.hidden : 0, rows.size()}};
      T* to = std::exchange(next, next + room(array, part));
      if (packs_late(array, part)) return {.late = {&array, rows, to}};
      const Operand<T> panels = part.gates ? packer.gates_transposed(to, array, rows)
                                           : packer.transposed(to, array, rows);
      return balances(array, part)
                 ? packer.balanced(to, array.shape[1], part.columns(), part.gates, part.scratch)
                 : panels;
    };
    return {operand(w.w_ih, input_), operand(w.w_hh, recurrent_), operand(w.w_hr, projection_),
            packer.bias(memory_, w, units), packer.peepholes(memory_ + pitch, w.peepholes, units)};
  }

  const Kernels<T>& kernels_;
  const Weights& weights_;
  const Packed* packed_;
  bool pack_;
  Part input_, recurrent_, projection_;
  CellOperands<T> operands_;
  int64_t cell_ = -1;
  T* memory_ = nullptr;  // The bias, the peepholes, then panels.
  char* copy_ = nullptr;
};

}  // namespace fl::cpu
