// One thread's share of a cell going backward.
//
// It owns some units, and with them those columns of dz and those rows of the weight gradients; and
// some columns of h and of the input, whose gradients it computes from all of dz. Only dh is in the
// time loop: everything else is one large product per chunk.
#pragma once

#include <utility>

#include "cpu/weight_gradients.h"

namespace fl::cpu {

template <class T>
class alignas(kOwnLines) BackwardSlice {
 public:
  BackwardSlice(Arena& arena, const Kernels<T>& kernels, const Backward& call, const Plan& plan,
                int slice)
      : kernels_(kernels),
        packer_(kernels),
        call_(call),
        sizes_(call.weights.sizes),
        slice_(slice),
        slices_(plan.unit_slices),
        units_(own(sizes_.hidden)),
        outputs_(own(sizes_.output())),
        statics_(own(call.static_features())),
        depth_(kGates * sizes_.hidden),
        columns_{kGates * units_.begin, kGates * units_.end},
        chunk_(arena, call, plan),
        lists_(arena, plan.chunk_tokens()),
        cell_rows_(arena.take<CellGradientRow<T>>(plan.block_rows)),
        chunk_scratch_(plan.winograd_chunks ? arena.take<char>(kWinogradScratch) : nullptr),
        step_scratch_(plan.winograd_steps ? chunk_scratch_ : nullptr),
        weight_gradients_(arena, kernels, call, plan, units_, chunk_scratch_) {
    const auto matrix = [&](int64_t rows, int64_t columns) {
      return Matrix<T>{arena.take<T>(rows, padded(columns)), padded(columns)};
    };
    const auto panels = [&](int64_t depth, int64_t columns) {
      return arena.take<T>(packer_.balanced_size(depth, columns));
    };
    const int64_t rows = plan.block_rows, tokens = plan.chunk_tokens();
    const int64_t features = std::max(call.step_features(), sizes_.layers > 1 ? sizes_.width() : 0);
    dh_ = matrix(rows, outputs_.size());
    dc_ = matrix(rows, units_.size());
    fresh_ = matrix(rows, std::max(units_.size(), outputs_.size()));
    if (slices_ > 1) dz_step_ = matrix(rows, depth_ + kMaxLanes);
    if (!plan.pack) dz_by_gate_ = matrix(tokens, depth_);
    if (call.dropout.zoneout) dc_kept_ = matrix(rows, units_.size());
    if (sizes_.projection) unprojected_ = matrix(tokens, units_.size());
    spare_ = arena.take<T>(std::max(sizes_.hidden, sizes_.output()));
    w_hh_ = panels(depth_, outputs_.size());
    w_ih_ = panels(depth_, largest_share(features, slices_, kernels.lanes));
    w_static_ = panels(depth_, statics_.size());
    w_hr_ = panels(sizes_.projection, units_.size());
  }

  void begin_cell(const BackwardCell<T>& cell) {
    const CellWeights& w = call_.weights.cells[cell.index];
    features_ = own(cell.features);
    cell_adds_dy_ = !sizes_.projection && !call_.dropout.zoneout && !call_.dcells &&
                    !cell.last_step && cell.dy[0].stride == 1;
    if (call_.steps > 1 || call_.dinitial)
      recurrent_ = dz_operand(w_hh_, w.w_hh, outputs_, step_scratch_);
    if (cell.dx) input_ = dz_operand(w_ih_, w.w_ih, features_, chunk_scratch_);
    if (cell.dstatic) static_ = dz_operand(w_static_, w.w_ih, static_columns(cell), nullptr);
    if (w.w_hr)
      projection_ = packer_.matrix(w_hr_, w.w_hr.at<T>(0, units_.begin), w.w_hr.strides[0],
                                   w.w_hr.strides[1], sizes_.projection, units_.size());
    weight_gradients_.begin_cell();
  }

