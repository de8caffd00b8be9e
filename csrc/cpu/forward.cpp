// The forward walk: windows of steps, layers, crews, blocks of rows, chunks, steps.
#include "core/indices.h"
#include "cpu/backend.h"
#include "cpu/forward_slice.h"

namespace fl::cpu {
namespace {

template <class T>
class ForwardPass {
 public:
  ForwardPass(const Forward& call, const Packed* packed)
      : call_(call),
        sizes_(call.weights.sizes),
        timeline_(call.timeline()),
        kernels_(packed ? *packed->cells<T>().kernels : kernels<T>()),
        plan_(plan(call, job(packed))),
        tape_(call.tape ? Tape<T>::begin(call, call.tape) : Tape<T>(call, call.tape)),
        edges_(batch_edges(plan_, timeline_, arena_)),
        c_(arena_.take<T>(sizes_.cells() * call.batch, padded(sizes_.hidden))) {
    if (!call.tape) {
      h_ = arena_.take<T>(2 * sizes_.cells() * call.batch, padded(sizes_.output()));
      // Layers alternate between two buffers. In a wavefront each alternates between two of its
      // own.
      const int64_t buffers =
          plan_.layer_crews ? 2 * (sizes_.layers - 1) : std::min<int64_t>(sizes_.layers - 1, 2);
      between_ = arena_.take<T>(checked_product(buffers, plan_.window_steps * call.batch),
                                padded(sizes_.width()));
    }
    if (sizes_.projection)
      unprojected_ = arena_.take<T>(plan_.team().crews * plan_.block_rows, padded(sizes_.hidden));
    if (plan_.layer_crews) wave_ = arena_.take<ForwardCell<T>>(sizes_.layers);
    const int64_t slices = plan_.layer_crews ? sizes_.layers : plan_.team().size();
    slices_ = arena_.make<ForwardSlice<T>>(slices, [&](int64_t index) {
      return ForwardSlice<T>(arena_, kernels_, call, packed, plan_,
                             static_cast<int>(index) % plan_.unit_slices);
    });
  }

  // The caller's state is read first and written last, so an interrupted call leaves it whole.
  void run(Poll poll) {
    load_state();
    if (call_.output == Output::kLast)
      for (int64_t row = 0; row < call_.batch; ++row) row_of<T>(call_.y, row).zero(sizes_.width());
    if (call_.steps > 0)
      run_team(plan_.team(), arena_, poll, [this](Worker& worker) {
        plan_.layer_crews ? walk_wavefront(worker) : walk(worker);
      });
    if (call_.final) store_state();
  }

 private:
  Job job(const Packed* packed) const {
    const Format format = packed ? packed->format() : Format::kFull;
    return {call_.tape ? Pass::kRecording : Pass::kInference,
            kernels_.lanes,
            sizeof(T),
            weight_bytes<T>(format),
            kernels_.products[static_cast<int>(format)].group,
            packed != nullptr};
  }

  void walk(Worker& worker) {
    for_each_piece({0, call_.steps}, plan_.window_steps, [&](Range window) {
      for (int64_t layer = 0; layer < sizes_.layers; ++layer)
        worker.each_crew([&](int crew) {
          const Range directions = plan_.directions(crew, sizes_.directions);
          for (int64_t direction = directions.begin; direction < directions.end; ++direction)
            walk_cell(worker, crew, describe(layer, direction, window, crew), window);
        });
      return !worker.cancelled();
    });
  }

  void walk_cell(Worker& worker, int crew, const ForwardCell<T>& cell, Range window) {
    ForwardSlice<T>* slices = slices_ + crew * plan_.unit_slices;
    const Range batch{edges_[plan_.batch_slice(crew)], edges_[plan_.batch_slice(crew) + 1]};
    if (batch.size() == 0) return;
    const int64_t operations = kGates * sizes_.hidden * (cell.features + sizes_.output());
    for_each_piece(batch, plan_.block_rows, [&](Range rows) {
      for_each_piece(window, plan_.chunk_steps, [&](Range chunk) {
        for (int64_t position = chunk.begin; position < chunk.end; ++position) {
          // Preparations touch only the slice's own data, so they need no phase of their own.
          worker.phase(operations * rows.size(), [&](int index) {
            ForwardSlice<T>& slice = slices[index];
            if (position == window.begin && rows.begin == batch.begin) slice.begin_cell(cell);
            if (position == window.begin) slice.begin_block(cell, rows);
            if (position == chunk.begin) slice.begin_chunk(cell, chunk);
            slice.step(cell, position);
          });
          if (sizes_.projection)
            worker.phase(0, [&](int index) { slices[index].project(cell, position); });
        }
        return !worker.cancelled();
      });
      return !worker.cancelled();
    });
  }

  // A small layer's step is one chain of dependent operations. Layers that run a chunk apart are
  // independent, so they can go to different threads, and overlap within one.
  void walk_wavefront(Worker& worker) {
    const int64_t length = plan_.window_steps, windows = ceil_div(call_.steps, length);
    const int64_t operations =
        length * call_.batch * kGates * sizes_.hidden * (sizes_.input + sizes_.output());
    for (int64_t diagonal = 0; diagonal < windows + sizes_.layers - 1 && !worker.cancelled();
         ++diagonal)
      worker.each_crew([&](int crew) {
        const Range own = share(sizes_.layers, crew, plan_.layer_crews);
        const Range layers{std::max(own.begin, diagonal - windows + 1),
                           std::min(own.end, diagonal + 1)};
        worker.phase(operations * own.size(), [&](int) { advance_wave(crew, layers, diagonal); });
      });
  }

