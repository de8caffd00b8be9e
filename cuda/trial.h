// Lets a kernel serve a device only once it has agreed with the per-step tier there.
#pragma once

#include "cuda/plan.h"

namespace fl::cuda {

// Holds the trial at a kernel's first use on a device, which waits for the stream, and warns if it
// fails. During graph capture a kernel that is still untried is not trusted.
bool is_trusted(Context& context, const Plan& plan);

}  // namespace fl::cuda
