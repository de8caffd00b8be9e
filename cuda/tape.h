// What forward records for backward.
#pragma once

#include "core/arguments.h"

namespace fl::cuda {

// One direction's part of the tape: dense matrices of [steps * batch] rows.
struct Record {
  void* gates = nullptr;     // Real [4 * hidden]: first the input's product, then the activations.
  void* c_before = nullptr;  // Real [hidden]. This and the next are null if nothing is recorded.
  void* h_before = nullptr;  // T [output], as the gates saw it; zeros at steps that are not active.
};

// Where a call's tape keeps each matrix. They are padded so that each can start 16-byte aligned.
class Tape {
 public:
  static int64_t width(const Sizes& sizes);

  Tape(const Lstm& call, const View& tape);
  Record record(int64_t layer, int64_t direction) const;
  void* output(int64_t layer) const;  // T [width], for every layer but the last.

 private:
  void* matrix(int64_t columns_before, int64_t matrices_before) const;

  Sizes sizes_;
  int64_t rows_;
  const View& tape_;
};

}  // namespace fl::cuda