  void advance_wave(int crew, Range layers, int64_t diagonal) {
    const int64_t length = plan_.window_steps;
    for (int64_t layer = layers.begin; layer < layers.end; ++layer) {
      const int64_t begin = (diagonal - layer) * length;
      const Range window{begin, std::min(begin + length, call_.steps)};
      const auto& cell = *new (wave_ + layer) ForwardCell<T>(describe(layer, 0, window, crew));
      if (begin == 0) {
        slices_[layer].begin_cell(cell);
        slices_[layer].begin_block(cell, {0, call_.batch});
      }
      slices_[layer].begin_chunk(cell, window);
    }
    for (int64_t offset = 0; offset < length; ++offset)
      for (int64_t layer = layers.begin; layer < layers.end; ++layer) {
        const int64_t position = (diagonal - layer) * length + offset;
        if (position >= call_.steps) continue;
        slices_[layer].step(wave_[layer], position);
        if (sizes_.projection) slices_[layer].project(wave_[layer], position);
      }
  }

  ForwardCell<T> describe(int64_t layer, int64_t direction, Range window, int crew) const {
    const int64_t index = sizes_.cell(layer, direction), pitch = padded(sizes_.hidden);
    const bool last = layer == sizes_.layers - 1;
    Sequence<T> y = last ? Sequence<T>(call_.y) : output_of(layer, window);
    if (y) y.data += direction * sizes_.output() * y.stride;
    return {{kernels_, call_, timeline_, layer, direction,
             layer ? output_of(layer - 1, window) : Sequence<T>(call_.x)},
            h(index),
            position_mask(),
            c(index),
            call_.tape ? tape_.gates(index) : Sequence<T>(),
            y,
            last && call_.output == Output::kAll,
            call_.cells,
            {unprojected_ ? unprojected_ + crew * plan_.block_rows * pitch : nullptr, 0, pitch}};
  }

  Sequence<T> output_of(int64_t layer, Range window) const {
    if (call_.tape) return tape_.output(layer);
    const int64_t length = plan_.window_steps, pitch = padded(sizes_.width());
    const int64_t buffer = plan_.layer_crews ? 2 * layer + window.begin / length % 2 : layer % 2;
    Sequence<T> output(between_ + buffer * length * call_.batch * pitch, call_.batch, pitch);
    output.first_step = call_.reverse ? call_.steps - window.end : window.begin;
    return output;
  }

  int64_t position_mask() const { return call_.tape ? -1 : 1; }

  Sequence<T> h(int64_t cell) const {
    const int64_t pitch = padded(sizes_.output());
    return call_.tape ? tape_.h(cell)
                      : Sequence<T>(h_ + 2 * cell * call_.batch * pitch, call_.batch, pitch);
  }

  Sequence<T> c(int64_t cell) const {
    const int64_t pitch = padded(sizes_.hidden);
    return {c_ + cell * call_.batch * pitch, 0, pitch};
  }

  void load_state() {
    for (int64_t cell = 0; cell < sizes_.cells(); ++cell) {
      const bool forwards = !call_.reversed(cell % sizes_.directions);
      for (int64_t row = 0; row < call_.batch; ++row) {
        const bool given = call_.initial && !(forwards && timeline_.resets(0, row));
        const auto load = [&](const View& from, T* to, int64_t count) {
          if (given) row_of<T>(from, cell, timeline_.stream(row)).read(to, count);
          std::fill(to + (given ? count : 0), to + padded(count), T(0));
        };
        load(call_.initial.h, h(cell)(0, row).data, sizes_.output());
        load(call_.initial.c, c(cell)(0, row).data, sizes_.hidden);
      }
    }
  }

  void store_state() {
    for (int64_t cell = 0; cell < sizes_.cells(); ++cell)
      for (int64_t row = 0; row < call_.batch; ++row) {
        const int64_t stream = timeline_.stream(row);
        row_of<T>(call_.final.h, cell, stream)
            .write(h(cell)(call_.steps & position_mask(), row).data, sizes_.output());
        row_of<T>(call_.final.c, cell, stream).write(c(cell)(0, row).data, sizes_.hidden);
      }
  }

  const Forward& call_;
  const Sizes& sizes_;
  const Timeline timeline_;
  const Kernels<T>& kernels_;
  const Plan plan_;
  const Tape<T> tape_;
  Arena arena_;
  const int64_t* edges_;
  T* c_;
  T* h_ = nullptr;
  T* between_ = nullptr;            // The outputs of lower layers, for one window.
  ForwardCell<T>* wave_ = nullptr;  // By layer.
  T* unprojected_ = nullptr;
  ForwardSlice<T>* slices_;
};

}  // namespace

int64_t tape_width(const Sizes& sizes) {
  return sizes.cells() * tape_cell_width(sizes) + (sizes.layers - 1) * padded(sizes.width());
}

void forward(const Forward& call, const Packed* packed, Poll poll) {
  with_scalar(call.weights.dtype, call.weights.device, "weights", [&]<class T>(T) {
    check_indices(call, slot_limit(call));
    if (call.batch > 0) ForwardPass<T>(call, packed).run(poll);
  });
}

}  // namespace fl::cpu
