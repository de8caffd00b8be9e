#include <algorithm>
#include <cub/device/device_radix_sort.cuh>
#include <cub/device/device_select.cuh>

#include "cuda/sort.h"

namespace fl::cuda {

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

}  // namespace fl::cuda
