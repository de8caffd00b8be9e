// The walk over the layers of a call, by a plan that has been settled.
#pragma once

#include "cuda/plan.h"

namespace fl::cuda {

void run(Context& context, const Forward& call, const Plan& plan);
void run(Context& context, const Backward& call, const Plan& plan);

}  // namespace fl::cuda
