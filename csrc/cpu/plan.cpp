#include "cpu/plan.h"

#include "cpu/cost.h"
#include "cpu/machine.h"

namespace fl::cpu {
namespace {

struct Forced {
  int threads = 0, unit_slices = 0, chunk_tokens = 0, pack = -1, wavefront = -1, winograd = -1,
      runs = -1;
} forced;

constexpr int64_t kMostBlockRows = 192, kResidentBlockRows = 48, kRunBlockRows = 16;

constexpr int64_t kMostCachedTape = 8 << 20;  // Bytes that backward can hope to find in L3.

// Cycles. Below this, threads save under a microsecond and then spin for milliseconds.
constexpr double kLeastWorthThreads = 14000;

// Backward's plan decides the order of its sums, so it may not depend on a measurement.
constexpr double kTypicalMeeting = 600;

// Winograd's product needs rows that fill tall tiles. Plain weights must also repay being balanced.
void choose_products(Plan& plan, const Lstm& call, const Job& job) {
  constexpr int64_t kLeastPlainTokens = 112;
  if (!job.winograd || !(job.packed || plan.pack) || forced.winograd == 0) return;
  const auto tall = [](int64_t rows) { return forced.winograd > 0 || fills_pair_tiles(rows); };
  const int64_t tokens = call.steps * call.batch;
  plan.winograd_chunks = tall(job.packed || tokens >= kLeastPlainTokens ? tokens : 0);
  plan.winograd_steps = plan.winograd_chunks && tall(call.batch);
}

// A run takes two rows at a time. Under a larger batch it beats tall tiles only by what it
// overlaps, which takes a few steps, and int8's rows are narrowed faster in bulk. It takes the
// input's product too if both matrices stay in L1.
void choose_runs(Plan& plan, const Lstm& call, const Job& job) {
  constexpr int64_t kLikelyInL1 = 36 << 10;
  const int64_t vectors = ceil_div(kGates * call.weights.sizes.hidden, job.lanes);
  if (!job.plain_steps || !(job.packed || plan.pack) || vectors > kMostVectors) return;
  if (forced.runs == 0 || forced.winograd > 0) return;
  const bool narrows_to_int8 = job.weight_bytes == 1 && job.speed > 1;
  plan.runs = forced.runs > 0 || call.batch <= 4 ||
              (call.steps >= 4 && !narrows_to_int8 && call.weights.sizes.hidden >= 12);
  const int64_t depth = kLikelyInL1 / (vectors * job.lanes * job.weight_bytes);
  plan.most_run_depth = std::min(depth - call.weights.sizes.hidden, kDepthBlock);
}

void divide_among_threads(Plan& plan, const CostModel& model, const Lstm& call, int threads) {
  const int directions = static_cast<int>(call.weights.sizes.directions);
  const auto with = [&](int direction_crews, int unit_slices, int most_threads) {
    Plan other = plan;
    other.direction_crews = direction_crews;
    other.unit_slices = unit_slices;
    const int64_t room = most_threads / (direction_crews * unit_slices);
    other.batch_slices = static_cast<int>(std::max<int64_t>(std::min(room, call.batch), 1));
    return other;
  };
  if (forced.threads || forced.unit_slices) {
    const int slices = plan.runs ? 1 : std::max(forced.unit_slices, 1);
    plan = with(threads >= 2 * slices ? directions : 1, slices, threads);
    return;
  }
  double least = model.cycles(plan);

  // Halving from the most that each kind of split allows keeps the search short on many cores.
  for (int most = threads; most > 1; most /= 2)
    for (int crews = 1; crews <= directions; ++crews)
      for (int limit = plan.runs ? 1 : most / crews; limit > 0; limit /= 2) {
        const auto slices =
            static_cast<int>(ceil_div(model.panels(), ceil_div(model.panels(), limit)));
        const Plan other = with(crews, slices, most);
        if (const double cycles = model.cycles(other); cycles < least) {
          least = cycles;
          plan = other;
        }
      }
}

void divide_among_caches(Plan& plan, const CostModel& model, const Lstm& call, const Job& job) {
  const Sizes& sizes = call.weights.sizes;
  const auto l2 = static_cast<double>(machine().l2_bytes);
  // Weights that stay in L2 want short chunks, which leave them there. Weights that do not want
  // longer ones, since each chunk fetches them again; so do words, to repeat. The longest are for
  // weight gradients, which each chunk reads and writes, and for projecting a call all at once.
  const int64_t rows = std::max<int64_t>(ceil_div(call.batch, plan.batch_slices), 1);
  int64_t tokens = 1024;
  if (job.pass != Pass::kBackward && (job.packed || call.steps * rows > tokens)) tokens = 256;
  const bool resident = model.weight_bytes(plan) < 0.75 * l2;
  if (resident) tokens = job.pass == Pass::kBackward ? 384 : 48;
  if (plan.runs) tokens = 256;
  if (call.tokens) tokens = resident ? 512 : 1024;
  // Signals are polled between products, so none may take more than a fraction of a second.
  constexpr double kMostMultiplyAdds = 2e10;
  const double weights = model.weight_bytes(plan) / static_cast<double>(job.weight_bytes);
  tokens = static_cast<int64_t>(
      std::clamp(kMostMultiplyAdds / weights, 24.0, static_cast<double>(tokens)));
  if (forced.chunk_tokens) tokens = forced.chunk_tokens;

  // With lengths a slice may hold more rows than its share.
  int64_t most_rows = resident ? kResidentBlockRows : kMostBlockRows;
  if (plan.runs) most_rows = kRunBlockRows;
  plan.block_rows =
      std::min({call.lengths ? std::max<int64_t>(call.batch, 1) : rows, tokens, most_rows});
  plan.one_block = plan.block_rows >= rows;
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

  if (steps == 1 && job.pass != Pass::kBackward)
    plan.swept_bytes =
        static_cast<int64_t>(model.weight_bytes(plan)) * sizes.cells() / plan.direction_crews;

  // Lines that distant cores share are evicted by their directory, however much room L2 has.
  plan.copies_packed = job.packed && plan.batch_slices > 1 && plan.unit_slices == 1 && resident &&
                       (forced.threads || rows * plan.window_steps >= 256);
}

void consider_wavefront(Plan& plan, const CostModel& model, const Lstm& call, int threads) {
  const Sizes& sizes = call.weights.sizes;
  if (sizes.directions > 1 || sizes.layers == 1 || call.steps < 2 || call.batch == 0 ||
      call.batch > kMostBlockRows || forced.wavefront == 0 || threads == 1)
    return;
  Plan wave{.block_rows = call.batch,
            .pack = plan.pack,
            .winograd_chunks = plan.winograd_chunks,
            .winograd_steps = plan.winograd_steps,
            .runs = plan.runs,
            .most_run_depth = plan.most_run_depth};
  wave.layer_crews = static_cast<int>(ceil_div(sizes.layers, ceil_div(sizes.layers, threads)));
  wave.window_steps = call.steps;
  const int64_t steps =
      forced.chunk_tokens ? forced.chunk_tokens / call.batch : model.wavefront_steps(wave);
  wave.chunk_steps = wave.window_steps =
      std::clamp<int64_t>(steps, 1, std::min(call.steps, kMostBlockRows / call.batch));
  if (forced.wavefront > 0 || model.cycles(wave) < model.cycles(plan)) plan = wave;
}

}  // namespace

// Reading weights in place costs a little for every token, less the longer their rows are.
// Packing repays sooner in backward, which transposes nothing, and in one step, where the panels
// never leave L2.
bool repays_packing(const Lstm& call, Pass pass) {
  if (forced.pack >= 0) return forced.pack != 0;
  if (pass == Pass::kBackward) return call.steps * call.batch > 8;
  const int64_t hidden = call.weights.sizes.hidden;
  if (call.steps == 1) return call.batch >= std::clamp<int64_t>(hidden / 4, 12, 28);
  return call.steps * call.batch >= std::clamp<int64_t>(hidden / 8, 12, 64);
}

bool suits_winograd(int64_t depth, int64_t columns) {
  return depth > 0 && (forced.winograd > 0 || (depth >= 72 && columns >= 176));
}

Plan plan(const Lstm& call, const Job& job) {
  Plan plan;
  plan.pack = repays_packing(call, job.pass);
  choose_products(plan, call, job);
  choose_runs(plan, call, job);
  int threads = forced.threads                ? forced.threads
                : job.pass == Pass::kBackward ? max_threads()
                                              : paying_threads();
  double meeting = kTypicalMeeting;
  if (const CostModel ideal(call, job, 0); !forced.threads && threads > 1) {
    const double alone = ideal.cycles(plan);
    if (alone < kLeastWorthThreads) {
      threads = 1;
    } else if (job.pass != Pass::kBackward) {
      meeting = meeting_cycles(alone);
    }
  }
  const CostModel model(call, job, meeting);
  if (threads > 1 || forced.unit_slices) divide_among_threads(plan, model, call, threads);
  divide_among_caches(plan, model, call, job);
  consider_wavefront(plan, model, call, threads);
  plan.tape_outgrows_cache =
      job.pass == Pass::kRecording &&
      call.steps * call.batch * tape_width(call.weights.sizes) * job.scalar_bytes > kMostCachedTape;
  plan.forced = forced.threads > 0;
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

TeamShape plan_copy(int64_t count, int64_t bytes) {
  constexpr double kBytesPerCycle = 24, kCyclesPerPiece = 20;
  if (forced.threads) return {forced.threads, 1, true};
  const double alone =
      static_cast<double>(bytes) / kBytesPerCycle + static_cast<double>(count) * kCyclesPerPiece;
  if (alone < kLeastWorthThreads || paying_threads() == 1) return {};
  const double threads = alone / fork_cycles(meeting_cycles(alone));
  return {threads < 3 ? 1 : static_cast<int>(std::min<double>(threads - 1, max_threads())), 1};
}

void force_plan(int threads, int unit_slices, int chunk_tokens, int pack, int wavefront,
                int winograd, int runs) {
  for (int* count : {&threads, &unit_slices, &chunk_tokens}) *count = std::max(*count, 0);
  forced = {threads, unit_slices, chunk_tokens, pack, wavefront, winograd, runs};
}

}  // namespace fl::cpu
