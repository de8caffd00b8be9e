#include "core/masks.h"
#include "cuda/device.h"
#include "cuda/trial_kernels.h"

namespace fl::cuda {
namespace {

struct Noise {
  void* data;
  int64_t count;
  double bound;
  uint64_t key;
};

template <class T>
FL_KERNEL void noise_kernel(FL_PARAMETER(Noise) p) {
  each_by_thread(p.count, [&](int64_t i) {
    const double uniform = draw(p.key, static_cast<uint32_t>(i)) / double{1 << kDrawBits};
    static_cast<T*>(p.data)[i] = narrow<T>((2 * uniform - 1) * p.bound);
  });
}

struct Widening {
  const void* data;
  int64_t count;
  double* doubles;
};

template <class T>
FL_KERNEL void widen_kernel(FL_PARAMETER(Widening) p) {
  each_by_thread(p.count,
                 [&](int64_t i) { p.doubles[i] = widen(static_cast<const T*>(p.data)[i]); });
}

}  // namespace

void fill_with_noise(Context& context, const View& view, double bound, uint64_t key) {
  context.launch(with_type(view.dtype, []<class T>(T) { return noise_kernel<T>; }),
                 context.covering(view.count()),
                 Noise{view.data, view.count(), bound, scramble(key)});
}

double* as_doubles(Context& context, const View& view) {
  double* const doubles = context.allocate<double>(view.count());
  context.launch(with_type(view.dtype, []<class T>(T) { return widen_kernel<T>; }),
                 context.covering(view.count()), Widening{view.data, view.count(), doubles});
  return doubles;
}

}  // namespace fl::cuda
