// The one product that a dot-product extension adds to a target. FL_TARGET names it.
#include "cpu/kernels/dot_formats.h"
#include "cpu/kernels/run.h"

namespace fl::cpu {

#ifdef FL_HAS_BFLOAT16_DOT
extern constinit const ProductKernel<float> FL_TARGET = kProduct<DotBFloat16>;
#else
extern constinit const ProductKernel<float> FL_TARGET = kProduct<DotInt8>;
#endif

}  // namespace fl::cpu
