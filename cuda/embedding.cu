#include <bit>
#include <cstring>

#include "core/error.h"
#include "core/validate.h"
#include "cuda/device.h"
#include "cuda/embedding.h"
#include "cuda/sort.h"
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

struct Keying {
  Words words;
  TokenSteps steps;
  int64_t tokens, batch, padding;
  uint32_t *keys, *items;
};

// A token that gives no gradient has the vocabulary's size as its key. So has one extra item, which
// makes sure that the last group is always the one to leave out.
FL_KERNEL void key_kernel(FL_PARAMETER(Keying) p) {
  each_by_thread(p.tokens + 1, [&](int64_t token) {
    int64_t key = p.words.vocabulary;
    if (token < p.tokens) {
      const int64_t t = token / p.batch, row = token % p.batch, id = p.words.ids(t, row);
      const int64_t stream = p.steps.slots ? p.steps.slots(row) : row;
      if (p.steps.marks(t, row).active() && p.words.knows(id) && id != p.padding &&
          !p.words.drops(id, t, stream))
        key = id;
    }
    p.keys[token] = key;
    p.items[token] = token;
  });
}

struct Sparse {
  explicit Sparse(const SparseRows& sparse)
      : rows(sparse.rows),
        values(sparse.values),
        count(sparse.count.at<int64_t>()),
        capacity(sparse.values.shape[0]),
        features(sparse.values.shape[1]) {}

  Array rows, values;
  int64_t* count;
  int64_t capacity, features;
};

struct Summing {
  Groups groups;
  Array dx;
  uint32_t batch;
  double scale;
  Sparse result;
};

template <class T>
FL_KERNEL void sum_kernel(FL_PARAMETER(Summing) p) {
  const Groups& groups = p.groups;
  const int64_t count = *groups.count - 1, features = p.result.features;
  each_by_thread(1, [&](int64_t) { *p.result.count = count; });
  each_by_thread(count,
                 [&](int64_t group) { p.result.rows.at<int64_t>(group) = groups.keys[group]; });
  each_by_thread(count * features, [&](int64_t i) {
    const int64_t group = i / features, column = i - group * features;
    double sum = 0;  // A frequent word adds up many thousands of terms.
    FL_UNROLL(8)
    for (uint32_t k = groups.starts[group], end = groups.starts[group + 1]; k < end; ++k) {
      const uint32_t token = groups.order[k];
      sum += widen(p.dx.at<T>(token / p.batch, token % p.batch, column));
    }
    p.result.values.at<T>(group, column) = narrow<T>(sum * p.scale);
  });
}

struct Adding {
  Array table;
  int64_t vocabulary;
  Sparse update;
  double scale;
};

template <class T>
FL_KERNEL void add_kernel(FL_PARAMETER(Adding) p) {
  const Sparse& update = p.update;
  const int64_t count = *update.count < update.capacity ? *update.count : update.capacity;
  each_by_thread(count * update.features, [&](int64_t i) {
    const int64_t entry = i / update.features, column = i - entry * update.features;
    const int64_t row = update.rows.at<int64_t>(entry);
    if (row < 0 || row >= p.vocabulary) return;
    T& target = p.table.at<T>(row, column);
    target =
        narrow<T>(widen(target) + Real<T>(p.scale) * widen(update.values.at<T>(entry, column)));
  });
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

void write_table_gradient(Context& context, const Tokens& tokens, const TokenSteps& steps,
                          const Array& dx, const SparseRows& dtable) {
  const Words words(tokens, steps.step_offset);
  const int64_t count = tokens.ids.count(), batch = tokens.ids.shape[1];
  if (std::max(count, words.vocabulary) >= kMaxAxis)
    fail(Fault::kValue, "on a GPU, ids and table must each have fewer than ", kMaxAxis,
         " entries, got ", count, " and ", words.vocabulary);

  uint32_t* const keys = context.allocate<uint32_t>(count + 1);
  uint32_t* const items = context.allocate<uint32_t>(count + 1);
  context.launch(key_kernel, context.covering(count + 1),
                 Keying{words, steps, count, batch, tokens.padding, keys, items});
  const int key_bits = std::bit_width(static_cast<uint64_t>(words.vocabulary) | 1);
  const Groups groups = group_by_key(context, keys, items, count + 1, key_bits);
  context.launch(
      with_type(tokens.table.dtype, []<class T>(T) { return sum_kernel<T>; }),
      context.covering(dtable.values.count() + 1),
      Summing{groups, dx, static_cast<uint32_t>(batch), tokens.rate.scale, Sparse(dtable)});
}

void embed_backward(Context& context, const Embedding& call, const SparseRows& dtable) {
  write_table_gradient(context, call.tokens, {}, Array(call.x), dtable);
}

void add_rows(Context& context, const RowUpdate& call) {
  context.launch(with_type(call.table.dtype, []<class T>(T) { return add_kernel<T>; }),
                 context.covering(call.update.values.count()),
                 Adding{Array(call.table), call.table.shape[0], Sparse(call.update), call.scale});
}

}  // namespace fl::cuda
