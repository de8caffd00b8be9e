// The embedding gather, with its word-type dropout.
#pragma once

#include "cpu/kernels.h"
#include "cpu/simd/simd.h"

namespace fl::cpu {
namespace {

// Rows seldom fill whole vectors, and a store across two lines costs more than such a load. So the
// stores are aligned, apart from the first and the last, which overlap their neighbours.
template <class T, class Values>
FL_INLINE void write_row(T* to, int64_t count, Values values) {
  store(to, values(0));
  int64_t at = kLanes<T> - reinterpret_cast<uintptr_t>(to) / sizeof(T) % kLanes<T>;
#pragma GCC unroll 2
  for (; at < count - kLanes<T>; at += kLanes<T>) store(to + at, values(at));
  store(to + count - kLanes<T>, values(count - kLanes<T>));
}

template <class T>
void gather(const TokenRun<T>& run, const WordMask& given, const Table<T>& table) {
  const WordMask mask = given;
  const auto [data, stride, features, scale] = table;
  const int64_t count = run.count;
  int64_t dropped[kTokenRun];
  for (int64_t n = 0; n < count; ++n)
    dropped[n] = mask.drops(run.streams[n], run.steps[n], run.words[n]);
  for (int64_t n = 0; n < count; ++n) __builtin_prefetch(data + run.words[n] * stride);

  for (int64_t n = 0; n < count; ++n) {
    const T* const from = data + run.words[n] * stride;
    if (features < kLanes<T>) {
      store_first(run.to[n], dropped[n] ? Vector<T>{} : scale * load_first(from, features),
                  features);
    } else if (dropped[n]) {
      write_row(run.to[n], features, [](int64_t) FL_LAMBDA { return Vector<T>{}; });
    } else {
      write_row(run.to[n], features,
                [from, scale = scale](int64_t at) FL_LAMBDA { return scale * load(from + at); });
    }
  }
}

}  // namespace
}  // namespace fl::cpu
