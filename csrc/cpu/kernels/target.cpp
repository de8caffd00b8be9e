// The kernel tables of one instruction set. FL_TARGET names it, and is the only symbol exported.
#include "cpu/kernels/cells.h"
#include "cpu/kernels/dot_formats.h"
#include "cpu/kernels/gather.h"
#include "cpu/kernels/pack.h"
#include "cpu/kernels/product.h"
#include "cpu/kernels/product_in_place.h"
#include "cpu/kernels/rows.h"
#include "cpu/kernels/run.h"

namespace fl::cpu {
namespace {

#ifdef FL_HAS_INT8_DOT
using Int8 = DotInt8;
#else
using Int8 = WidenedInt8;
#endif

template <class F>
constexpr ProductKernel<typename F::Scalar> kProduct{product<F>, F::kGroup, F::kSpeed, run<F>};

template <class F>
constexpr auto kInPlace = product_in_place<F>;
template <>
constexpr auto kInPlace<Int8> = nullptr;

template <class T, class... Narrow>
constexpr Kernels<T> kKernels{.lanes = kLanes<T>,
                              .products = {kProduct<Full<T>>, kProduct<Narrow>...},
                              .products_in_place = {product_in_place<Full<T>>, kInPlace<Narrow>...},
                              .thin_product = thin_product<T>,
                              .pack = pack<T>,
                              .pack_row = pack_row<T>,
                              .cells = cells<T>,
                              .cell_gradients = cell_gradients<T>,
                              .add = add<T>,
                              .mix = mix<T>,
                              .split = split_by_mask<T>,
                              .gather = gather<T>};

}  // namespace

extern constinit const Target FL_TARGET{kKernels<float, WidenedBFloat16, WidenedFloat16, Int8>,
                                        kKernels<double>};

}  // namespace fl::cpu
