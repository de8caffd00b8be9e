// One thread's share of a cell going forward: some of the units, for a block of rows.
#pragma once

#include "cpu/forward_cell.h"
#include "cpu/slice_weights.h"

namespace fl::cpu {

template <class T>
class alignas(kOwnLines) ForwardSlice {
 public:
  ForwardSlice(Arena& arena, const Kernels<T>& kernels, const Forward& call, const Packed* packed,
               const Plan& plan, int slice)
      : kernels_(kernels),
        call_(call),
        sizes_(call.weights.sizes),
        shares_cell_(plan.unit_slices > 1),
        tape_outgrows_cache_(plan.tape_outgrows_cache),
        claims_y_(plan.interleaves_rows()),
        swept_bytes_(plan.swept_bytes),
        most_run_depth_(plan.most_run_depth),
        units_(share(sizes_.hidden, slice, plan.unit_slices, kernels.lanes)),
        outputs_(sizes_.projection
                     ? share(sizes_.projection, slice, plan.unit_slices, kernels.panel())
                     : units_),
        columns_(Packer(kernels).gate_columns(units_.size())),
        pitch_(Packer(kernels).gate_pitch(units_.size())),
        weights_(arena, kernels, call, packed, plan, units_, outputs_),
        chunk_(arena, call, plan),
        lists_(arena, plan.chunk_tokens()),
        cell_rows_(arena.take<CellRow<T>>(plan.block_rows)),
        run_rows_(plan.runs ? arena.take<RunRow<T>>(plan.block_rows) : nullptr),
        projected_(arena.take<T>(plan.chunk_tokens(), pitch_)),
        z_(arena.take<T>(plan.block_rows, pitch_)),
        spare_pitch_(padded(std::max({sizes_.hidden, sizes_.output(), call.static_features()}))) {
    if (call.static_features() > 0) static_ = arena.take<T>(plan.block_rows, pitch_);
    if (static_ || shares_cell_ || call.dropout.recurrent || call.dropout.zoneout)
      spare_ = arena.take<T>(plan.block_rows, spare_pitch_);
  }

  // Packs a cell's weights, if begin_block() would have to.
  void select(int64_t cell) { weights_.select(cell); }

  // `c` starts at this slice's first unit.
  void begin_block(const ForwardCell<T>& cell, Range rows, const Sequence<T>& c) {
    rows_ = rows;
    c_ = c;
    select(cell.index);
    if (cell.static_features == 0) return;
    for (int64_t r = 0; r < rows.size(); ++r) {
      lists_.a[r] = cell.static_row(rows.begin + r, spare(r));
      lists_.init[r] = weights_->bias;
      lists_.c[r] = static_ + r * pitch_;
    }
    weights_->input.multiply(kernels_, {rows.size(), columns_, cell.static_features, lists_.a,
                                        lists_.init, lists_.c, 1, cell.features});
  }

  // Projects the inputs of the chunk. A word that several rows share cannot include their bases.
  void begin_chunk(const ForwardCell<T>& cell, Range positions) {
    chunk_.gather(kernels_, cell, positions, rows_);
    const Matrix<const T> bases = this->bases(cell);
    const Matrix<T> projected{projected_, pitch_};
    for (int64_t source = 0; source < chunk_.source_count(); ++source) {
      lists_.init[source] = bases[chunk_[chunk_.first_token(source)].row];
      lists_.c[source] = projected[source];
    }
    weights_->input.multiply(kernels_, {.rows = chunk_.source_count(),
                                        .columns = columns_,
                                        .depth = cell.features,
                                        .a = chunk_.sources(),
                                        .init = adds_base_late(cell) ? nullptr : lists_.init,
                                        .c = lists_.c,
                                        .upcoming = read_next(cell, positions),
                                        .swept_bytes = swept_bytes_});
  }

  // The recurrent product and the cell. Without a projection this is the whole step.
  void step(const ForwardCell<T>& cell, int64_t position) {
    const Range tokens = chunk_.tokens_at(position);
    const int64_t t = cell.step_at(position);
    const bool recurs = position > 0 || !cell.from_zeros;
    list_rows(cell, position, recurs);
    if (claims_y_)
      for (int64_t r = 0; r < tokens.size(); ++r)
        if (T* y = cell_rows_[r].y) claim(y, units_.size());
    // Alternate steps run through the weights in opposite orders, to start on what is in cache.
    if (recurs)
      weights_->recurrent.multiply(kernels_, {.rows = tokens.size(),
                                              .columns = columns_,
                                              .depth = sizes_.output(),
                                              .a = lists_.a,
                                              .init = lists_.init,
                                              .c = lists_.c,
                                              .descending = position % 2 == 1,
                                              .upcoming = written_next(cell, t),
                                              .swept_bytes = swept_bytes_});
    kernels_.cells({cell_rows_, tokens.size(), units_.size(), call_.variant, weights_->peepholes,
                    tape_outgrows_cache_});
    if (!sizes_.projection) end_step(cell, position);
  }

