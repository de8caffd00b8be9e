// The backward walk: layers from the top, crews, blocks of rows, chunks and steps from the end.
#include "core/indices.h"
#include "cpu/backend.h"
#include "cpu/backward_slice.h"
#include "cpu/embedding.h"
#include "cpu/wavefront.h"
#include "cpu/weight_totals.h"

namespace fl::cpu {
namespace {

template <class T>
class BackwardPass {
 public:
  explicit BackwardPass(const Backward& call)
      : call_(call),
        sizes_(call.weights.sizes),
        timeline_(call.timeline()),
        kernels_(kernels<T>()),
        plan_(plan(call, {Pass::kBackward, kernels_})),
        tape_(call, call.tape),
        edges_(batch_edges(plan_, timeline_, arena_)),
        totals_(arena_, kernels_, call, plan_) {
    prefer_huge_pages(call.dx);
    take_input_gradients();
    if (call.output == Output::kLast) find_last_steps();
    shared_ =
        arena_.make<CrewBuffers<T>>(plan_.team().crews, [&](int64_t) { return crew_buffers(); });
    slices_ = arena_.make<BackwardSlice<T>>(plan_.slices(sizes_), [&](int64_t index) {
      arena_.keep_apart();
      return BackwardSlice<T>(arena_, kernels_, call, plan_,
                              static_cast<int>(index) % plan_.unit_slices);
    });
  }

  void run(Poll poll) {
    run_team(plan_.team(), arena_, poll, [this](Worker& worker) {
      plan_.layer_crews ? walk_layers_at_once(worker) : walk(worker);
    });
    if (call_.dtable)
      sum_by_word(call_.tokens, timeline_, call_.dropout.step_offset, dx_[0], call_.dtable, arena_);
  }

 private:
  void walk(Worker& worker) {
    for (int64_t layer = sizes_.layers - 1; layer >= 0; --layer) {
      worker.each_crew([&](int crew) {
        const Range directions = plan_.directions(crew, sizes_.directions);
        for (int64_t direction = directions.begin; direction < directions.end; ++direction) {
          const BackwardCell<T> cell = describe(layer, direction, crew);
          begin_cell(worker, crew, cell);
          walk_cell(worker, crew, cell, {0, call_.steps});
        }
      });
      deliver(worker, {layer, layer + 1});
    }
  }

  void walk_layers_at_once(Worker& worker) {
    walk_wavefront(
        worker, plan_, call_, Flow::kDown,
        [&](int crew, int64_t layer) { begin_cell(worker, crew, describe(layer, 0, crew)); },
        [&](int crew, int64_t layer, Range window) {
          walk_cell(worker, crew, describe(layer, 0, crew), window);
        });
    deliver(worker, {0, sizes_.layers});
  }

  void deliver(Worker& worker, Range layers) {
    worker.each_part([&](int part, int parts) {
      for (int64_t layer = layers.begin; layer < layers.end; ++layer)
        totals_.deliver(layer, part, parts);
      if (layers.begin == 0) deliver_inputs(part, parts);
    });
  }

  // A function that runs work(slice) on each of the crew's slices, as a phase of so many tokens.
  auto phases(Worker& worker, int crew, const BackwardCell<T>& cell) {
    BackwardSlice<T>* const slices = slices_ + plan_.first_slice(crew, cell.layer);
    const int64_t operations = kGates * sizes_.hidden * (cell.features + sizes_.output());
    return [&worker, slices, operations](int64_t tokens, auto work) {
      worker.phase(tokens * operations, [&](int index) { work(slices[index]); });
    };
  }

  void begin_cell(Worker& worker, int crew, const BackwardCell<T>& cell) {
    phases(worker, crew, cell)(1, [&](BackwardSlice<T>& slice) { slice.begin_cell(cell); });
  }

  // `window` counts steps from the end. Only a crew with one block may take less than all of them.
  // Empty blocks and chunks run too, since the first of them is what writes the weight gradients.
  void walk_cell(Worker& worker, int crew, const BackwardCell<T>& cell, Range window) {
    using Slice = BackwardSlice<T>;
    const auto phase = phases(worker, crew, cell);
    const Range batch{edges_[plan_.batch_slice(crew)], edges_[plan_.batch_slice(crew) + 1]};
    const bool begins = window.begin == 0, ends = window.end == call_.steps;
    if (batch.size() == 0) window = {};

    for_each_piece(batch, plan_.block_rows, [&](Range rows) {
      if (begins) phase(0, [&](Slice& slice) { slice.begin_block(cell, rows); });
      for_each_piece(window, plan_.chunk_steps, [&](Range from_end) {
        const Range chunk{call_.steps - from_end.end, call_.steps - from_end.begin};
        phase(0, [&](Slice& slice) { slice.begin_chunk(cell, chunk); });
        for (int64_t position = chunk.end - 1; position >= chunk.begin; --position) {
          phase(rows.size(), [&](Slice& slice) {
            if (position + 1 < chunk.end) slice.carry(cell, position + 1);
            slice.receive(cell, position);
            if (!sizes_.projection) slice.differentiate(cell, position);
          });
          if (sizes_.projection)
            phase(0, [&](Slice& slice) { slice.differentiate(cell, position); });
        }
        phase(rows.size() * chunk.size(), [&](Slice& slice) {
          if (chunk.size() > 0) slice.carry(cell, chunk.begin);
          slice.sum_chunk(cell);
        });
        phase(rows.size() * chunk.size(), [&](Slice& slice) { slice.propagate_chunk(cell); });
        return !worker.cancelled();
      });
      if (ends) phase(0, [&](Slice& slice) { slice.end_block(cell); });
      return !worker.cancelled();
    });
    if (ends) phase(0, [&](Slice& slice) { slice.end_cell(cell); });
  }

