// A cell going backward: what it reads, and where its gradients go.
#pragma once

#include "cpu/chunk.h"

namespace fl::cpu {

// Rows whose pitch is an odd number of cache lines, so that a column spreads over all cache sets.
template <class T>
Matrix<T> take_matrix(Arena& arena, int64_t rows, int64_t columns) {
  const int64_t pitch = (padded(columns) / kMaxLanes | 1) * kMaxLanes;
  return {arena.take<T>(rows, pitch), pitch};
}

// One crew's sums over its rows, in the weights' own layout.
template <class T>
struct WeightSums {
  Matrix<T> w_ih, w_hh, w_hr;
  T* bias = nullptr;
};

// What the slices of a crew write in part and read in whole.
template <class T>
struct CrewBuffers {
  Matrix<T> dz;         // By token of the chunk.
  Matrix<T> dz_source;  // Summed by distinct word.
  Matrix<T> dz_row;     // Summed over the steps of each row of the block.
  Matrix<T> dh;         // By token, of the projection's result.
};

template <class T>
struct BackwardCell : CellWalk<T> {
  Matrix<T> dz_by_source() const { return this->takes_words() ? shared.dz_source : shared.dz; }

  Sequence<T> gates, h;      // From the tape.
  Sequence<T> dy[2];         // Terms of this direction's output gradient. Either may be absent.
  const int64_t* last_step;  // By row: the only step that dy applies to. Null for all steps.
  Sequence<T> dx, dstatic;   // Contiguous, or absent.
  WeightSums<T> sums;        // Null if not wanted.
  CrewBuffers<T> shared;
};

}  // namespace fl::cpu