  // In place of begin_chunk() and every step().
  void run_chunk(const ForwardCell<T>& cell, Range positions) {
    const Operand<T>& input = weights_->input;
    const Operand<T>& recurrent = weights_->recurrent;
    const bool takes_input =
        input.panels.depth <= most_run_depth_ && input.format == recurrent.format;
    takes_input ? chunk_.gather(kernels_, cell, positions, rows_) : begin_chunk(cell, positions);
    const int64_t t = cell.step_at(positions.begin), delta = cell.reversed ? -1 : 1;
    // Every row is active at every step, so a row's sources are evenly spaced.
    const int64_t rows = rows_.size(), next = positions.size() > 1 ? rows : 0;
    for (int64_t r = 0; r < rows; ++r) {
      const int64_t row = rows_.begin + r;
      const T* const* const x = chunk_.sources() + r;
      run_rows_[r] = {.init = takes_input ? Matrix<const T>{weights_->bias}
                                          : Matrix<const T>{projected_ + r * pitch_, rows * pitch_},
                      .x = {*x, x[next] - *x},
                      .h_before = cell.h_at(positions.begin)[row],
                      .c = c_(0, row).data,
                      .h = cell.gates ? cell.h.along(positions.begin + 1, row, 1)
                                      : Matrix<T>{cell.h_at(positions.end)[row]},
                      .y = cell.y.along(t, row, delta),
                      .tape = cell.gates.along(t, row, delta)};
    }
    kernels_.product(recurrent.format)
        .run({positions.size(), units_.size(), takes_input ? input.panels : Panels{},
              recurrent.panels, tape_outgrows_cache_},
             run_rows_, rows);
  }

  // The rest of a step with a projection, once every slice has written its units.
  void project(const ForwardCell<T>& cell, int64_t position) {
    const Range tokens = chunk_.tokens_at(position);
    for (int64_t r = 0; r < tokens.size(); ++r) {
      lists_.a[r] = cell.unprojected(0, r).data;
      lists_.c[r] = cell.h_at(position + 1, outputs_.begin)[chunk_[tokens.begin + r].row];
    }
    weights_->projection.multiply(
        kernels_, {tokens.size(), outputs_.size(), sizes_.hidden, lists_.a, nullptr, lists_.c});
    end_step(cell, position);
  }

 private:
  // Says where a step's product and cell read and write, for each active row. The first loop works
  // from copies, since each pointer that it stores might be a member. The second is for the
  // options.
  void list_rows(const ForwardCell<T>& cell, int64_t position, bool recurs) {
    const Range tokens = chunk_.tokens_at(position);
    const int64_t t = cell.step_at(position);
    const Matrix<const T> bases = this->bases(cell);
    const Matrix<T> projected{projected_, pitch_}, z{z_, pitch_}, c = c_.at(0);
    const Matrix<T> h_before = cell.h_at(position), h = cell.h_at(position + 1, units_.begin);
    const Matrix<T> y = cell_writes_y(cell) ? cell.y.at(t, units_.begin) : Matrix<T>{};
    const Matrix<T> tape = cell.gates.at(t, kTapeVectors * units_.begin);
    const RowLists<T> lists = lists_;
    for (int64_t r = 0; r < tokens.size(); ++r) {
      const auto [_, row, source] = chunk_[tokens.begin + r];
      const T* const init = source == Chunk<T>::kNoSource ? bases[row] : projected[source];
      lists.a[r] = h_before[row];
      lists.init[r] = init;
      lists.c[r] = z[r];
      cell_rows_[r] = {recurs ? z[r] : init, c[row], c[row], h[row], y[row], tape[row]};
    }

    const Dropout& dropout = call_.dropout;
    if (!spare_ && !sizes_.projection) return;
    for (int64_t r = 0; r < tokens.size(); ++r) {
      const auto [_, row, source] = chunk_[tokens.begin + r];
      if (adds_base_late(cell) && source != Chunk<T>::kNoSource) {
        kernels_.add(z[r], 1, lists.init[r], bases[row], columns_);
        cell_rows_[r].z = lists.init[r] = z[r];
      }
      if (dropout.recurrent) {
        cell.masks.recurrent(spare(r), lists.a[r], nullptr, row, {0, sizes_.output()});
        lists.a[r] = spare(r);
      } else if (shares_cell_) {
        lists.a[r] = fetched(spare(r), lists.a[r], sizes_.output());
      }
      if (dropout.zoneout) cell_rows_[r].c = spare(r);
      if (sizes_.projection) cell_rows_[r].h = cell.unprojected(0, r).data + units_.begin;
    }
  }

