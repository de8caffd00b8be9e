// A run of steps for a block of rows, as the list of its active tokens and their inputs.
//
// Lengths, masks, word ids and input dropout all end here: the products only see row pointers.
#pragma once

#include "cpu/dropout.h"
#include "cpu/plan.h"
#include "cpu/sequence.h"
#include "cpu/tape.h"
#include "cpu/words.h"

namespace fl::cpu {

// One direction of one layer. A position counts the steps that it has taken.
template <class T>
struct CellWalk {
  CellWalk(const Kernels<T>& kernels, const Lstm& call, const Timeline& timeline, int64_t layer,
           int64_t direction, const Sequence<T>& input)
      : call(call),
        timeline(timeline),
        layer(layer),
        direction(direction),
        index(call.weights.sizes.cell(layer, direction)),
        reversed(call.reversed(direction)),
        features(layer ? call.weights.sizes.width() : call.step_features()),
        static_features(layer ? 0 : call.static_features()),
        input(input),
        masks(kernels, call, timeline, layer, direction) {}

  int64_t step_at(int64_t position) const {
    return reversed ? call.steps - 1 - position : position;
  }
  bool resets_first(int64_t row) const { return !reversed && timeline.resets(0, row); }
  bool resets_after(int64_t t, int64_t row) const { return timeline.resets(t + !reversed, row); }

  bool takes_words() const { return layer == 0 && call.tokens; }
  bool shares_words() const { return takes_words() && !masks.on_input(); }

  // The row's static features after dropout, in `spare` if need be.
  const T* static_row(int64_t row, T* spare) const {
    const T* values = row_of<T>(call.static_input, row).contiguous(spare, static_features);
    return masks.input(spare, values, 0, row, {features, features + static_features});
  }

  const Lstm& call;
  const Timeline& timeline;
  int64_t layer, direction, index;
  bool reversed;
  int64_t features, static_features;
  Sequence<T> input;  // Unless it takes words.
  CellMasks<T> masks;
};

template <class T>
class Chunk {
 public:
  static constexpr int32_t kNoSource = -1;  // A dropped word, whose input is zeros.

  struct Token {
    int32_t position, row;
    int32_t source;
  };

  Chunk(Arena& arena, const Lstm& call, const Plan& plan)
      : tokens_(arena.take<Token>(plan.chunk_tokens())),
        step_edges_(arena.take<int64_t>(plan.chunk_steps + 1)),
        sources_(arena.take<const T*>(plan.chunk_tokens())),
        first_tokens_(arena.take<int32_t>(plan.chunk_tokens())),
        pitch_(padded(std::max(call.step_features(), call.weights.sizes.width()))) {
    const Dropout& dropout = call.dropout;
    if (call.tokens || call.x.inner_stride() != 1 || dropout.input || dropout.between_layers)
      staged_ = arena.take<T>(plan.chunk_tokens(), pitch_);
    if (call.tokens) index_ = WordIndex(arena, plan.chunk_tokens());
  }

  // Lists the tokens in order of position, then row.
  void gather(const Kernels<T>& kernels, const CellWalk<T>& cell, Range positions, Range rows) {
    first_position_ = positions.begin;
    token_count_ = source_count_ = 0;
    if (cell.shares_words()) index_.clear();
    const Timeline& timeline = cell.timeline;
    const bool plain = !staged_ && !timeline.lengths && !timeline.mask;
    for (int64_t position = positions.begin; position < positions.end; ++position) {
      step_edges_[position - positions.begin] = token_count_;
      const int64_t t = cell.step_at(position);
      if (plain) {
        add_rows(cell.input.at(t), position, rows);
        continue;
      }
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        if (!timeline.active(t, row)) continue;
        const int32_t source = cell.takes_words()
                                   ? add_word(kernels, cell, t, row)
                                   : add_source(kernels, cell, cell.input(t, row), 1, t, row);
        tokens_[token_count_++] = {static_cast<int32_t>(position), static_cast<int32_t>(row),
                                   source};
      }
    }
    step_edges_[positions.size()] = token_count_;
  }

  int64_t token_count() const { return token_count_; }
  const Token& operator[](int64_t token) const { return tokens_[token]; }
  Range tokens_at(int64_t position) const {
    return {step_edges_[position - first_position_], step_edges_[position - first_position_ + 1]};
  }

  // The distinct input rows, contiguous and masked, and the first token that reads each.
  int64_t source_count() const { return source_count_; }
  const T* const* sources() const { return sources_; }
  int64_t first_token(int64_t source) const { return first_tokens_[source]; }

 private:
  // Rows that are all active, and their own sources as they lie.
  void add_rows(Matrix<T> input, int64_t position, Range rows) {
    auto token = static_cast<int32_t>(token_count_);
    for (int64_t row = rows.begin; row < rows.end; ++row, ++token) {
      tokens_[token] = {static_cast<int32_t>(position), static_cast<int32_t>(row), token};
      sources_[token] = input[row];
      first_tokens_[token] = token;
    }
    token_count_ = source_count_ = token;
  }

  int32_t add_word(const Kernels<T>& kernels, const CellWalk<T>& cell, int64_t t, int64_t row) {
    const Tokens& tokens = cell.call.tokens;
    const int64_t word = Words(tokens, cell.timeline, cell.call.dropout.step_offset)(t, row);
    if (word == Words::kDropped) return kNoSource;
    if (cell.shares_words())
      if (const int64_t known = index_.number(word, source_count_); known != source_count_)
        return static_cast<int32_t>(known);
    return add_source(kernels, cell, row_of<T>(tokens.table, word), T(tokens.rate.scale), t, row);
  }

  int32_t add_source(const Kernels<T>& kernels, const CellWalk<T>& cell, Strided<T> values, T scale,
                     int64_t t, int64_t row) {
    T* spare = staged_ ? staged_ + source_count_ * pitch_ : nullptr;
    const T* source = values.contiguous(spare, cell.features);
    if (scale != 1) {
      kernels.add(spare, scale, source, nullptr, cell.features);
      source = spare;
    }
    if (cell.masks.on_input()) source = cell.masks.input(spare, source, t, row, {0, cell.features});
    sources_[source_count_] = source;
    first_tokens_[source_count_] = static_cast<int32_t>(token_count_);
    return static_cast<int32_t>(source_count_++);
  }

  Token* tokens_;
  int64_t* step_edges_;
  const T** sources_;
  int32_t* first_tokens_;
  int64_t pitch_;
  T* staged_ = nullptr;
  WordIndex index_;
  int64_t first_position_ = 0, token_count_ = 0, source_count_ = 0;
};

}  // namespace fl::cpu
