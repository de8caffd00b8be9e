// A call of one step, as one launch per layer: both products straight from the caller's weights,
// then the cell. A barrier over the grid lies between, since the new state may overwrite the old.
#pragma once

#include "cuda/input.h"

namespace fl::cuda {

inline constexpr int kSingleStepRows = 8;  // Of the batch, that share one reading of the weights.

// The kernel's grid for a call, which has no blocks if the device cannot run it.
Grid single_step_grid(Context& context, const Sizes& sizes, DType dtype, int64_t batch);

// Takes its scratch memory when it is made, and then serves every layer of a call in turn.
class SingleStep {
 public:
  SingleStep(Context& context, const Grid& grid, const Lstm& call);

  // Writes the call's marks first, unless `marking` is empty.
  void run(const ForwardLayer& layer, const Input& input, const Marking& marking);

 private:
  Context& context_;
  Grid grid_;
  std::span<const CellWeights> cells_;
  void* unprojected_ = nullptr;
};

}  // namespace fl::cuda
