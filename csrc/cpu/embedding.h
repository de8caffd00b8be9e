// The gradient of a table, shared by the embedding and by an LSTM that takes words.
#pragma once

#include "core/arguments.h"
#include "cpu/arena.h"
#include "cpu/sequence.h"

namespace fl::cpu {

// Sums `dx` by word over the active steps, in the order of the steps.
template <class T>
void sum_by_word(const Tokens& tokens, const Timeline& timeline, uint64_t step_offset,
                 const Sequence<T>& dx, const SparseRows& dtable, Arena& arena);

}  // namespace fl::cpu
