// The one place where arguments are checked. Each function throws an Error that names the argument.
#pragma once

#include "core/arguments.h"

namespace fl {

// Makes arrays of the caller's kind, on the call's device. They live until the call returns.
class Allocator {
 public:
  virtual View empty(const char* name, const Shape& shape, DType dtype) = 0;

 protected:
  ~Allocator() = default;
};

// Bound on steps, batch and each weight size, so that a row or a unit fits 32 bits.
inline constexpr int64_t kMaxAxis = (int64_t{1} << 31) - 1;

// A back end's tape holds this many widened(dtype) elements per step and row.
using TapeWidth = int64_t (*)(const Sizes&);

Weights validate(std::span<const CellWeights> cells, int64_t directions);
Rate validate_rate(const char* name, double p);

// These check types, shapes, devices and overlap, and make sequences time-major. They read no
// element, so they serve any device. Results that the caller did not pass are allocated: y, the
// tape if `record` is set, and the embedded sequence.
void validate(Forward& call, bool record, TapeWidth tape_width, Allocator& allocator);
void validate(Backward& call, TapeWidth tape_width);
void validate(Embedding& call, Allocator& allocator);
void validate(Embedding& call, const SparseRows& dtable);
void validate(const RowUpdate& call);

}  // namespace fl
