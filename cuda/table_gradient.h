// The sparse gradient of an embedding table, and the update by it.
#pragma once

#include "core/arguments.h"
#include "cuda/context.h"

namespace fl::cuda {

// Sums `dx`, [steps, batch, features], by word, over the timeline's active steps. Each sum runs in
// the order of the tokens.
void write_table_gradient(Context& context, const Tokens& tokens, const Timeline& timeline,
                          uint64_t step_offset, const Array& dx, const SparseRows& dtable);

void embed_backward(Context& context, const Embedding& call, const SparseRows& dtable);
void add_rows(Context& context, const RowUpdate& call);

}  // namespace fl::cuda
