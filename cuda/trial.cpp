#include "cuda/trial.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <mutex>
#include <tuple>

#include "core/error.h"
#include "cuda/tape.h"
#include "cuda/trial_kernels.h"
#include "cuda/walk.h"

namespace fl::cuda {
namespace {

constexpr int64_t kSteps = 5;  // Each copy of a hand-over is used again, in both phases.
constexpr int64_t kInput = 8;

// As a share of an array's largest element. A wrong fragment or a lost message is of order one.
double tolerance(const Problem& problem) {
  if (problem.dtype == DType::kFloat64) return 1e-10;
  constexpr double kByFormat[] = {1e-2, 6e-2, 1e-2, 1e-4};
  return kByFormat[static_cast<int>(problem.format())];
}

// One layer of the plan's hidden size, with a full team and a partial one, on made-up values.
class Trial {
 public:
  Trial(Context& context, const Plan& plan) : context_(context), plan_(plan) {
    Problem& problem = plan_.problem;
    Sizes& sizes = problem.sizes;
    sizes.layers = 1;
    sizes.input = std::min(sizes.input, kInput);
    problem.steps = plan.persistent() ? kSteps : 1;
    if (plan.persistent()) problem.batch = std::min<int64_t>(problem.batch, plan.team.rows + 1);

    const int64_t gates = kGates * sizes.hidden;
    const DType dtype = problem.dtype;
    const auto matrix = [&](int64_t rows, int64_t depth) {
      return noise({rows, depth}, dtype, 2 / std::sqrt(depth + 1));
    };
    for (int64_t d = 0; d < sizes.directions; ++d)
      cells_.push_back(
          {.w_ih = matrix(gates, sizes.input),
           .w_hh = matrix(gates, sizes.output()),
           .b_ih = noise({gates}, dtype, 0.5),
           .w_hr = sizes.projection ? matrix(sizes.projection, sizes.hidden) : View{}});
    call_.weights = {cells_, sizes, dtype};
    call_.steps = problem.steps;
    call_.batch = problem.batch;
    call_.tf32 = problem.tf32;
    call_.x = noise({call_.steps, call_.batch, sizes.input}, dtype);
    initial_ = state();
    dfinal_ = state();
    dy_ = noise({call_.steps, call_.batch, sizes.width()}, dtype);
  }

  // Empty if the plan's kernel runs, and agrees with the per-step tier. A failure of that tier
  // itself says nothing about the kernel, and is thrown.
  std::string fault() {
    const Plan steps{plan_.problem};
    const bool forward = plan_.problem.pass == Pass::kForward;
    const std::vector<View> expected = results(steps, steps);
    try {
      return disagreement(expected, forward ? results(plan_, steps) : results(steps, plan_));
    } catch (const Error& error) {
      if (error.fault != Fault::kRuntime) throw;
      return error.what();
    }
  }

 private:
  std::string disagreement(const std::vector<View>& expected, const std::vector<View>& actual) {
    for (size_t i = 0; i < expected.size(); ++i) {
      const std::vector<double> want = values(expected[i]), got = values(actual[i]);
      double largest = 0.25;  // A tiny model's only element may be small by chance.
      for (double value : want) largest = std::max(largest, std::abs(value));
      for (size_t j = 0; j < want.size(); ++j)
        if (!(std::abs(got[j] - want[j]) <= tolerance(plan_.problem) * largest))
          return "it gave " + std::to_string(got[j]) + " where the per-step tier gave " +
                 std::to_string(want[j]);
    }
    return {};
  }

  // Results start as noise too, so that an element that is never written does not agree.
  View noise(const Shape& shape, DType dtype, double bound = 1) {
    View view{.name = "trial", .shape = shape, .dtype = dtype};
    for (int64_t axis = shape.rank - 1, stride = 1; axis >= 0; stride *= shape[axis--])
      view.strides[axis] = stride;
    view.data = context_.allocate(view.count(), dtype);
    fill_with_noise(context_, view, bound, ++arrays_);
    return view;
  }

  State state() {
    const Weights& weights = call_.weights;
    const int64_t cells = weights.sizes.cells();
    return {noise({cells, call_.batch, weights.sizes.output()}, weights.dtype),
            noise({cells, call_.batch, weights.sizes.hidden}, widened(weights.dtype))};
  }

  // Backward's results also test the tape that forward wrote.
  std::vector<View> results(const Plan& forward_plan, const Plan& backward_plan) {
    const DType dtype = call_.weights.dtype;
    Forward forward{call_, initial_, state(), noise(dy_.shape, dtype)};
    forward.tape =
        noise({call_.steps + 1, call_.batch, Tape::width(call_.weights.sizes)}, widened(dtype));
    run(context_, forward, forward_plan);
    Backward backward{call_, forward.tape, dy_, dfinal_};
    backward.dx = noise(call_.x.shape, dtype);
    backward.dinitial = state();
    run(context_, backward, backward_plan);
    return {forward.y,   forward.final.h,     forward.final.c,
            backward.dx, backward.dinitial.h, backward.dinitial.c};
  }

  std::vector<double> values(const View& view) {
    return context_.download<double>(as_doubles(context_, view), view.count());
  }

  Context& context_;
  Plan plan_;
  uint64_t arrays_ = 0;
  std::vector<CellWeights> cells_;
  Lstm call_;
  State initial_, dfinal_;
  View dy_;
};

}  // namespace

bool is_trusted(Context& context, const Plan& plan) {
  if (plan.tier == Tier::kSteps) return true;
  // The lock is not held through a trial, which calls back into the caller. Threads that meet a new
  // kernel at the same moment each try it.
  static std::mutex mutex;
  static std::map<std::tuple<int, int, int, DType, bool, Pass>, bool> verdicts;
  const Problem& problem = plan.problem;
  const int cluster = plan.tier == Tier::kCluster ? plan.team.blocks : 0;
  const std::tuple key(context.card().ordinal, plan.tiling, cluster, problem.dtype,
                       plan.persistent() && problem.format() == Format::kTf32, problem.pass);
  {
    const std::lock_guard lock(mutex);
    if (const auto found = verdicts.find(key); found != verdicts.end()) return found->second;
  }
  if (context.capturing()) return false;

  const std::string fault = Trial(context, plan).fault();
  {
    const std::lock_guard lock(mutex);
    verdicts[key] = fault.empty();
  }
  if (!fault.empty())
    context.caller().warn(std::string("the ") + name_of(plan.tier) + " kernel for " +
                          name_of(problem.dtype) + " at hidden size " +
                          std::to_string(problem.sizes.hidden) +
                          " failed its trial on cuda:" + std::to_string(context.card().ordinal) +
                          ", so the slower per-step tier will serve: " + fault);
  return fault.empty();
}

}  // namespace fl::cuda
