#pragma once

#include "cuda/layer.h"

namespace fl::cuda {

// Sums the layer's `dbiases` over the batch, into each bias that `dweights` has.
void write_bias_gradients(Context& context, const BackwardLayer& layer,
                          std::span<const CellWeights> dweights);

}  // namespace fl::cuda
