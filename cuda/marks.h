// Lengths, masks, resets and the verdict on a row's indices, as one byte per step and row.
#pragma once

#include <algorithm>

#include "core/arguments.h"
#include "cuda/context.h"

namespace fl::cuda {

struct Mark {
  enum Bit : std::uint8_t {
    kActive = 1,
    kReset = 2,      // Between the step before and this one.
    kResetNext = 4,  // Between this step and the next.
    // The row has a bad length, slot or id. It starts from NaN and takes every step with no reset.
    kBad = 8,
  };

  FL_INLINE bool active() const { return bits & kActive; }
  FL_INLINE bool bad() const { return bits & kBad; }
  FL_INLINE bool resets_after(bool reversed) const {
    return bits & (reversed ? kReset : kResetNext);
  }

  std::uint8_t bits;
};

struct Marks {
  FL_INLINE Mark operator()(int64_t t, int64_t row) const {
    return data ? data[t * batch + row] : Mark{Mark::kActive};
  }

  Mark* data = nullptr;  // [steps or 1, batch]. Null if every row takes every step.
  int64_t batch = 0;
};

// The job of writing a call's marks.
struct Marking {
  Marking() = default;
  Marking(Context& context, const Timeline& timeline, const Tokens& tokens, int64_t slot_limit);

  explicit operator bool() const { return marks.data != nullptr; }
  bool has_indices() const { return *this && (timeline.lengths || timeline.slots || ids); }

  Timeline timeline;
  Indices ids;
  int64_t vocabulary = 0, slot_limit = 0;
  Marks marks;
};

void write_marks(Context& context, const Marking& marking);

// Whether bad indices are to be refused, at the cost of a synchronisation, or left to turn to NaN.
bool checks_indices(Context& context);

// Waits for the marks, and throws the CPU's error if a row is bad.
void refuse_bad_rows(Context& context, const Marking& marking);

}  // namespace fl::cuda