  void begin_block(const BackwardCell<T>& cell, Range rows) {
    rows_ = rows;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      zero_carry(row);
      if (const View& dh = call_.dfinal.h)
        row_of<T>(dh, cell.index, row).from(outputs_.begin).read(dh_of(row), outputs_.size());
      if (const View& dc = call_.dfinal.c)
        row_of<T>(dc, cell.index, row).from(units_.begin).read(dc_of(row), units_.size());
      if (cell.static_features)
        std::fill_n(cell.shared.dz_row[row - rows.begin] + columns_.begin, columns_.size(), T(0));
    }
  }

  void begin_chunk(const BackwardCell<T>& cell, Range positions) {
    chunk_.gather(kernels_, cell, positions, rows_);
  }

  // Completes dh and dc at the end of a step, and splits off what zoneout let through.
  void receive(const BackwardCell<T>& cell, int64_t position) {
    const int64_t t = cell.step_at(position);
    if (call_.reset)
      for (int64_t row = rows_.begin; row < rows_.end; ++row)
        if (cell.resets_after(t, row)) zero_carry(row);
    if (cell_adds_dy_) return;
    const Range tokens = chunk_.tokens_at(position);
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const int64_t row = chunk_[token].row, r = token - tokens.begin;
      T *dh = dh_of(row), *dc = dc_of(row);
      if (!cell.last_step || cell.last_step[row] == t)
        for (const Sequence<T>& dy : cell.dy)
          if (dy) accumulate(dh, dy(t, row), outputs_);
      if (call_.dcells) accumulate(dc, row_of<T>(call_.dcells, t, cell.index, row), units_);

      T* fresh = sizes_.projection ? cell.shared.dh[token] + outputs_.begin : fresh_[r];
      if (call_.dropout.zoneout) {
        cell.masks.split(Purpose::kZoneoutH, fresh, dh, dh, t, row, outputs_);
        cell.masks.split(Purpose::kZoneoutC, dc, dc_kept_[r], dc, t, row, units_);
      } else if (sizes_.projection) {
        std::copy_n(dh, outputs_.size(), fresh);
      }
    }
  }

  // From dh and dc to dz and the previous dc. With a projection it needs every slice's receive().
  void differentiate(const BackwardCell<T>& cell, int64_t position) {
    const int64_t t = cell.step_at(position);
    const Range tokens = chunk_.tokens_at(position);
    const bool zoneout = static_cast<bool>(call_.dropout.zoneout);
    const auto dy = [&](int n) {
      return cell_adds_dy_ ? cell.dy[n].at(t, units_.begin) : Matrix<T>{};
    };
    const Matrix<T> tape = cell.gates.at(t, kTapeVectors * units_.begin), dy0 = dy(0), dy1 = dy(1);
    const Matrix<T> dh = dh_, dc = dc_, dz = cell.shared.dz, unprojected = unprojected_;
    const int64_t first_row = rows_.begin, column = columns_.begin;
    for (int64_t token = tokens.begin; token < tokens.end; ++token) {
      const int64_t row = chunk_[token].row;
      cell_rows_[token - tokens.begin] = {.tape = tape[row],
                                          .dh = dh[row - first_row],
                                          .dy = {dy0[row], dy1[row]},
                                          .dc = dc[row - first_row],
                                          .dz = dz[token] + column,
                                          .h = unprojected[token]};
    }
    for (int64_t r = 0; r < tokens.size() && (sizes_.projection || zoneout); ++r) {
      lists_.a[r] = cell.shared.dh[tokens.begin + r];
      cell_rows_[r].dh = lists_.c[r] = fresh_[r];
    }
    if (sizes_.projection)
      projection_.multiply(
          kernels_, {tokens.size(), units_.size(), sizes_.projection, lists_.a, nullptr, lists_.c});
    kernels_.cell_gradients(cell_rows_, tokens.size(), units_.size());
    if (zoneout)
      for (int64_t r = 0; r < tokens.size(); ++r)
        kernels_.add(cell_rows_[r].dc, 1, dc_kept_[r], cell_rows_[r].dc, units_.size());
  }

  // From every slice's dz to the previous dh.
  void carry(const BackwardCell<T>& cell, int64_t position) {
    if (position == 0 && !call_.dinitial) return;
    const Range tokens = chunk_.tokens_at(position);
    const Dropout& dropout = call_.dropout;
    for (int64_t r = 0; r < tokens.size(); ++r) {
      lists_.a[r] = cell.shared.dz[tokens.begin + r];
      if (slices_ > 1) lists_.a[r] = fetched(dz_step_[r], lists_.a[r], depth_);
      lists_.init[r] = lists_.c[r] =
          dropout.recurrent ? fresh_[r] : dh_of(chunk_[tokens.begin + r].row);
    }
    // Whole vectors, since the rows have room and the next reader loads whole vectors.
    multiply_dz(recurrent_,
                {tokens.size(), round_up(outputs_.size(), kernels_.lanes), depth_, lists_.a,
                 dropout.zoneout && !dropout.recurrent ? lists_.init : nullptr, lists_.c, 1, 0,
                 position % 2 == 1,
                 position > 0 && slices_ == 1 ? cell.gates.span(cell.step_at(position - 1), rows_)
                                              : Upcoming{}});
    if (!dropout.recurrent) return;
    for (int64_t r = 0; r < tokens.size(); ++r) {
      const int64_t row = chunk_[tokens.begin + r].row;
      cell.masks.recurrent(dh_of(row), fresh_[r], dropout.zoneout ? dh_of(row) : nullptr, row,
                           outputs_);
    }
  }

  // Adds the chunk to the sums by row and by word, and then to the weight gradients.
  void sum_chunk(const BackwardCell<T>& cell) {
    for (int64_t token = 0; token < chunk_.token_count(); ++token) {
      const auto add = [&](T* sum, bool first) {
        sum += columns_.begin;
        kernels_.add(sum, 1, cell.shared.dz[token] + columns_.begin, first ? nullptr : sum,
                     columns_.size());
      };
      const auto [position, row, source] = chunk_[token];
      if (cell.static_features) add(cell.shared.dz_row[row - rows_.begin], false);
      if (cell.takes_words() && source != Chunk<T>::kNoSource)
        add(cell.shared.dz_source[source], chunk_.first_token(source) == token);
    }
    if (cell.sums.w_hh.data) weight_gradients_.add_chunk(cell, chunk_, unprojected_);
  }

  // The gradient of the chunk's input. That of a shared word all goes to its first token.
  void propagate_chunk(const BackwardCell<T>& cell) {
    if (!cell.dx) return;
    const Matrix<T> dz = cell.dz_by_source();
    for (int64_t token = 0; token < chunk_.token_count(); ++token) {
      const auto [position, row, source] = chunk_[token];
      T* dx = cell.dx(cell.step_at(position), row).data + features_.begin;
      if (source == Chunk<T>::kNoSource || chunk_.first_token(source) != token) {
        std::fill_n(dx, features_.size(), T(0));
        continue;
      }
      lists_.a[source] = dz[source];
      lists_.c[source] = dx;
    }
    multiply_dz(input_,
                {chunk_.source_count(), features_.size(), depth_, lists_.a, nullptr, lists_.c});
    if (!cell.masks.on_input()) return;
    for (int64_t source = 0; source < chunk_.source_count(); ++source) {
      const auto& token = chunk_[chunk_.first_token(source)];
      cell.masks.input(lists_.c[source], lists_.c[source], cell.step_at(token.position), token.row,
                       features_);
    }
  }

  void end_block(const BackwardCell<T>& cell) {
    for (int64_t row = rows_.begin; row < rows_.end && call_.dinitial; ++row) {
      if (cell.resets_first(row)) zero_carry(row);
      row_of<T>(call_.dinitial.h, cell.index, row)
          .from(outputs_.begin)
          .write(dh_of(row), outputs_.size());
      row_of<T>(call_.dinitial.c, cell.index, row)
          .from(units_.begin)
          .write(dc_of(row), units_.size());
    }
    if (cell.static_features == 0) return;
    if (cell.sums.w_ih.data) weight_gradients_.add_block(cell, rows_);
    if (!cell.dstatic) return;
    for (int64_t r = 0; r < rows_.size(); ++r) {
      lists_.a[r] = cell.shared.dz_row[r];
      lists_.c[r] = cell.dstatic(0, rows_.begin + r).data + statics_.begin;
    }
    multiply_dz(static_, {rows_.size(), statics_.size(), depth_, lists_.a, nullptr, lists_.c});
    for (int64_t r = 0; r < rows_.size(); ++r)
      cell.masks.input(lists_.c[r], lists_.c[r], 0, rows_.begin + r, static_columns(cell));
  }

  void end_cell(const BackwardCell<T>& cell) { weight_gradients_.end_cell(cell); }

 private:
  Range own(int64_t count) const { return share(count, slice_, slices_, kernels_.lanes); }
  Range static_columns(const BackwardCell<T>& cell) const {
    return {cell.features + statics_.begin, cell.features + statics_.end};
  }
  T* dh_of(int64_t row) const { return dh_[row - rows_.begin]; }
  T* dc_of(int64_t row) const { return dc_[row - rows_.begin]; }

  // Some columns of gate weights, for dz to multiply. With `scratch`, by Winograd's product.
  Operand<T> dz_operand(T* panels, const View& w, Range columns, char* scratch) const {
    if (dz_by_gate_.data && readable_in_place(w))
      return {.rows = {w.at<T>(0, columns.begin), w.strides[1], w.strides[0], 0, columns.size()}};
    const Operand<T> plain = packer_.gates(panels, w, columns);
    if (!scratch || !suits_winograd(depth_, columns.size())) return plain;
    return packer_.balanced(panels, depth_, columns.size(), false, scratch);
  }

  // Weights in place need the rows of dz, in lists_.a, rearranged into their own order.
  void multiply_dz(const Operand<T>& weights, Product<T> product) {
    if (weights.rows.data)
      for (int64_t r = 0; r < product.rows; ++r) {
        const T* dz = std::exchange(lists_.a[r], dz_by_gate_[r]);
        packer_.to_weight_order(dz_by_gate_[r], dz, {0, sizes_.hidden}, sizes_.hidden);
      }
    const bool thin = product.rows <= kMostStreamingRows && depth_ <= kDepthBlock &&
                      product.columns <= kernels_.panel() - kernels_.lanes;
    if (thin && !weights.rows.data && weights.format == Format::kFull)
      return kernels_.thin_product(product, weights.panels);
    weights.multiply(kernels_, product);
  }

  void zero_carry(int64_t row) {
    std::fill_n(dh_of(row), dh_.pitch, T(0));
    std::fill_n(dc_of(row), dc_.pitch, T(0));
  }

  void accumulate(T* sum, Strided<T> term, Range columns) {
    kernels_.add(sum, 1, term.from(columns.begin).contiguous(spare_, columns.size()), sum,
                 columns.size());
  }

  const Kernels<T>& kernels_;
  Packer<T> packer_;
  const Backward& call_;
  const Sizes& sizes_;
  int slice_, slices_;
  Range units_, outputs_, statics_, features_, rows_;
  bool cell_adds_dy_ = false;  // Then receive() has only resets to see to.
  int64_t depth_;              // All columns of dz.
  Range columns_;              // This slice's.
  Chunk<T> chunk_;
  RowLists<T> lists_;
  CellGradientRow<T>* cell_rows_;
  char *chunk_scratch_, *step_scratch_;  // For Winograd's product, or null.
  WeightGradients<T> weight_gradients_;

  Operand<T> recurrent_, input_, static_, projection_;
  T *w_hh_, *w_ih_, *w_static_, *w_hr_;  // Their panels.
  Matrix<T> dh_, dc_;                    // Carried, by row of the block.
  Matrix<T> fresh_, dc_kept_, dz_step_;  // By token of the step.
  Matrix<T> unprojected_, dz_by_gate_;   // By token of the chunk.
  T* spare_;
};

}  // namespace fl::cpu
