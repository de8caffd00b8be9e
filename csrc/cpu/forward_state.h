// The working copy of the state, and the outputs that pass between layers, going forward.
#pragma once

#include "cpu/plan.h"
#include "cpu/tape.h"

namespace fl::cpu {

// Each slice's part is kept apart from the others'.
template <class T>
class ForwardState {
 public:
  ForwardState(Arena& arena, const Forward& call, const Timeline& timeline, const Plan& plan,
               const int64_t* edges, int64_t lanes)
      : call_(call),
        sizes_(call.weights.sizes),
        timeline_(timeline),
        plan_(plan),
        edges_(edges),
        lanes_(lanes),
        tape_(call.tape ? Tape<T>::begin(call, call.tape) : Tape<T>(call, call.tape)),
        c_(planes(arena, sizes_.cells() * plan.unit_slices, 1,
                  largest_share(sizes_.hidden, plan.unit_slices, lanes))) {
    if (call.tape) return;
    h_ = planes(arena, sizes_.cells(), 2, sizes_.output());
    // Layers alternate between two buffers. In a wavefront each alternates between two of its own.
    const int64_t lower = sizes_.layers - 1;
    between_ = planes(arena, plan.layer_crews ? 2 * lower : std::min<int64_t>(lower, 2),
                      plan.window_steps, sizes_.width());
  }

  // Two positions of h alternate, unless the tape keeps them all.
  int64_t position_mask() const { return call_.tape ? -1 : 1; }
  Sequence<T> h(int64_t cell, int batch_slice) const {
    return call_.tape ? tape_.h(cell) : plane(h_, cell, batch_slice);
  }

  // From the slice's first unit, and the same at every step.
  Sequence<T> c(int64_t cell, int batch_slice, int unit_slice) const {
    return plane(c_, cell * plan_.unit_slices + unit_slice, batch_slice);
  }

  Sequence<T> gates(int64_t cell) const { return call_.tape ? tape_.gates(cell) : Sequence<T>(); }

  Sequence<T> output(int64_t layer, Range window, int batch_slice) const {
    if (call_.tape) return tape_.output(layer);
    const int64_t buffer =
        plan_.layer_crews ? 2 * layer + window.begin / plan_.window_steps % 2 : layer % 2;
    Sequence<T> output = plane(between_, buffer, batch_slice);
    output.first_step = call_.reverse ? call_.steps - window.end : window.begin;
    return output;
  }

  // Whether h is all zeros at the start, so that the first step has no recurrent product.
  bool starts_from_zeros() const {
    for (int64_t cell = 0; call_.initial && cell < sizes_.cells(); ++cell)
      for (int64_t row = 0; row < call_.batch; ++row) {
        const Strided<T> h = row_of<T>(call_.initial.h, cell, timeline_.stream(row));
        for (int64_t n = 0; n < sizes_.output(); ++n)
          if (*h.from(n).data != 0) return false;
      }
    return true;
  }

  void load(int batch_slice) {
    for_each_row(call_.initial, batch_slice, 0,
                 [&](Strided<T> callers, T* own, int64_t count, int64_t cell, int64_t row) {
                   const bool reset =
                       timeline_.resets(0, row) && !call_.reversed(cell % sizes_.directions);
                   if (!call_.initial || reset) return void(std::fill_n(own, padded(count), T(0)));
                   if (count % kMaxLanes)
                     std::fill_n(own + padded(count) - kMaxLanes, kMaxLanes, T(0));
                   callers.read(own, count);
                 });
  }

  void store(int batch_slice) const {
    for_each_row(call_.final, batch_slice, call_.steps & position_mask(),
                 [](Strided<T> callers, T* own, int64_t count, int64_t, int64_t) {
                   callers.write(own, count);
                 });
  }

 private:
  static constexpr int64_t kGap = kApart / sizeof(T);

  // Arrays of [steps, batch, pitch], each stored as one piece per slice of the batch.
  struct Planes {
    T* data;
    int64_t steps, pitch, stride;
  };

  Planes planes(Arena& arena, int64_t count, int64_t steps, int64_t width) const {
    const int64_t gaps = plan_.team().size() > 1 ? plan_.batch_slices * kGap : 0;
    const int64_t stride = checked_product(steps * call_.batch, padded(width)) + gaps;
    return {arena.take<T>(count, stride), steps, padded(width), stride};
  }

  Sequence<T> plane(const Planes& planes, int64_t index, int batch_slice) const {
    const int64_t first = edges_[batch_slice], rows = edges_[batch_slice + 1] - first;
    const int64_t piece = first * planes.steps * planes.pitch + batch_slice * kGap;
    return {planes.data + (index * planes.stride + piece - first * planes.pitch), rows,
            planes.pitch};
  }

  Range units(int unit_slice) const {
    return share(sizes_.hidden, unit_slice, plan_.unit_slices, lanes_);
  }

  template <class Visit>
  void for_each_row(const State& callers, int batch_slice, int64_t position, Visit visit) const {
    const Range rows{edges_[batch_slice], edges_[batch_slice + 1]};
    for (int64_t cell = 0; cell < sizes_.cells(); ++cell) {
      const auto plane = [&](const View& view, const Sequence<T>& own, int64_t at, Range columns) {
        for (int64_t row = rows.begin; row < rows.end; ++row)
          visit(row_of<T>(view, cell, timeline_.stream(row)).from(columns.begin), own(at, row).data,
                columns.size(), cell, row);
      };
      plane(callers.h, h(cell, batch_slice), position, {0, sizes_.output()});
      for (int unit_slice = 0; unit_slice < plan_.unit_slices; ++unit_slice)
        plane(callers.c, c(cell, batch_slice, unit_slice), 0, units(unit_slice));
    }
  }

  const Forward& call_;
  const Sizes& sizes_;
  const Timeline& timeline_;
  const Plan& plan_;
  const int64_t* edges_;
  int64_t lanes_;
  Tape<T> tape_;
  Planes c_, h_ = {}, between_ = {};
};

}  // namespace fl::cpu
