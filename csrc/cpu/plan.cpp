#include "cpu/plan.h"

#include <cmath>

#include "cpu/kernels.h"
#include "cpu/machine.h"

namespace fl::cpu {
namespace {

struct Forced {
  int threads = 0, unit_slices = 0, chunk_tokens = 0, pack = -1, wavefront = -1;
} forced;

constexpr int64_t kMostBlockRows = 192;

// Costs in cycles. They only have to rank plans, so round figures for a recent server core do.
constexpr double kMultiplyAdd = 0.5;  // Of one vector.
constexpr double kCell = 40;          // Of one vector of units.
constexpr double kLineFromL2 = 1, kLineFromBeyond = 3, kLineFromPeer = 8;
constexpr double kPackLine = 4;
constexpr double kMeeting = 500;    // Of a crew's slices.
constexpr double kDiagonal = 1000;  // Of a wavefront.
constexpr double kL1Bytes = 32 << 10;
constexpr double kFork = 3000;
constexpr double kStepLatency =
    200;  // What a step takes beyond its throughput, if nothing overlaps.

// Reading weights in place costs a little for every token, less the longer their rows are.
bool repays_packing(const Lstm& call) {
  return call.steps * call.batch >= std::clamp<int64_t>(call.weights.sizes.hidden / 8, 12, 64);
}

class Model {
 public:
  Model(const Lstm& call, const Job& job)
      : sizes_(call.weights.sizes),
        job_(job),
        steps_(static_cast<double>(call.steps)),
        batch_(call.batch),
        panels_(ceil_div(sizes_.hidden, job.lanes)),
        input_(static_cast<double>(sizes_.input + (sizes_.layers - 1) * sizes_.width()) /
               static_cast<double>(sizes_.layers)) {}

  int64_t panels() const { return panels_; }

  // Bytes of one slice's weights for each k.
  double bytes_per_k(const Plan& plan) const {
    return static_cast<double>(ceil_div(panels_, plan.unit_slices) * kPanelVectors * job_.lanes *
                               job_.weight_bytes);
  }
  double weight_bytes(const Plan& plan) const { return bytes_per_k(plan) * (input_ + recurrent()); }

  double cycles(const Plan& plan) const {
    const double fork = plan.team().size() > 1 ? kFork : 0;
    if (!plan.layer_crews)
      return fork +
             static_cast<double>(sizes_.cells() / plan.direction_crews) * cell_cycles(plan, 1);
    const int64_t layers = ceil_div(sizes_.layers, plan.layer_crews);
    const double chunks = steps_ / static_cast<double>(plan.chunk_steps);
    const double diagonals = chunks + static_cast<double>(sizes_.layers - layers);
    return fork + diagonals * (kDiagonal +
                               static_cast<double>(layers) * cell_cycles(plan, layers) / chunks);
  }

  // The chunk at which filling a wavefront costs as much as all of its meetings.
  int64_t wavefront_steps(const Plan& plan) const {
    const double fill = cell_cycles(plan, 1) / steps_ * static_cast<double>(sizes_.layers - 1);
    return std::llround(std::sqrt(steps_ * kDiagonal / fill));
  }

