#include "cuda/persistent/kernels.h"

namespace fl::cuda {

template PersistentKernels persistent_kernels<Format::kBFloat16>(int);

}  // namespace fl::cuda
