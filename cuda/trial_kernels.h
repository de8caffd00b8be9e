// Makes and reads the contiguous arrays of a trial.
#pragma once

#include "cuda/context.h"

namespace fl::cuda {

// Uniform between -bound and bound, and a pure function of `key`.
void fill_with_noise(Context& context, const View& view, double bound, uint64_t key);

// A copy in device memory.
double* as_doubles(Context& context, const View& view);

}  // namespace fl::cuda
