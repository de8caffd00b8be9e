// The gather with word-type dropout, and its sparse gradient.
#pragma once

#include "cuda/marks.h"

namespace fl::cuda {

void embed(Context& context, const Embedding& call);
void embed_backward(Context& context, const Embedding& call, const SparseRows& dtable);
void add_rows(Context& context, const RowUpdate& call);

// The steps of an LSTM call that its tokens were embedded for.
struct TokenSteps {
  Marks marks;
  Indices slots;
  uint64_t step_offset = 0;
};

// Sums `dx`, [steps, batch, features], by word. Each sum runs in the order of the tokens.
void write_table_gradient(Context& context, const Tokens& tokens, const TokenSteps& steps,
                          const Array& dx, const SparseRows& dtable);

}  // namespace fl::cuda
