// The gather with word-type dropout.
#pragma once

#include "core/arguments.h"
#include "cuda/context.h"

namespace fl::cuda {

void embed(Context& context, const Embedding& call);

}  // namespace fl::cuda
