// The CUDA back end's operations, on calls that have been validated. They return once their work is
// on the context's stream.
#pragma once

#include "cuda/embedding.h"
#include "cuda/plan.h"
#include "cuda/table_gradient.h"

namespace fl::cuda {

int64_t tape_width(const Sizes& sizes);
void forward(Context& context, const Forward& call);
void backward(Context& context, const Backward& call);

// The best plan, and the one that a call would run by: the same, if its kernel is trusted.
Plan best_plan(Context& context, const Problem& problem);
Plan settle_plan(Context& context, const Problem& problem);

// For every later call in the process. Without a tier, the plan chooses again. Returns the last.
std::optional<Tier> force_tier(std::optional<Tier> tier);

}  // namespace fl::cuda
