#include "cuda/tape.h"

#include "cuda/types.h"

namespace fl::cuda {
namespace {

constexpr int kAlignment = 4;  // In elements of the tape, which have at least 4 bytes.
constexpr int kMatricesPerRecord = 3;

int64_t record_width(const Sizes& sizes) { return (kGates + 1) * sizes.hidden + sizes.output(); }

}  // namespace

int64_t Tape::width(const Sizes& sizes) {
  return sizes.cells() * (record_width(sizes) + kMatricesPerRecord * kAlignment) +
         (sizes.layers - 1) * (sizes.width() + kAlignment);
}

Tape::Tape(const Lstm& call, const View& tape)
    : sizes_(call.weights.sizes), rows_(call.steps * call.batch), tape_(tape) {}

void* Tape::matrix(int64_t columns_before, int64_t matrices_before) const {
  const int64_t start = round_up(rows_ * columns_before, kAlignment) + matrices_before * kAlignment;
  return rows_ ? advanced(tape_.data, start, tape_.dtype) : nullptr;
}

Record Tape::record(int64_t layer, int64_t direction) const {
  const int64_t cell = sizes_.cell(layer, direction);
  const int64_t columns = cell * record_width(sizes_), matrices = cell * kMatricesPerRecord;
  return {matrix(columns, matrices), matrix(columns + kGates * sizes_.hidden, matrices + 1),
          matrix(columns + (kGates + 1) * sizes_.hidden, matrices + 2)};
}

void* Tape::output(int64_t layer) const {
  return matrix(sizes_.cells() * record_width(sizes_) + layer * sizes_.width(),
                sizes_.cells() * kMatricesPerRecord + layer);
}

}  // namespace fl::cuda
