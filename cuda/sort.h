// Groups equal keys, through CUB.
#pragma once

#include "cuda/context.h"

namespace fl::cuda {

// All in device memory. Group g has the items order[starts[g]] up to order[starts[g + 1]].
struct Groups {
  uint32_t* order;   // The items by key, and in their own order where keys are equal.
  uint32_t* keys;    // Ascending.
  uint32_t* starts;  // One for each group, and so none past the last.
  int* count;
};

// `items` must be 0, 1, 2 and so on. Only the low `key_bits` of a key may be set.
Groups group_by_key(Context& context, const uint32_t* keys, const uint32_t* items, int count,
                    int key_bits);

}  // namespace fl::cuda
