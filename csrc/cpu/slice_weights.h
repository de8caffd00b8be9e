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
    Range rows;
    bool gates, read_once;
  };

  bool in_place(const View& w) const { return !pack_ && readable_in_place(w); }
  static bool packs_late(const View& w, const Part& part) {
    return part.read_once && w.data && w.inner_stride() == 1;
  }

  int64_t room(const View& w, const Part& part) const {
    if (!w || in_place(w)) return 0;
    const int64_t columns = packs_late(w, part) ? LatePanels<T>::kRoom * kernels_.panel()
                                                : part.rows.size() * (part.gates ? kGates : 1);
    return Packer(kernels_).size(w.shape[1], columns);
  }

  CellOperands<T> from_packed(const CellOperands<T>& all) const {
    const int64_t width = kernels_.panel(), panel = input_.rows.begin / kernels_.lanes;
    return {all.input.from_panel(panel, width), all.recurrent.from_panel(panel, width),
            all.projection.from_panel(projection_.rows.begin / width, width),
            all.bias + panel * width, all.peepholes ? all.peepholes + panel * width : nullptr};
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
      return part.gates ? packer.gates_transposed(to, array, rows)
                        : packer.transposed(to, array, rows);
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
