#include "cuda/persistent/persistent.h"
#include "cuda/persistent/tile.h"

namespace fl::cuda {
namespace {

struct Packing {
  BlockProduct product;
  bool forward;
  int units, blocks, hidden;
  Array w_hh[2];
  Packet* packed;
  int64_t packets, zeroed;  // What follows the weights is zeroed.
};

// Lays the weights out as Tile loads them. With the whole device on it, this is far quicker than
// each block gathering its own, and it leaves strides and padding out of the persistent kernels.
template <Format kFormat>
FL_KERNEL void pack_kernel(FL_PARAMETER(Packing) p) {
  using T = ElementOf<kFormat>;
  constexpr int kPerWord = kWordBytes / sizeof(T);
  const BlockProduct& product = p.product;
  each_by_thread(p.packets, [&](int i) {
    const int tile = i / kThreads % product.packets_per_thread();
    const int block = i / kThreads / product.packets_per_thread();
    Vector<T, Layout::kPacketWords * kPerWord> packet;
    FL_UNROLL()
    for (int e = 0; e < Layout::kPacketWords * kPerWord; ++e) {
      const Fragment at(product, i % kThreads, tile / product.depth_tiles,
                        tile % product.depth_tiles, e / kPerWord);
      const int depth = at.word * kPerWord + e % kPerWord;
      const int own = p.forward ? at.row : depth, column = p.forward ? depth : at.row;
      const int gate = own / p.units, unit = block % p.blocks * p.units + own % p.units;
      packet[e] = unit < p.hidden && column < p.hidden
                      ? as_weight<kFormat>(
                            p.w_hh[block / p.blocks].template at<T>(gate * p.hidden + unit, column))
                      : T{};
    }
    store(p.packed + i, packet);
  });
  each_by_thread(p.zeroed, [&](int64_t i) { store(p.packed + p.packets + i, Packet{}); });
}

template <Format>
struct Tag {};

template <class Function>
auto with_format(Format format, Function function) {
  if (format == Format::kFloat16) return function(Tag<Format::kFloat16>());
  if (format == Format::kBFloat16) return function(Tag<Format::kBFloat16>());
  if (format == Format::kTf32) return function(Tag<Format::kTf32>());
  return function(Tag<Format::kFloat32>());
}

}  // namespace

PersistentKernels persistent_kernels(Format format, int tiling) {
  return with_format(
      format, [&]<Format kFormat>(Tag<kFormat>) { return persistent_kernels<kFormat>(tiling); });
}

Grid grid_of(const Plan& plan, int teams) {
  return {.blocks = teams * plan.team.blocks,
          .shared_bytes = plan.layout().shared_bytes(),
          .cluster = plan.tier == Tier::kCluster ? plan.team.blocks : 0,
          .cooperative = plan.tier == Tier::kGrid};
}

PersistentSteps::PersistentSteps(Context& context, const Plan& plan, const Lstm& call)
    : context_(context), plan_(plan), cells_(call.weights.cells) {
  const Problem& problem = plan.problem;
  weight_packets_ = problem.sizes.directions * plan.team.blocks * kThreads *
                    BlockProduct(kTilings[plan.tiling], problem.pass).packets_per_thread();
  const int64_t counters = plan.tier == Tier::kGrid ? plan.teams() * kCounterStride : 0;
  const int64_t mailboxes = int64_t{2} * plan.teams_per_launch * plan.layout().mailbox;
  // Forward, the last packet of a row may reach past the last block's units.
  zeroed_packets_ = counters + (problem.pass == Pass::kForward ? mailboxes : 0);
  scratch_ = context.allocate<Packet>(weight_packets_ + counters + mailboxes);
  teams_ = {.team = plan.team,
            .weights = scratch_,
            .mailboxes = scratch_ + weight_packets_ + counters,
            .counters = scratch_ + weight_packets_};
}

template <class AnyLayer>
void PersistentSteps::run(void (*kernel)(Persistent<AnyLayer>), const AnyLayer& layer) {
  const Tiling& tiling = kTilings[plan_.tiling];
  const Pass pass = plan_.problem.pass;
  const auto weights = weights_of(cells_, layer);
  context_.launch(with_format(plan_.problem.format(),
                              []<Format kFormat>(Tag<kFormat>) { return pack_kernel<kFormat>; }),
                  context_.covering(weight_packets_),
                  Packing{BlockProduct(tiling, pass),
                          pass == Pass::kForward,
                          tiling.units,
                          plan_.team.blocks,
                          layer.hidden,
                          {Array(weights.front().w_hh), Array(weights.back().w_hh)},
                          scratch_,
                          weight_packets_,
                          zeroed_packets_});

  Persistent<AnyLayer> launch{layer, teams_};
  for (int64_t& first = launch.teams.first; first < plan_.teams();
       first += plan_.teams_per_launch) {
    const int teams = std::min<int64_t>(plan_.teams_per_launch, plan_.teams() - first);
    context_.launch(kernel, grid_of(plan_, teams), launch);
  }
}

void PersistentSteps::run(const ForwardLayer& layer) {
  run(persistent_kernels(plan_.problem.format(), plan_.tiling).forward, layer);
}

void PersistentSteps::run(const BackwardLayer& layer) {
  run(persistent_kernels(plan_.problem.format(), plan_.tiling).backward, layer);
}

}  // namespace fl::cuda
