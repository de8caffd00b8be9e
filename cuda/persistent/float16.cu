#include "cuda/persistent/kernels.h"

namespace fl::cuda {

template PersistentKernels persistent_kernels<Format::kFloat16>(int);

}  // namespace fl::cuda
