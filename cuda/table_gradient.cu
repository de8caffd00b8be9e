#include "cuda/table_gradient.h"

#include <algorithm>
#include <bit>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_select.cuh>

#include "core/error.h"
#include "core/validate.h"
#include "cuda/device.h"
#include "cuda/words.h"

namespace fl::cuda {
namespace {

struct Keying {
  Words words;
  Timeline timeline;
  int64_t padding;
  uint32_t *keys, *items;
};

// A token that gives no gradient has the vocabulary's size as its key. So has one extra item, which
// makes sure that the last group is always the one to leave out.
FL_KERNEL void key_kernel(FL_PARAMETER(Keying) p) {
  const Timeline& timeline = p.timeline;
  const int64_t tokens = timeline.steps * timeline.batch;
  each_by_thread(tokens + 1, [&](int64_t token) {
    int64_t key = p.words.vocabulary;
    if (token < tokens) {
      const int64_t t = token / timeline.batch, row = token % timeline.batch,
                    id = p.words.ids(t, row);
      if (timeline.active(t, row) && p.words.knows(id) && id != p.padding &&
          !p.words.drops(id, t, timeline.stream(row)))
        key = id;
    }
    p.keys[token] = key;
    p.items[token] = token;
  });
}

// All in device memory. Group g has the items order[starts[g]] up to order[starts[g + 1]].
struct Groups {
  uint32_t* order;   // The items by key, and in their own order where keys are equal.
  uint32_t* keys;    // Ascending.
  uint32_t* starts;  // One for each group, and so none past the last.
  int* count;
};

// `items` must be 0, 1, 2 and so on. Only the low `key_bits` of a key may be set.
Groups group_by_key(Context& context, const uint32_t* keys, const uint32_t* items, int count,
                    int key_bits) {
  const int64_t size = round_up(count, kWarpSize);  // Keeps each array aligned.
  uint32_t* const sorted = context.allocate<uint32_t>(4 * size + 1);
  const Groups groups{sorted + size, sorted + 2 * size, sorted + 3 * size,
                      reinterpret_cast<int*>(sorted + 4 * size)};
  const auto sort = [&](void* scratch, size_t& bytes) {
    check(cub::DeviceRadixSort::SortPairs(scratch, bytes, keys, sorted, items, groups.order, count,
                                          0, key_bits, context.stream()),
          "sort the ids");
  };
  const auto select = [&](void* scratch, size_t& bytes) {
    check(cub::DeviceSelect::UniqueByKey(scratch, bytes, sorted, items, groups.keys, groups.starts,
                                         groups.count, count, context.stream()),
          "find the distinct ids");
  };

  // Given no scratch memory, CUB only says how much it needs.
  size_t sort_bytes = 0, select_bytes = 0;
  sort(nullptr, sort_bytes);
  select(nullptr, select_bytes);
  void* const scratch = context.allocate<char>(std::max({sort_bytes, select_bytes, size_t{1}}));
  sort(scratch, sort_bytes);
  select(scratch, select_bytes);
  return groups;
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

void write_table_gradient(Context& context, const Tokens& tokens, const Timeline& timeline,
                          uint64_t step_offset, const Array& dx, const SparseRows& dtable) {
  const Words words(tokens, step_offset);
  const int64_t count = tokens.ids.count();
  if (std::max(count, words.vocabulary) >= kMaxAxis)
    fail(Fault::kValue, "on a GPU, ids and table must each have fewer than ", kMaxAxis,
         " entries, got ", count, " and ", words.vocabulary);

  uint32_t* const keys = context.allocate<uint32_t>(count + 1);
  uint32_t* const items = context.allocate<uint32_t>(count + 1);
  context.launch(key_kernel, context.covering(count + 1),
                 Keying{words, timeline, tokens.padding, keys, items});
  const int key_bits = std::bit_width(static_cast<uint64_t>(words.vocabulary) | 1);
  const Groups groups = group_by_key(context, keys, items, count + 1, key_bits);
  context.launch(with_type(tokens.table.dtype, []<class T>(T) { return sum_kernel<T>; }),
                 context.covering(dtable.values.count() + 1),
                 Summing{groups, dx, static_cast<uint32_t>(timeline.batch), tokens.rate.scale,
                         Sparse(dtable)});
}

void embed_backward(Context& context, const Embedding& call, const SparseRows& dtable) {
  write_table_gradient(context, call.tokens, {call.x.shape[0], call.x.shape[1]}, 0, Array(call.x),
                       dtable);
}

void add_rows(Context& context, const RowUpdate& call) {
  context.launch(with_type(call.table.dtype, []<class T>(T) { return add_kernel<T>; }),
                 context.covering(call.update.values.count()),
                 Adding{Array(call.table), call.table.shape[0], Sparse(call.update), call.scale});
}

}  // namespace fl::cuda
