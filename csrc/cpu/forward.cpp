// The forward walk: windows of steps, layers, crews, blocks of rows, chunks, steps.
#include "core/indices.h"
#include "cpu/backend.h"
#include "cpu/forward_slice.h"
#include "cpu/forward_state.h"
#include "cpu/wavefront.h"

namespace fl::cpu {
namespace {

template <class T>
class ForwardPass {
 public:
  ForwardPass(const Forward& call, const Packed* packed)
      : call_(call),
        sizes_(call.weights.sizes),
        timeline_(call.timeline()),
        kernels_(packed ? packed->kernels<T>() : kernels<T>()),
        plan_(plan(call, job(packed))),
        edges_(batch_edges(plan_, timeline_, arena_)),
        state_(arena_, call, timeline_, plan_, edges_, kernels_.lanes),
        from_zeros_(state_.starts_from_zeros()) {
    if (sizes_.projection)
      unprojected_ = arena_.take<T>(plan_.team().crews * plan_.block_rows, padded(sizes_.hidden));
    const int64_t slices = plan_.slices(sizes_);
    slices_ = arena_.make<ForwardSlice<T>>(slices, [&](int64_t index) {
      if (slices > 1) arena_.keep_apart();
      return ForwardSlice<T>(arena_, kernels_, call, packed, plan_,
                             static_cast<int>(index) % plan_.unit_slices);
    });
  }

  // The caller's state is read first and written last, so an interrupted call leaves it whole.
  void run(Poll poll) {
    prefer_huge_pages(call_.y);
    if (call_.output == Output::kLast)
      for (int64_t row = 0; row < call_.batch; ++row) row_of<T>(call_.y, row).zero(sizes_.width());
    // Slices of the batch copy their own rows, which then stay in one core's cache.
    const bool in_crews = plan_.batch_slices > 1;
    if (!in_crews) state_.load(0);
    run_team(plan_.team(), arena_, poll, [&](Worker& worker) {
      if (in_crews) each_batch_slice(worker, [this](int slice) { state_.load(slice); });
      if (call_.steps > 0) plan_.layer_crews ? walk_layers_at_once(worker) : walk(worker);
      if (in_crews && call_.final && worker.commit())
        each_batch_slice(worker, [this](int slice) { state_.store(slice); });
    });
    if (!in_crews && call_.final) state_.store(0);
  }

 private:
  Job job(const Packed* packed) const {
    const Format format = packed ? packed->format() : format_of(call_.weights.cells[0].w_hh.dtype);
    Job job(call_.tape ? Pass::kRecording : Pass::kInference, kernels_, format, packed != nullptr);
    job.plain_steps = has_plain_steps(packed);
    return job;
  }

  // Whether every row takes every step, and a step is no more than its products and the plain cell.
  bool has_plain_steps(const Packed* packed) const {
    const bool peepholes =
        packed ? packed->has_peepholes() : static_cast<bool>(call_.weights.cells[0].peepholes);
    if (peepholes || call_.variant.clip != 0 || call_.variant.coupled) return false;
    if (call_.lengths || call_.mask || call_.tokens || call_.static_input) return false;
    if (call_.reset || call_.dropout.recurrent || call_.dropout.zoneout) return false;
    return !sizes_.projection && !call_.cells && (!call_.y || call_.y.inner_stride() == 1);
  }

  template <class Work>
  void each_batch_slice(Worker& worker, Work work) {
    const int parts_per_slice = plan_.direction_crews * plan_.unit_slices;
    worker.each_part([&](int part, int) {
      if (part % parts_per_slice == 0) work(part / parts_per_slice);
    });
  }

  // Crews meet after a layer only if they have a direction each.
  void walk(Worker& worker) {
    for_each_piece(
        {0, sizes_.layers}, plan_.direction_crews > 1 ? 1 : sizes_.layers, [&](Range layers) {
          worker.each_crew([&](int crew) {
            const Range directions = plan_.directions(crew, sizes_.directions);
            for_each_piece({0, call_.steps}, plan_.window_steps, [&](Range window) {
              for (int64_t layer = layers.begin; layer < layers.end; ++layer)
                for (int64_t direction = directions.begin; direction < directions.end; ++direction)
                  walk_cell(worker, crew, layer, direction, window);
              return !worker.cancelled();
            });
          });
          return !worker.cancelled();
        });
  }

