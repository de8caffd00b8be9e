// The tiers that run all steps of a layer in one launch, with the recurrent weights in registers.
#pragma once

#include "cuda/layer.h"
#include "cuda/plan.h"

namespace fl::cuda {

// What a launch's teams work with. Team n takes direction n % directions of group n / directions of
// the batch.
struct Teams {
  Team team;
  int64_t first = 0;                // The number of this launch's first team.
  const Packet* weights = nullptr;  // By direction, each as BlockProduct describes.
  Packet* mailboxes = nullptr;      // For each grid team of one launch.
  Packet* counters = nullptr;       // For each grid team of the layer, kCounterStride apart.
};

inline constexpr int kCounterStride = 8;  // A cache line each.

template <class AnyLayer>
struct Persistent {
  AnyLayer layer;
  Teams teams;
};

struct PersistentKernels {
  const void* address(Pass pass) const {
    return pass == Pass::kForward ? reinterpret_cast<const void*>(forward)
                                  : reinterpret_cast<const void*>(backward);
  }

  void (*forward)(Persistent<ForwardLayer>) = nullptr;
  void (*backward)(Persistent<BackwardLayer>) = nullptr;
};

// Each format has its own file, so that they compile side by side.
template <Format kFormat>
PersistentKernels persistent_kernels(int tiling);
PersistentKernels persistent_kernels(Format format, int tiling);

// The grid that runs this many of a plan's teams.
Grid grid_of(const Plan& plan, int teams);

// As ForwardSteps and BackwardSteps, for the pass that the plan was made for.
class PersistentSteps {
 public:
  PersistentSteps(Context& context, const Plan& plan, const Lstm& call);

  void run(const ForwardLayer& layer);
  void run(const BackwardLayer& layer);

 private:
  template <class AnyLayer>
  void run(void (*kernel)(Persistent<AnyLayer>), const AnyLayer& layer);

  Context& context_;
  const Plan& plan_;
  std::span<const CellWeights> cells_;
  Packet* scratch_;
  int64_t weight_packets_, zeroed_packets_ = 0;
  Teams teams_;
};

}  // namespace fl::cuda
