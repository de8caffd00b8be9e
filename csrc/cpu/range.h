// Half-open ranges of rows, units or steps, and how they are shared out.
#pragma once

#include <algorithm>

#include "core/base.h"

namespace fl::cpu {

struct Range {
  int64_t size() const { return end - begin; }
  int64_t begin = 0, end = 0;
};

// Part `index` of [0, count) cut into `parts` near-equal parts, at multiples of `granule`.
inline Range share(int64_t count, int64_t index, int64_t parts, int64_t granule = 1) {
  if (parts == 1) return {0, count};
  const auto edge = [&](int64_t at) {
    const int64_t nearest = (2 * count * at + parts * granule) / (2 * parts * granule) * granule;
    return at == parts ? count : std::min(nearest, count / granule * granule);
  };
  return {edge(index), edge(index + 1)};
}

// No such part is larger.
inline int64_t largest_share(int64_t count, int64_t parts, int64_t granule) {
  return std::min(count, ceil_div(count, parts) + granule);
}

// Calls visit(piece) for near-equal pieces of at most `most`, and once if the range is empty. It
// stops early if `visit` returns false.
template <class Visit>
void for_each_piece(Range range, int64_t most, Visit visit) {
  const int64_t pieces = range.size() <= most ? 1 : ceil_div(range.size(), most);
  for (int64_t index = 0; index < pieces; ++index) {
    const Range piece = share(range.size(), index, pieces);
    if (!visit(Range{range.begin + piece.begin, range.begin + piece.end})) return;
  }
}

}  // namespace fl::cpu