 private:
  // For one slice of one cell, on a core that takes `interleaved` layers in turn.
  double cell_cycles(const Plan& plan, int64_t interleaved) const {
    const auto rows = static_cast<double>(ceil_div(batch_, plan.batch_slices));
    const auto panels = static_cast<double>(ceil_div(panels_, plan.unit_slices));
    const double per_k = rows * panels * kPanelVectors * kMultiplyAdd / job_.group;
    const double lines_per_k = bytes_per_k(plan) / kCacheLine;
    // With a single step nothing is reused within the call, so all layers compete for the cache.
    const double resident = steps_ <= 1 ? weight_bytes(plan) * static_cast<double>(sizes_.cells())
                            : plan.layer_crews
                                ? weight_bytes(plan) * static_cast<double>(interleaved)
                                : bytes_per_k(plan) * recurrent();
    const double cached = std::min(1.0, 0.75 * static_cast<double>(machine().l2_bytes) / resident);
    const double line =
        resident < kL1Bytes ? 0 : cached * kLineFromL2 + (1 - cached) * kLineFromBeyond;

    double step = recurrent() * std::max(per_k, lines_per_k * line) + rows * panels * kCell +
                  kStepLatency / static_cast<double>(std::min<int64_t>(interleaved, 2));
    if (plan.unit_slices > 1) {
      const double shared = rows * recurrent() * (job_.pass == Pass::kBackward ? kGates : 1);
      step += kMeeting * (sizes_.projection ? 2 : 1) +
              shared * static_cast<double>(job_.scalar_bytes) / kCacheLine * kLineFromPeer;
    }
    const double projections =
        plan.layer_crews ? steps_ / static_cast<double>(plan.chunk_steps) : 1;
    double cell =
        steps_ * step + input_ * std::max(steps_ * per_k, projections * lines_per_k * line);
    if (job_.pass == Pass::kBackward) cell += steps_ * per_k * (input_ + recurrent());
    if (!job_.packed && plan.pack) cell += weight_bytes(plan) / kCacheLine * kPackLine;
    // Each slice of the batch has its own weight gradient, to be summed.
    if (job_.pass == Pass::kBackward && plan.batch_slices > 1)
      cell += weight_bytes(plan) / kCacheLine * kLineFromPeer;
    return cell;
  }

  double recurrent() const { return static_cast<double>(sizes_.output()); }

