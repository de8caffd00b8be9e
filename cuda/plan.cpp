#include "cuda/plan.h"

#include <algorithm>
#include <bit>

#include "core/error.h"
#include "cuda/persistent/persistent.h"
#include "cuda/single_step.h"

namespace fl::cuda {
namespace {

constexpr const char* kTierNames[] = {"steps", "single", "block", "cluster", "grid"};

// The cost model, in microseconds. These are estimates for an H100 that no card has confirmed;
// `bench/gpu_check.py` records each estimate beside the time that it measures.
constexpr double kLaunch = 3;         // A short kernel, as the host or the device sets the pace.
constexpr double kLibraryLaunch = 5;  // The same through cuBLAS.
constexpr double kCell = 0.3;         // A persistent step's barrier and cell equations.
constexpr double kClusterHandover = 0.3;  // Without the time for its bytes.
constexpr double kGridHandover = 1.2;
// What one processor does in a microsecond.
constexpr double kBytesFromL2 = 30e3;
constexpr double kMmas = 1000;
constexpr double kLibraryFlops[] = {3e6, 3e6, 1.5e6, 0.3e6};  // By Format.

// Past this, reading the weights again for every few rows loses to cuBLAS.
constexpr int64_t kLargestSingleStepBatch = 4 * kSingleStepRows;

Plan steps_plan(const Card& card, const Problem& problem) {
  const Sizes& sizes = problem.sizes;
  const double weights = 1.0 * kGates * sizes.hidden * sizes.output();
  const double product =
      std::max(weights * size_of(problem.dtype) / kBytesFromL2,
               2 * weights * problem.batch / kLibraryFlops[static_cast<int>(problem.format())]);
  const double step = kLaunch + sizes.directions * (kLibraryLaunch + product / card.processors);
  return {problem, Tier::kSteps, kLaunch + problem.steps * step};
}

double persistent_step(const Plan& plan) {
  const Tiling& tiling = kTilings[plan.tiling];
  const Problem& problem = plan.problem;
  const double mmas = BlockProduct(tiling, problem.pass).packets_per_thread() * kWarps *
                      ceil_div(plan.team.rows, kTileBatch) *
                      (problem.format() == Format::kFloat32 ? 3 : 1);
  if (plan.tier == Tier::kBlock) return kCell + mmas / kMmas;
  // Backward hands over float32 sums, which in a grid are written to L2 and then read.
  const bool grid = plan.tier == Tier::kGrid;
  const int bytes_per_unit = problem.pass == Pass::kForward ? tiling.element_bytes : grid ? 8 : 4;
  const double bytes = 1.0 * problem.sizes.hidden * plan.team.rows * bytes_per_unit;
  return kCell + mmas / kMmas + (grid ? kGridHandover : kClusterHandover) + bytes / kBytesFromL2;
}

std::optional<Plan> persistent_plan(Context& context, const Problem& problem, int index) {
  const Tiling& tiling = kTilings[index];
  const int64_t directions = problem.sizes.directions;
  if (tiling.element_bytes != size_of(problem.dtype) || problem.sizes.hidden > tiling.reach)
    return std::nullopt;

  Plan plan{.problem = problem, .tier = tiling.tier, .tiling = index};
  auto& [blocks, rows] = plan.team;
  blocks = ceil_div(problem.sizes.hidden, tiling.units);
  if (tiling.tier == Tier::kCluster) blocks = std::bit_ceil(std::max<unsigned>(blocks, 2));
  rows = kThreads / tiling.units;
  while (rows > 1 && plan.layout().shared_bytes() > context.card().shared_bytes) --rows;

  // Blocks that shared a processor would only slow each other.
  const void* kernel = persistent_kernels(problem.format(), index).address(problem.pass);
  const int resident =
      std::min(context.resident_blocks(kernel, grid_of(plan, 1)), context.card().processors) /
      blocks;
  if (resident == 0) return std::nullopt;

  // As few waves of teams as will do, and then as few rows in each team as those waves allow.
  const int64_t fewest_groups = ceil_div(problem.batch, rows);
  const int64_t waves = ceil_div(fewest_groups * directions, resident);
  rows = ceil_div(problem.batch, waves * resident / directions);
  // The hardware starts a block or a cluster whole, but a grid's teams must all fit at once.
  constexpr int kLargestGrid = 1 << 24;
  plan.teams_per_launch =
      std::min<int64_t>(plan.teams(), tiling.tier == Tier::kGrid ? resident : kLargestGrid);
  plan.microseconds = kLaunch + waves * (kLaunch + problem.steps * persistent_step(plan));
  return plan;
}

}  // namespace

Plan choose_plan(Context& context, const Problem& problem, std::optional<Tier> forced) {
  Plan best = steps_plan(context.card(), problem);
  if (problem.steps == 0 || problem.batch == 0) return best;

  if (problem.steps == 1 && problem.pass == Pass::kForward &&
      (forced ? forced == Tier::kSingleStep : problem.batch <= kLargestSingleStepBatch)) {
    const Grid grid = single_step_grid(context, problem.sizes, problem.dtype, problem.batch);
    if (grid.blocks) return {problem, Tier::kSingleStep, kLaunch, grid};
  }

  if (problem.sizes.projection) return best;
  for (int index = 0; index < kTilingCount; ++index) {
    if (forced && kTilings[index].tier != forced) continue;
    const std::optional<Plan> plan = persistent_plan(context, problem, index);
    if (plan && (plan->microseconds < best.microseconds || (forced && !best.persistent())))
      best = *plan;
  }
  return best;
}

const char* name_of(Tier tier) { return kTierNames[static_cast<int>(tier)]; }

Tier tier_named(const std::string& name) {
  const auto found = std::find(std::begin(kTierNames), std::end(kTierNames), name);
  if (found == std::end(kTierNames))
    fail(Fault::kValue, "the tier must be steps, single, block, cluster or grid, got '", name, "'");
  return static_cast<Tier>(found - std::begin(kTierNames));
}

}  // namespace fl::cuda
