// Numbers the distinct words of a run of tokens, in time and memory that ignore the vocabulary.
#pragma once

#include <algorithm>
#include <bit>

#include "core/arguments.h"
#include "cpu/arena.h"

namespace fl::cpu {

class WordIndex {
 public:
  WordIndex() = default;
  WordIndex(Arena& arena, int64_t most_words)
      : bits_(static_cast<int>(std::bit_width(static_cast<uint64_t>(most_words) * 2 + 1))),
        entries_(arena.take<Entry>(int64_t{1} << bits_)) {}

  void clear() { std::fill_n(entries_, int64_t{1} << bits_, Entry{-1, 0}); }

  // The number that `word` was given, which is `fresh` if it had none.
  int64_t number(int64_t word, int64_t fresh) {
    const uint64_t mask = (uint64_t{1} << bits_) - 1;
    uint64_t at = static_cast<uint64_t>(word) * 0x9e3779b97f4a7c15 >> (64 - bits_);
    while (entries_[at].word != word && entries_[at].word >= 0) at = (at + 1) & mask;
    if (entries_[at].word < 0) entries_[at] = {word, fresh};
    return entries_[at].number;
  }

 private:
  struct Entry {
    int64_t word, number;
  };
  int bits_ = 0;
  Entry* entries_ = nullptr;
};

// The words of a call, after word-type dropout.
class Words {
 public:
  static constexpr int64_t kDropped = -1;

  Words(const Tokens& tokens, const Timeline& timeline, uint64_t step_offset)
      : mask_(tokens.rate, tokens.seed.get(), tokens.scope),
        timeline_(timeline),
        ids_(tokens.ids),
        step_offset_(step_offset) {}

  int64_t operator()(int64_t t, int64_t row) const {
    const int64_t word = ids_(t, row);
    return mask_.drops(timeline_.stream(row), step_offset_ + t, word) ? kDropped : word;
  }

 private:
  WordMask mask_;
  const Timeline& timeline_;
  Indices ids_;
  uint64_t step_offset_;
};

}  // namespace fl::cpu
