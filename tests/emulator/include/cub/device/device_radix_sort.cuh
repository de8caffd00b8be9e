// A stand-in for the one CUB sort that the back end calls.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <vector>

namespace cub {

struct DeviceRadixSort {
  static cudaError_t SortPairs(void* scratch, size_t& bytes, const uint32_t* keys,
                               uint32_t* sorted_keys, const uint32_t* values,
                               uint32_t* sorted_values, int count, int begin_bit, int end_bit,
                               cudaStream_t stream) {
    if (!scratch) bytes = 256;
    if (!scratch) return cudaSuccess;
    return emulator::enqueue(stream, [=] {
      const auto digits = [&](int i) { return keys[i] % (uint64_t{1} << end_bit) >> begin_bit; };
      std::vector<int> order(count);
      std::iota(order.begin(), order.end(), 0);
      std::stable_sort(order.begin(), order.end(),
                       [&](int a, int b) { return digits(a) < digits(b); });
      for (int i = 0; i < count; ++i) {
        sorted_keys[i] = keys[order[i]];
        sorted_values[i] = values[order[i]];
      }
    });
  }
};

}  // namespace cub
