#include "cuda/persistent/kernels.h"

namespace fl::cuda {

template PersistentKernels persistent_kernels<Format::kTf32>(int);

}  // namespace fl::cuda
