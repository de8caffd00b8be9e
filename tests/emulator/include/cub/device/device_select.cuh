// A stand-in for the one CUB selection that the back end calls.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace cub {

struct DeviceSelect {
  static cudaError_t UniqueByKey(void* scratch, size_t& bytes, const uint32_t* keys,
                                 const uint32_t* values, uint32_t* first_keys,
                                 uint32_t* first_values, int* runs, int count,
                                 cudaStream_t stream) {
    if (!scratch) bytes = 256;
    if (!scratch) return cudaSuccess;
    return emulator::enqueue(stream, [=] {
      *runs = 0;
      for (int i = 0; i < count; ++i) {
        if (i > 0 && keys[i] == keys[i - 1]) continue;
        first_keys[*runs] = keys[i];
        first_values[(*runs)++] = values[i];
      }
    });
  }
};

}  // namespace cub
