// The backward walk: layers from the top, crews, blocks of rows, chunks and steps from the end.
#include "core/indices.h"
#include "cpu/backend.h"
#include "cpu/backward_slice.h"
#include "cpu/embedding.h"
#include "cpu/wavefront.h"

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
        edges_(batch_edges(plan_, timeline_, arena_)) {
    prefer_huge_pages(call.dx);
    take_input_gradients();
    if (!call.dweights.empty()) take_weight_sums();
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
      for (int64_t layer = layers.begin; layer < layers.end && !call_.dweights.empty(); ++layer)
        deliver_weights(layer, part, parts);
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
    BackwardCell<T> cell{
        {kernels_, call_, timeline_, layer, direction,
         layer ? tape_.output(layer - 1) : Sequence<T>(call_.x)},
        tape_.gates(index),
        tape_.h(index),
        {top ? Sequence<T>(call_.dy) : between_[layer % 2][0],
         top ? Sequence<T>() : between_[layer % 2][1]},
        top ? last_steps_[direction] : nullptr,
        layer ? between_[(layer - 1) % 2][direction] : dx_[direction],
        layer ? Sequence<T>() : dstatic_[direction],
        call_.dweights.empty() ? WeightSums<T>{} : sums(layer, direction, plan_.batch_slice(crew)),
        shared_[crew]};
    for (Sequence<T>& dy : cell.dy)
      if (dy) dy.data += direction * sizes_.output() * dy.stride;
    return cell;
  }

  // Rows whose pitch is an odd number of cache lines, so that a column spreads over all cache sets.
  Matrix<T> take_matrix(int64_t rows, int64_t columns) {
    const int64_t pitch = (padded(columns) / kMaxLanes | 1) * kMaxLanes;
    return {arena_.take<T>(rows, pitch), pitch};
  }

  CrewBuffers<T> crew_buffers() {
    const int64_t columns = Packer(kernels_).gate_pitch(sizes_.hidden),
                  tokens = plan_.chunk_tokens();
    return {take_matrix(tokens, columns), call_.tokens ? take_matrix(tokens, columns) : Matrix<T>{},
            call_.static_features() ? take_matrix(plan_.block_rows, columns) : Matrix<T>{},
            sizes_.projection ? take_matrix(tokens, sizes_.projection) : Matrix<T>{}};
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

  // Likewise each slice of the batch has its own term of a layer's weight gradients.
  void take_weight_sums() {
    bool contiguous = true;
    for (const CellWeights& cell : call_.dweights)
      for (const View* view : {&cell.w_ih, &cell.w_hh, &cell.w_hr})
        if (*view) {
          contiguous &= view->inner_stride() == 1 && view->data;
          prefer_huge_pages(*view);
        }
    const int64_t gates = kGates * sizes_.hidden;
    const int64_t input = std::max(sizes_.input, sizes_.layers > 1 ? sizes_.width() : 0);
    const int64_t cells = plan_.layer_crews ? sizes_.layers : sizes_.directions;  // At a time.
    sums_ = arena_.make<WeightSums<T>>(plan_.batch_slices * cells, [&](int64_t index) {
      T* bias = call_.dweights[0].b_ih ? arena_.take<T>(gates) : nullptr;
      if (index < cells && contiguous) return WeightSums<T>{.bias = bias};
      return WeightSums<T>{take_matrix(gates, input), take_matrix(gates, sizes_.output()),
                           take_matrix(sizes_.projection, sizes_.hidden), bias};
    });
  }

  WeightSums<T> sums(int64_t layer, int64_t direction, int64_t batch_slice) const {
    const WeightSums<T>& own =
        sums_[plan_.layer_crews ? layer : batch_slice * sizes_.directions + direction];
    if (own.w_hh.data) return own;
    const CellWeights& wanted = call_.dweights[sizes_.cell(layer, direction)];
    const auto matrix = [](const View& view) { return Matrix<T>{view.at<T>(), view.strides[0]}; };
    return {matrix(wanted.w_ih), matrix(wanted.w_hh), matrix(wanted.w_hr), own.bias};
  }

  void deliver_weights(int64_t layer, int part, int parts) {
    for (int64_t direction = 0; direction < sizes_.directions; ++direction) {
      const CellWeights& wanted = call_.dweights[sizes_.cell(layer, direction)];
      const WeightSums<T> first = sums(layer, direction, 0);
      const auto deliver = [&](const View& view, Matrix<T> WeightSums<T>::* field) {
        const Range rows = share(view.shape[0], part, parts);
        for (int64_t slice = 1; slice < plan_.batch_slices; ++slice) {
          const Matrix<T> sum = first.*field, term = sums(layer, direction, slice).*field;
          for (int64_t row = rows.begin; row < rows.end; ++row)
            kernels_.add(sum[row], 1, term[row], sum[row], view.shape[1]);
        }
        if ((first.*field).data == view.data) return;
        if (view.strides[0] == 1) return write_column_major(view, first.*field, rows);
        for (int64_t row = rows.begin; row < rows.end; ++row)
          row_of<T>(view, row).write((first.*field)[row], view.shape[1]);
      };
      deliver(wanted.w_ih, &WeightSums<T>::w_ih);
      deliver(wanted.w_hh, &WeightSums<T>::w_hh);
      deliver(wanted.w_hr, &WeightSums<T>::w_hr);

      if (!first.bias) continue;
      const Range some = share(kGates * sizes_.hidden, part, parts, kMaxLanes);
      T* bias = first.bias + some.begin;
      for (int64_t slice = 1; slice < plan_.batch_slices; ++slice)
        kernels_.add(bias, 1, sums(layer, direction, slice).bias + some.begin, bias, some.size());
      for (const View* view : {&wanted.b_ih, &wanted.b_hh})
        if (*view) row_of<T>(*view, some.begin).write(bias, some.size());
    }
  }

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
  Sequence<T> dx_[2], dstatic_[2];  // By direction.
  Sequence<T> between_[2][2];       // Of the outputs of even and odd layers, by direction above.
  const int64_t* last_steps_[2] = {};
  WeightSums<T>* sums_ = nullptr;  // By slice of the batch and direction; in a wavefront, by layer.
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
