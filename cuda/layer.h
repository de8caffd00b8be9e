// One layer of a call, both directions together, as the kernels of every tier receive it.
#pragma once

#include "cuda/marks.h"
#include "cuda/matrix.h"
#include "cuda/tape.h"

namespace fl::cuda {

struct Layer {
  Layer(const Lstm& call, int64_t index, Marks marks);

  FL_INLINE bool reversed(int direction) const { return reverse != (direction == 1); }
  FL_INLINE int time_of(int step, int direction) const {
    return reversed(direction) ? steps - 1 - step : step;
  }
  FL_INLINE int64_t tokens() const { return int64_t{steps} * batch; }
  FL_INLINE int64_t token(int t, int row) const { return int64_t{t} * batch + row; }
  FL_INLINE int64_t stream(int row) const { return slots ? slots(row) : row; }
  FL_INLINE int64_t cell(int direction) const { return int64_t{index} * directions + direction; }

  // Names a row of dropout draws, as core/masks.h lays them out.
  FL_INLINE uint64_t mask_key(Purpose purpose, int64_t place, int row, uint64_t counter) const {
    return fl::mask_key(mask_family(dropout.seed.get(), purpose, place), stream(row), counter);
  }

  // A matrix with a row for every token.
  Matrix matrix(void* data, int64_t columns, DType type) const {
    return Matrix::dense(data, tokens(), columns, type);
  }

  Matrix gates_of(int direction) const {
    return matrix(records[direction].gates, kGates * hidden, widened(dtype));
  }

  int index, steps, batch, hidden, output, directions;
  bool reverse;
  bool last_only = false;  // y or dy holds one step, and its stride over steps is zero.
  DType dtype;
  Marks marks;
  Indices slots;
  Dropout dropout;
  Record records[2];
};

struct ForwardLayer : Layer {
  using Layer::Layer;

  Variant variant;
  Array b_ih[2], b_hh[2], peepholes[2];
  Array h_initial, c_initial, h_final, c_final;  // [directions, streams, units]
  Array y;                                       // [steps, batch, width]
  Array cells[2];                                // [steps, batch, hidden]
};

struct BackwardLayer : Layer {
  using Layer::Layer;

  Matrix dgates_of(int direction) const {
    return matrix(dgates[direction], kGates * hidden, dtype);
  }

  Array dy;
  Array dcells[2];
  Array dh_final, dc_final, dh_initial, dc_initial;  // [directions, batch, units]
  void* dgates[2] = {};                              // T [steps * batch, 4 * hidden]
  void* dbiases = nullptr;  // Real [directions, batch, 4 * hidden]: dgates, summed over the steps.
};

// The parts of a call's arrays that belong to a layer. Absent views give absent arrays.
Array state_of(const View& state, const Layer& layer);
Array cells_of(const View& cells, const Layer& layer, int direction);
Array output_of(const View& y, Output output);

inline std::span<const CellWeights> weights_of(std::span<const CellWeights> cells,
                                               const Layer& layer) {
  return cells.subspan(layer.cell(0), layer.directions);
}

}  // namespace fl::cuda