  // The next chunk's input, where chunks are single steps, which lie too far apart for the hardware
  // to follow.
  Upcoming read_next(const ForwardCell<T>& cell, Range positions) const {
    const bool wanted = positions.size() == 1 && positions.end < call_.steps && cell.layer == 0;
    if (!wanted || !cell.input || cell.input.row_stride != cell.features) return {};
    return cell.input.span(cell.step_at(positions.end), rows_);
  }

  // What the cell is about to write beyond the cache, if that is all this slice's own.
  Upcoming written_next(const ForwardCell<T>& cell, int64_t t) const {
    if (shares_cell_) return {};
    if (cell.gates && !tape_outgrows_cache_) return cell.gates.span(t, rows_);
    return cell.y && cell.y.row_stride == sizes_.output() ? cell.y.span(t, rows_) : Upcoming{};
  }

  // The part of a row's pre-activations that is the same at every step.
  Matrix<const T> bases(const ForwardCell<T>& cell) const {
    if (cell.static_features == 0) return {weights_->bias, 0};
    return {static_ - rows_.begin * pitch_, pitch_};
  }
  static bool adds_base_late(const ForwardCell<T>& cell) {
    return cell.static_features && cell.shares_words();
  }
  bool cell_writes_y(const ForwardCell<T>& cell) const {
    return cell.y && cell.y.stride == 1 && !sizes_.projection && !call_.dropout.zoneout;
  }
  T* spare(int64_t r) const { return spare_ + r * spare_pitch_; }

  // Whatever the options ask for beyond the plain cell.
  void end_step(const ForwardCell<T>& cell, int64_t position) {
    const Range tokens = chunk_.tokens_at(position);
    const bool writes_y = cell.y && !cell_writes_y(cell);
    if (tokens.size() == rows_.size() && !writes_y && !call_.dropout.zoneout && !call_.cells &&
        !call_.reset)
      return;
    const int64_t t = cell.step_at(position);
    int64_t r = 0;
    for (int64_t row = rows_.begin; row < rows_.end; ++row) {
      const bool active = r < tokens.size() && chunk_[tokens.begin + r].row == row;
      const T* h_before = cell.h_at(position, outputs_.begin)[row];
      T* h = cell.h_at(position + 1, outputs_.begin)[row];
      T* c = c_(0, row).data;
      if (active) {
        if (call_.dropout.zoneout) {
          cell.masks.zoneout(Purpose::kZoneoutC, c, spare(r), c, t, row, units_);
          cell.masks.zoneout(Purpose::kZoneoutH, h, h, h_before, t, row, outputs_);
        }
        if (writes_y) cell.y(t, row).from(outputs_.begin).write(h, outputs_.size());
        ++r;
      } else {
        std::copy_n(h_before, outputs_.size(), h);
        if (cell.zero_skipped) cell.y(t, row).from(outputs_.begin).zero(outputs_.size());
      }
      if (call_.cells) {
        const Strided<T> to = row_of<T>(call_.cells, t, cell.index, row).from(units_.begin);
        active ? to.write(c, units_.size()) : to.zero(units_.size());
      }
      if (cell.resets_after(t, row)) {
        std::fill_n(h, outputs_.size(), T(0));
        std::fill_n(c, units_.size(), T(0));
      }
    }
  }

  const Kernels<T>& kernels_;
  const Forward& call_;
  const Sizes& sizes_;
  bool shares_cell_, tape_outgrows_cache_, claims_y_;
  int64_t swept_bytes_, most_run_depth_;
  Range units_, outputs_;    // Of c and of h.
  int64_t columns_, pitch_;  // Of the gates.
  Range rows_;
  Sequence<T> c_;
  SliceWeights<T> weights_;
  Chunk<T> chunk_;
  RowLists<T> lists_;
  CellRow<T>* cell_rows_;
  RunRow<T>* run_rows_;
  T* projected_;  // [sources, pitch]
  T* z_;          // [rows, pitch]
  int64_t spare_pitch_;
  T* static_ = nullptr;  // [rows, pitch], bias included.
  T* spare_ = nullptr;   // [rows, spare_pitch]
};

}  // namespace fl::cpu
