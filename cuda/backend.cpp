#include "cuda/backend.h"

#include <atomic>

#include "core/error.h"
#include "core/validate.h"
#include "cuda/tape.h"
#include "cuda/trial.h"
#include "cuda/walk.h"

namespace fl::cuda {
namespace {

std::atomic<std::optional<Tier>> forced_tier;

template <class Call>
void run_pass(Context& context, const Call& call, Pass pass) {
  // cuBLAS counts the rows of a matrix in 32 bits.
  if (call.steps * call.batch * call.weights.sizes.directions > kMaxAxis)
    fail(Fault::kValue, "on a GPU, steps * batch * directions must be at most ", kMaxAxis, ", got ",
         call.steps, " steps of ", call.batch);
  run(context, call, settle_plan(context, Problem::of(call, pass)));
}

}  // namespace

int64_t tape_width(const Sizes& sizes) { return Tape::width(sizes); }

void forward(Context& context, const Forward& call) { run_pass(context, call, Pass::kForward); }
void backward(Context& context, const Backward& call) { run_pass(context, call, Pass::kBackward); }

Plan best_plan(Context& context, const Problem& problem) {
  return choose_plan(context, problem, forced_tier);
}

Plan settle_plan(Context& context, const Problem& problem) {
  const Plan plan = best_plan(context, problem);
  return is_trusted(context, plan) ? plan : choose_plan(context, problem, Tier::kSteps);
}

std::optional<Tier> force_tier(std::optional<Tier> tier) { return forced_tier.exchange(tier); }

}  // namespace fl::cuda
