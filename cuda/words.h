// Tokens as kernels take them.
#pragma once

#include "core/arguments.h"
#include "cuda/types.h"

namespace fl::cuda {

struct Words {
  Words() = default;
  Words(const Tokens& tokens, uint64_t step_offset)
      : ids(tokens.ids),
        table(tokens.table),
        vocabulary(tokens.table.shape[0]),
        rate(tokens.rate),
        seed(tokens.seed),
        scope(tokens.scope),
        step_offset(step_offset) {}

  FL_INLINE bool knows(int64_t id) const { return id >= 0 && id < vocabulary; }

  FL_INLINE bool drops(int64_t id, int64_t t, int64_t stream) const {
    return WordMask(rate, seed.get(), scope).drops(stream, step_offset + t, id);
  }

  Indices ids;
  Array table;
  int64_t vocabulary = 0;
  Rate rate;
  Seed seed;
  Scope scope = Scope::kSequence;
  uint64_t step_offset = 0;
};

}  // namespace fl::cuda
