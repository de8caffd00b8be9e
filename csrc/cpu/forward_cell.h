// A cell going forward: what it reads, and where its results go.
#pragma once

#include "cpu/chunk.h"

namespace fl::cpu {

template <class T>
struct ForwardCell : CellWalk<T> {
  // Slices read all of one position's h while they write their units of the next.
  Matrix<T> h_at(int64_t position, int64_t column = 0) const {
    return h.at(position & position_mask, column);
  }

  Sequence<T> h;
  int64_t position_mask;  // Two positions alternate, unless the tape keeps them all.
  bool from_zeros;        // Whether h is all zeros before position 0.

  Sequence<T> gates;  // Of the tape, or absent.
  Sequence<T> y;      // This direction's columns, or absent.
  bool zero_skipped;  // Whether y gets zeros at steps that are not active.

  Sequence<T> unprojected;  // The crew's output before projection, by row of the block.
};

}  // namespace fl::cpu