  void walk_layers_at_once(Worker& worker) {
    walk_wavefront(
        worker, plan_, call_, Flow::kUp,
        [&](int, int64_t layer) { worker.phase(0, [&](int) { slices_[layer].select(layer); }); },
        [&](int crew, int64_t layer, Range window) { walk_cell(worker, crew, layer, 0, window); });
  }

  void walk_cell(Worker& worker, int crew, int64_t layer, int64_t direction, Range window) {
    const int batch_slice = plan_.batch_slice(crew);
    const Range batch{edges_[batch_slice], edges_[batch_slice + 1]};
    if (batch.size() == 0) return;
    const ForwardCell<T> cell = describe(layer, direction, window, crew);
    ForwardSlice<T>* slices = slices_ + plan_.first_slice(crew, layer);
    const int64_t operations = kGates * sizes_.hidden * (cell.features + sizes_.output());
    for_each_piece(batch, plan_.block_rows, [&](Range rows) {
      for_each_piece(window, plan_.chunk_steps, [&](Range chunk) {
        if (plan_.runs) {
          worker.phase(operations * rows.size() * chunk.size(), [&](int) {
            if (chunk.begin == window.begin)
              slices->begin_block(cell, rows, state_.c(cell.index, batch_slice, 0));
            slices->run_chunk(cell, chunk);
          });
          return !worker.cancelled();
        }
        for (int64_t position = chunk.begin; position < chunk.end; ++position) {
          // Preparations touch only the slice's own data, so they need no phase of their own.
          worker.phase(operations * rows.size(), [&](int index) {
            ForwardSlice<T>& slice = slices[index];
            if (position == window.begin)
              slice.begin_block(cell, rows, state_.c(cell.index, batch_slice, index));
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

  ForwardCell<T> describe(int64_t layer, int64_t direction, Range window, int crew) const {
    const int64_t index = sizes_.cell(layer, direction), pitch = padded(sizes_.hidden);
    const int batch_slice = plan_.batch_slice(crew);
    const bool last = layer == sizes_.layers - 1;
    const Sequence<T> x =
        layer ? state_.output(layer - 1, window, batch_slice) : Sequence<T>(call_.x);
    Sequence<T> y = last ? Sequence<T>(call_.y) : state_.output(layer, window, batch_slice);
    if (y) y.data += direction * sizes_.output() * y.stride;
    return {{kernels_, call_, timeline_, layer, direction, x},
            state_.h(index, batch_slice),
            state_.position_mask(),
            from_zeros_,
            state_.gates(index),
            y,
            last && call_.output == Output::kAll,
            {unprojected_ ? unprojected_ + crew * plan_.block_rows * pitch : nullptr, 0, pitch}};
  }

  const Forward& call_;
  const Sizes& sizes_;
  const Timeline timeline_;
  const Kernels<T>& kernels_;
  const Plan plan_;
  Arena arena_;
  const int64_t* edges_;
  ForwardState<T> state_;
  const bool from_zeros_;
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

// Slices can read 16-bit weights in place, but only Packed can pack them.
void forward_widening(const Forward& call, Poll poll) {
  Weights weights = call.weights;
  bool in_place = !repays_packing(call, Pass::kInference);
  for (const CellWeights& cell : weights.cells)
    in_place &= readable_in_place(cell.w_ih) && readable_in_place(cell.w_hh) &&
                (!cell.w_hr || readable_in_place(cell.w_hr));
  if (in_place) return forward(call, nullptr, poll);
  weights.dtype = weights.cells[0].w_hh.dtype;
  const Packed packed(weights, name_of(weights.dtype), true);
  forward(call, &packed, poll);
}

}  // namespace fl::cpu
