#include "cuda/persistent/kernels.h"

namespace fl::cuda {

template PersistentKernels persistent_kernels<Format::kFloat32>(int);

}  // namespace fl::cuda
