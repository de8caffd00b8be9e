// What forward keeps for backward.
//
// The array starts with the distance to its first cache line, so that it can be copied anywhere.
// Planes of [steps + 1, batch, pitch] follow:
//   for each cell    the gates and previous c of each step, then the h before each position
//   between layers   the lower one's output
// The spare step of the first plane makes room for that header.
#pragma once

#include "core/arguments.h"
#include "cpu/arena.h"
#include "cpu/kernels.h"
#include "cpu/sequence.h"

namespace fl::cpu {

// Whole vectors on every instruction set.
inline int64_t padded(int64_t count) { return round_up(count, kMaxLanes); }

inline int64_t tape_cell_width(const Sizes& sizes) {
  return kTapeVectors * padded(sizes.hidden) + padded(sizes.output());
}

template <class T>
class Tape {
 public:
  static Tape begin(const Lstm& call, const View& array) {
    if (array.count() > 0) {
      const auto address = reinterpret_cast<intptr_t>(array.data);
      *array.at<T>() = T((round_up(address + 1, kCacheLine) - address) / int64_t{sizeof(T)});
      prefer_huge_pages(array);
    }
    return {call, array};
  }

  Tape(const Lstm& call, const View& array)
      : sizes_(call.weights.sizes),
        batch_(call.batch),
        rows_((call.steps + 1) * call.batch),
        data_(array.at<T>()) {
    if (!array || array.count() == 0) return;
    if (!(*data_ >= 1 && *data_ <= kMaxLanes))
      fail(Fault::kValue, "tape was not recorded by a forward call on the CPU");
    header_ = static_cast<int64_t>(*data_);
  }

  // By step.
  Sequence<T> gates(int64_t cell) const {
    const int64_t pitch = kTapeVectors * padded(sizes_.hidden);
    return {plane(cell * tape_cell_width(sizes_)), batch_, pitch};
  }

  // By position in the order that the cell takes its steps.
  Sequence<T> h(int64_t cell) const {
    const int64_t pitch = padded(sizes_.output());
    return {plane((cell + 1) * tape_cell_width(sizes_) - pitch), batch_, pitch};
  }

  // By step, for every layer but the last.
  Sequence<T> output(int64_t layer) const {
    const int64_t pitch = padded(sizes_.width());
    return {plane(sizes_.cells() * tape_cell_width(sizes_) + layer * pitch), batch_, pitch};
  }

 private:
  T* plane(int64_t width_before) const {
    const int64_t spare = width_before && batch_ ? kMaxLanes : 0;
    return data_ + (header_ + width_before * rows_ - spare);
  }

  const Sizes& sizes_;
  int64_t batch_, rows_;
  T* data_;
  int64_t header_ = 0;
};

}  // namespace fl::cpu
