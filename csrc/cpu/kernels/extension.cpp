// The one format that a dot-product extension adds to a target. FL_TARGET names it.
#include "cpu/kernels/dot_formats.h"
#include "cpu/kernels/product.h"
#include "cpu/kernels/run.h"

namespace fl::cpu {

#ifdef FL_HAS_BFLOAT16_DOT
using Dot = DotBFloat16;
#else
using Dot = DotInt8;
#endif

extern constinit const ProductKernel<float> FL_TARGET{product<Dot>, Dot::kGroup, Dot::kSpeed,
                                                      run<Dot>};

}  // namespace fl::cpu
