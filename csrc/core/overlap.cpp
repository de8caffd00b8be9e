#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>

namespace fl {
namespace {

// The bytes [first, last] that a view spans.
struct Extent {
  explicit Extent(const View& view) {
    const int64_t item = size_of(view.dtype);
    first = reinterpret_cast<intptr_t>(view.data);
    last = first + item - 1;
    for (int axis = 0; axis < view.shape.rank; ++axis) {
      const int64_t reach = (view.shape[axis] - 1) * view.strides[axis] * item;
      (reach < 0 ? first : last) += reach;
      empty |= view.shape[axis] == 0;
    }
  }
  int64_t first, last;
  bool empty = false;
};

// The offsets sum(stride * index) with 0 <= index <= limit, largest stride first.
class Lattice {
 public:
  void add(const View& view) {
    const int64_t item = size_of(view.dtype);
    add(1, item - 1);
    for (int axis = 0; axis < view.shape.rank; ++axis)
      add(std::abs(view.strides[axis]) * item, view.shape[axis] - 1);
  }

  bool contains(int64_t offset, int from = 0) {
    if (from == size_) return offset == 0;
    int64_t rest = 0;
    for (int i = from + 1; i < size_; ++i) rest += terms_[i].stride * terms_[i].limit;
    const auto [stride, limit] = terms_[from];
    const int64_t highest = std::min(limit, offset / stride);
    for (int64_t i = ceil_div(std::max<int64_t>(offset - rest, 0), stride); i <= highest; ++i)
      if (--budget_ < 0 || contains(offset - i * stride, from + 1)) return true;
    return false;
  }

 private:
  struct Term {
    int64_t stride, limit;
  };

  void add(int64_t stride, int64_t limit) {
    if (stride == 0 || limit == 0) return;
    int at = 0;
    while (at < size_ && terms_[at].stride > stride) ++at;
    if (at < size_ && terms_[at].stride == stride) {
      terms_[at].limit += limit;
      return;
    }
    for (int i = size_++; i > at; --i) terms_[i] = terms_[i - 1];
    terms_[at] = {stride, limit};
  }

  Term terms_[2 * (kMaxRank + 1)];
  int size_ = 0;
  int budget_ = 1 << 20;
};

}  // namespace

bool overlap(const View& a, const View& b) {
  const Extent in_a(a), in_b(b);
  if (in_a.empty || in_b.empty || in_a.last < in_b.first || in_b.last < in_a.first) return false;
  // Counting up from a's first byte and down from b's last, a shared byte is a point where the two
  // walks add up to the distance between those ends.
  Lattice lattice;
  lattice.add(a);
  lattice.add(b);
  return lattice.contains(in_b.last - in_a.first);
}

bool overlaps_itself(const View& view) {
  if (view.count() == 0) return false;
  // Each axis must step over everything that the axes with smaller strides reach.
  for (int axis = 0; axis < view.shape.rank; ++axis) {
    if (view.shape[axis] == 1) continue;
    const int64_t stride = std::abs(view.strides[axis]);
    int64_t reach = 0;
    for (int other = 0; other < view.shape.rank; ++other)
      if (other != axis && std::abs(view.strides[other]) <= stride)
        reach += (view.shape[other] - 1) * std::abs(view.strides[other]);
    if (stride <= reach) return true;
  }
  return false;
}

bool same_elements(const View& a, const View& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.shape != b.shape) return false;
  for (int axis = 0; axis < a.shape.rank; ++axis)
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  return true;
}

}  // namespace fl
