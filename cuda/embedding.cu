#include <bit>
#include <cstring>

#include "cuda/device.h"
#include "cuda/embedding.h"
#include "cuda/marks.h"
#include "cuda/words.h"

namespace fl::cuda {
namespace {

constexpr int kLoadsInFlight = 4;  // Per thread. They also share the cost of a word's draw.

struct Gather {
  Words words;
  Array x;
  int64_t steps, batch, features;
  int log_lanes;  // 2^log_lanes neighbouring threads share a token.
};

// A Chunk is one T, or a Packet if the rows are contiguous and aligned. It stays packed until all
// loads have been issued.
template <class T, class Chunk>
FL_KERNEL void gather_kernel(FL_PARAMETER(Gather) p) {
  constexpr int kCount = sizeof(Chunk) / sizeof(T);
  const Words& words = p.words;
  const int lanes = 1 << p.log_lanes;
  const auto scale = static_cast<Real<T>>(words.rate.scale);
  each_by_thread(p.steps * p.batch << p.log_lanes, [&](int64_t i) {
    const int64_t token = i >> p.log_lanes, t = token / p.batch, row = token - t * p.batch;
    const int64_t id = words.ids(t, row);
    const bool kept = words.knows(id) && !words.drops(id, t, row);
    const Real<T> otherwise = words.knows(id) ? 0 : not_a_number();
    const int64_t hop = lanes * kCount;
    for (int64_t first = (i & (lanes - 1)) * kCount; first < p.features;
         first += kLoadsInFlight * hop) {
      Chunk chunks[kLoadsInFlight] = {};
      FL_UNROLL()
      for (int j = 0; j < kLoadsInFlight; ++j)
        if (kept && first + j * hop < p.features)
          chunks[j] = load<Chunk>(&words.table.at<T>(id, first + j * hop));
      FL_UNROLL()
      for (int j = 0; j < kLoadsInFlight; ++j) {
        if (first + j * hop >= p.features) break;
        Vector<T, kCount> values;
        memcpy(&values, &chunks[j], sizeof values);
        FL_UNROLL()
        for (int k = 0; k < kCount; ++k)
          values[k] = narrow<T>(kept ? widen(values[k]) * scale : otherwise);
        memcpy(&chunks[j], &values, sizeof values);
        T* const target = &p.x.at<T>(t, row, first + j * hop);
        if constexpr (kCount == 1) {
          *target = chunks[j];
        } else {
          store_global(target, chunks[j]);
        }
      }
    }
  });
}

bool has_packet_rows(const View& view) {
  const int last = view.shape.rank - 1, size = size_of(view.dtype);
  auto offsets = reinterpret_cast<uintptr_t>(view.data) | view.shape[last] * size;
  for (int axis = 0; axis < last; ++axis)
    if (view.shape[axis] > 1) offsets |= view.strides[axis] * size;
  return view.inner_stride() == 1 && offsets % sizeof(Packet) == 0;
}

}  // namespace

void embed(Context& context, const Embedding& call) {
  const View &x = call.x, &table = call.tokens.table;
  const int64_t steps = x.shape[0], batch = x.shape[1], features = x.shape[2];
  if (steps * batch == 0) return;
  if (checks_indices(context)) {
    const Marking marking(context, {steps, batch}, call.tokens, 0);
    write_marks(context, marking);
    refuse_bad_rows(context, marking);
  }

  const bool packets = has_packet_rows(x) && has_packet_rows(table);
  const int64_t chunks = packets ? features * size_of(x.dtype) / sizeof(Packet) : features;
  const uint64_t lanes = std::clamp<int64_t>(ceil_div(chunks, kLoadsInFlight), 2, kWarpSize);
  const int log_lanes = std::bit_width(lanes - 1);
  const auto kernel = with_type(x.dtype, [&]<class T>(T) {
    return packets ? gather_kernel<T, Packet> : gather_kernel<T, T>;
  });
  context.launch(kernel, context.covering(steps * batch << log_lanes),
                 Gather{Words(call.tokens, 0), Array(x), steps, batch, features, log_lanes});
}

}  // namespace fl::cuda
