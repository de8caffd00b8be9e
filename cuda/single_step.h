// A call of one step, as one launch per layer: both products straight from the caller's weights,
// then the cell. A barrier over the grid lies between, since the new state may overwrite the old.
#pragma once

#include "cuda/input.h"

namespace fl::cuda {

inline constexpr int kSingleStepRows = 8;  // Of the batch, that share one reading of the weights.

// The kernel's grid for a call, which has no blocks if the device cannot run it.
Grid single_step_grid(Context& context, const Sizes& sizes, DType dtype, int64_t batch);

// Writes the call's marks first, unless `marking` is empty. A projection needs `unprojected`:
// scratch memory for [directions, batch, hidden] of the layer's dtype.
void run_single_step(Context& context, const Grid& grid, const ForwardLayer& layer,
                     const Input& input, std::span<const CellWeights> weights,
                     const Marking& marking, void* unprojected);

}  // namespace fl::cuda