  const Sizes& sizes_;
  const Job& job_;
  double steps_;
  int64_t batch_, panels_;
  double input_;  // The mean over layers.
};

void divide_among_threads(Plan& plan, const Model& model, const Lstm& call, int threads) {
  const int directions = static_cast<int>(call.weights.sizes.directions);
  const auto with = [&](int direction_crews, int unit_slices) {
    Plan other = plan;
    other.direction_crews = direction_crews;
    other.unit_slices = unit_slices;
    other.batch_slices = static_cast<int>(std::max<int64_t>(
        std::min<int64_t>(threads / (direction_crews * unit_slices), call.batch), 1));
    return other;
  };
  if (forced.threads || forced.unit_slices) {
    const int slices = std::max(forced.unit_slices, 1);
    plan = with(threads >= 2 * slices ? directions : 1, slices);
    return;
  }
  double least = model.cycles(plan);
  if (least < kFork) return;
  for (int crews = 1; crews <= std::min(directions, threads); ++crews)
    for (int slices = 1; slices <= std::min<int64_t>(threads / crews, model.panels()); ++slices) {
      const Plan other = with(crews, slices);
      if (const double cycles = model.cycles(other); cycles < least) {
        least = cycles;
        plan = other;
      }
    }
}

void divide_among_caches(Plan& plan, const Model& model, const Lstm& call, const Job& job) {
  const Sizes& sizes = call.weights.sizes;
  const auto l2 = static_cast<double>(machine().l2_bytes);
  // Weights that stay in L2 want short chunks, which leave them there. Weights that do not want
  // long ones, since each chunk fetches them again; so do words, to repeat, and weight gradients,
  // which are read and written once per chunk.
  int64_t tokens = 1024;
  if (model.weight_bytes(plan) < 0.75 * l2) tokens = job.pass == Pass::kBackward ? 192 : 48;
  if (call.tokens) tokens = std::max<int64_t>(tokens, 512);
  if (forced.chunk_tokens) tokens = forced.chunk_tokens;

  const int64_t rows = std::max<int64_t>(ceil_div(call.batch, plan.batch_slices), 1);
  // With lengths a slice may hold more rows than its share.
  plan.block_rows =
      std::min({call.lengths ? std::max<int64_t>(call.batch, 1) : rows, tokens, kMostBlockRows});
  const int64_t steps = std::max<int64_t>(call.steps, 1);
  plan.chunk_steps =
      std::min(std::max<int64_t>(tokens / std::min(rows, plan.block_rows), 1), steps);

  plan.window_steps = steps;
  if (job.pass == Pass::kInference && sizes.directions == 1 && sizes.layers > 1) {
    // Each window packs and fetches the weights again, which a few thousand tokens hide.
    const int64_t window =
        forced.chunk_tokens ? 2 * tokens : std::max<int64_t>(1000, 4 * sizes.hidden);
    plan.window_steps = std::min(steps, std::max(ceil_div(window, rows), plan.chunk_steps));
  }
}

void consider_wavefront(Plan& plan, const Model& model, const Lstm& call, const Job& job,
                        int threads) {
  const Sizes& sizes = call.weights.sizes;
  if (job.pass == Pass::kBackward || sizes.directions > 1 || sizes.layers == 1 || call.steps < 2 ||
      call.batch > kMostBlockRows || forced.wavefront == 0)
    return;
  const auto with = [&](int64_t crews) {
    Plan wave{.layer_crews = static_cast<int>(crews), .block_rows = call.batch, .pack = plan.pack};
    const int64_t steps =
        forced.chunk_tokens ? forced.chunk_tokens / call.batch : model.wavefront_steps(wave);
    wave.chunk_steps = wave.window_steps =
        std::clamp<int64_t>(steps, 1, std::min(call.steps, kMostBlockRows / call.batch));
    return wave;
  };
  const Plan spread = with(ceil_div(sizes.layers, ceil_div(sizes.layers, threads)));
  if (forced.wavefront > 0) return void(plan = spread);
  for (const Plan& wave : {with(1), spread})
    if (model.cycles(wave) < model.cycles(plan)) plan = wave;
}

}  // namespace

Plan plan(const Lstm& call, const Job& job) {
  Plan plan;
  plan.pack =
      job.pass == Pass::kBackward || (forced.pack < 0 ? repays_packing(call) : forced.pack != 0);
  const Model model(call, job);
  const int threads = forced.threads ? forced.threads : max_threads();
  divide_among_threads(plan, model, call, threads);
  divide_among_caches(plan, model, call, job);
  consider_wavefront(plan, model, call, job, threads);
  return plan;
}

const int64_t* batch_edges(const Plan& plan, const Timeline& timeline, Arena& arena) {
  int64_t* edges = arena.take<int64_t>(plan.batch_slices + 1);
  edges[0] = 0;
  edges[plan.batch_slices] = timeline.batch;
  if (plan.batch_slices == 1) return edges;
  const auto cost = [&](int64_t row) { return static_cast<double>(timeline.length(row) + 1); };
  double total = 0, before = 0;
  for (int64_t row = 0; row < timeline.batch; ++row) total += cost(row);
  for (int64_t slice = 1, row = 0; slice < plan.batch_slices; ++slice) {
    const double goal = total * static_cast<double>(slice) / plan.batch_slices;
    while (row < timeline.batch && before + cost(row) / 2 <= goal) before += cost(row++);
    edges[slice] = row;
  }
  return edges;
}

TeamShape plan_copy(int64_t bytes) {
  constexpr int64_t kBytesPerThread = 128 << 10;  // Takes about as long as a fork.
  if (forced.threads) return {forced.threads, 1};
  if (bytes < 2 * kBytesPerThread) return {};
  return {static_cast<int>(std::min<int64_t>(bytes / kBytesPerThread, max_threads())), 1};
}

void force_plan(int threads, int unit_slices, int chunk_tokens, int pack, int wavefront) {
  forced = {std::max(threads, 0), std::max(unit_slices, 0), std::max(chunk_tokens, 0), pack,
            wavefront};
}

}  // namespace fl::cpu
