// Chooses the tier that runs a call's time loops, from its shape and what the device can hold.
#pragma once

#include <optional>

#include "core/arguments.h"
#include "cuda/context.h"
#include "cuda/persistent/tiling.h"

namespace fl::cuda {

struct Problem {
  static Problem of(const Lstm& call, Pass pass) {
    return {call.weights.sizes, call.steps, call.batch, call.weights.dtype, call.tf32, pass};
  }

  // Float64 has none.
  Format format() const {
    return dtype == DType::kFloat16    ? Format::kFloat16
           : dtype == DType::kBFloat16 ? Format::kBFloat16
           : tf32                      ? Format::kTf32
                                       : Format::kFloat32;
  }

  Sizes sizes;
  int64_t steps = 0, batch = 0;
  DType dtype = DType::kFloat32;
  bool tf32 = false;
  Pass pass = Pass::kForward;
};

struct Plan {
  bool persistent() const { return tiling >= 0; }
  Layout layout() const { return {kTilings[tiling], problem.pass, team}; }
  int64_t teams() const { return ceil_div(problem.batch, team.rows) * problem.sizes.directions; }

  Problem problem;
  Tier tier = Tier::kSteps;
  double microseconds = 0;  // The estimate for one layer's time loop that the choice went by.
  Grid single_step;

  int tiling = -1;  // Into kTilings.
  Team team;
  int teams_per_launch = 0;
};

// The plan with the least estimated time. A forced tier is taken whenever it can serve at all.
Plan choose_plan(Context& context, const Problem& problem, std::optional<Tier> forced);

const char* name_of(Tier tier);
Tier tier_named(const std::string& name);

}  // namespace fl::cuda