  BackwardCell<T> describe(int64_t layer, int64_t direction, int crew) const {
    const int64_t index = sizes_.cell(layer, direction);
    const bool top = layer == sizes_.layers - 1;
    BackwardCell<T> cell{{kernels_, call_, timeline_, layer, direction,
                          layer ? tape_.output(layer - 1) : Sequence<T>(call_.x)},
                         tape_.gates(index),
                         tape_.h(index),
                         {top ? Sequence<T>(call_.dy) : between_[layer % 2][0],
                          top ? Sequence<T>() : between_[layer % 2][1]},
                         top ? last_steps_[direction] : nullptr,
                         layer ? between_[(layer - 1) % 2][direction] : dx_[direction],
                         layer ? Sequence<T>() : dstatic_[direction],
                         totals_.term(layer, direction, plan_.batch_slice(crew)),
                         shared_[crew]};
    for (Sequence<T>& dy : cell.dy)
      if (dy) dy.data += direction * sizes_.output() * dy.stride;
    return cell;
  }

  CrewBuffers<T> crew_buffers() {
    const int64_t columns = Packer(kernels_).gate_pitch(sizes_.hidden),
                  tokens = plan_.chunk_tokens();
    const auto take = [&](bool needed, int64_t rows, int64_t width) {
      return needed ? take_matrix<T>(arena_, rows, width) : Matrix<T>{};
    };
    return {take(true, tokens, columns), take(static_cast<bool>(call_.tokens), tokens, columns),
            take(call_.static_features() > 0, plan_.block_rows, columns),
            take(sizes_.projection > 0, tokens, sizes_.projection)};
  }

  // Each direction writes its own term of an input's gradient, the first straight to the caller.
  void take_input_gradients() {
    const auto take = [&](int64_t steps, int64_t width) {
      return Sequence<T>(arena_.take<T>(steps * call_.batch, padded(width)), call_.batch,
                         padded(width));
    };
    for (int64_t direction = 0; direction < sizes_.directions; ++direction) {
      const auto term = [&](const View& wanted, int64_t steps, int64_t width) {
        return direction == 0 && wanted && wanted.inner_stride() == 1 ? Sequence<T>(wanted)
                                                                      : take(steps, width);
      };
      if (call_.dx || call_.dtable)
        dx_[direction] = term(call_.dx, call_.steps, call_.step_features());
      if (call_.dstatic) dstatic_[direction] = term(call_.dstatic, 1, call_.static_features());
      for (int64_t n = 0; n < std::min<int64_t>(sizes_.layers - 1, 2); ++n)
        between_[n][direction] = take(call_.steps, sizes_.width());
    }
  }

  void deliver_inputs(int part, int parts) {
    const auto deliver = [&](const Sequence<T>(&terms)[2], const View& wanted, int64_t width,
                             int64_t t, int64_t row) {
      T* sum = terms[0](t, row).data;
      if (terms[1]) kernels_.add(sum, 1, terms[1](t, row).data, sum, width);
      if (wanted && wanted.data != terms[0].data) Sequence<T>{wanted}(t, row).write(sum, width);
    };
    const Range steps = share(dx_[0] && call_.batch ? call_.steps : 0, part, parts);
    for (int64_t t = steps.begin; t < steps.end; ++t)
      for (int64_t row = 0; row < call_.batch; ++row) {
        if (timeline_.active(t, row)) {
          deliver(dx_, call_.dx, call_.step_features(), t, row);
        } else if (call_.dx) {
          row_of<T>(call_.dx, t, row).zero(call_.step_features());
        }
      }
    const Range rows = share(dstatic_[0] ? call_.batch : 0, part, parts);
    for (int64_t row = rows.begin; row < rows.end; ++row)
      deliver(dstatic_, call_.dstatic, call_.static_features(), 0, row);
  }

  void find_last_steps() {
    for (int64_t direction = 0; direction < sizes_.directions; ++direction)
      last_steps_[direction] = arena_.make<int64_t>(call_.batch, [&](int64_t row) {
        const int64_t length = timeline_.length(row), delta = call_.reversed(direction) ? 1 : -1;
        int64_t t = delta > 0 ? 0 : length - 1;
        while (t >= 0 && t < length && !timeline_.active(t, row)) t += delta;
        return t;
      });
  }

  const Backward& call_;
  const Sizes& sizes_;
  const Timeline timeline_;
  const Kernels<T>& kernels_;
  const Plan plan_;
  const Tape<T> tape_;
  Arena arena_;
  const int64_t* edges_;
  const WeightTotals<T> totals_;
  Sequence<T> dx_[2], dstatic_[2];  // By direction.
  Sequence<T> between_[2][2];       // Of the outputs of even and odd layers, by direction above.
  const int64_t* last_steps_[2] = {};
  CrewBuffers<T>* shared_;
  BackwardSlice<T>* slices_;
};

}  // namespace

void backward(const Backward& call, Poll poll) {
  with_scalar(call.weights.dtype, call.weights.device, "weights", [&]<class T>(T) {
    check_indices(call);
    BackwardPass<T>(call).run(poll);
  });
}

}  // namespace fl::cpu
