// The arguments of each operation, as the back ends receive them.
//
// Shapes are those after validate(), which makes every sequence time-major. A view is absent when
// the caller left the argument out. `width` is directions * output, `cells` is layers * directions.
#pragma once

#include <span>

#include "core/cell.h"
#include "core/masks.h"
#include "core/view.h"

namespace fl {

struct Sizes {
  FL_INLINE int64_t output() const { return projection ? projection : hidden; }
  FL_INLINE int64_t width() const { return directions * output(); }
  FL_INLINE int64_t cells() const { return layers * directions; }
  FL_INLINE int64_t input_of(int64_t layer) const { return layer ? width() : input; }
  FL_INLINE int64_t cell(int64_t layer, int64_t direction) const {
    return layer * directions + direction;
  }

  int64_t input = 0;  // Static features included.
  int64_t hidden = 0;
  int64_t projection = 0;  // 0 for none.
  int64_t layers = 0;
  int64_t directions = 0;
};

// One direction of one layer.
struct CellWeights {
  View w_ih;       // [4 * hidden, input_of(layer)]
  View w_hh;       // [4 * hidden, output]
  View b_ih;       // [4 * hidden]
  View b_hh;       // [4 * hidden], only beside b_ih
  View w_hr;       // [projection, hidden]
  View peepholes;  // [3, hidden]: i, f, o
};

struct Weights {
  std::span<const CellWeights> cells;  // Empty for weights that a back end has packed.
  Sizes sizes;
  DType dtype = DType::kFloat32;  // Also of x, y and h. The cell state has widened(dtype).
  Device device;
};

struct State {
  explicit operator bool() const { return static_cast<bool>(h); }
  View h;  // [cells, batch or more with slots, output]
  View c;  // [cells, batch or more with slots, hidden]
};

struct Tokens {
  explicit operator bool() const { return static_cast<bool>(ids); }
  View ids;    // [steps, batch]
  View table;  // [vocabulary, features]
  Rate rate;
  Seed seed;
  Scope scope = Scope::kSequence;
  int64_t padding = -1;  // The row that is gathered like any other but gets no gradient; or -1.
};

// The gradient of a table. Words that were dropped everywhere, and the padding row, are left out.
// Entries past `count` are unspecified.
struct SparseRows {
  explicit operator bool() const { return static_cast<bool>(rows); }
  View rows;    // int64 [capacity], ascending; capacity >= min(steps * batch, vocabulary)
  View values;  // [capacity, features]
  View count;   // int64 [1]
};

// In evaluation the first three rates are zero and zoneout blends by its rate instead of drawing.
// Zoneout keeps a unit's previous h or c where its draw says "dropped". The new h is computed from
// the new c before zoneout, and zoneout of h follows the projection.
struct Dropout {
  Rate between_layers, input, recurrent, zoneout;
  Seed seed;
  uint64_t step_offset = 0;
  bool training = true;
};

// Which steps each row takes.
struct Timeline {
  FL_INLINE int64_t length(int64_t row) const { return lengths ? lengths(row) : steps; }

  // A step that is not active leaves the state alone, reads no input, and outputs zeros.
  FL_INLINE bool active(int64_t t, int64_t row) const {
    return t < length(row) && (!mask || mask(t, row));
  }

  // Whether the state is zeroed between t - 1 and t: before step t going forward, after it going
  // backward. This holds at masked steps too.
  FL_INLINE bool resets(int64_t t, int64_t row) const {
    return reset && t < length(row) && reset(t, row);
  }

  // The row of the caller's state, which also names the stream for dropout.
  FL_INLINE int64_t stream(int64_t row) const { return slots ? slots(row) : row; }

  int64_t steps = 0;
  int64_t batch = 0;
  Indices lengths, slots;
  Flags mask, reset;
};

enum class Output {
  kAll,   // [steps, batch, width]
  kLast,  // [batch, width]: each direction's output at its last active step, or zeros.
  kNone,
};

// What forward and backward have in common.
struct Lstm {
  bool reversed(int64_t direction) const { return reverse != (direction == 1); }
  int64_t static_features() const { return static_input ? static_input.shape[1] : 0; }
  int64_t step_features() const { return weights.sizes.input - static_features(); }
  Timeline timeline() const {
    return {steps, batch, Indices(lengths), Indices(slots), Flags(mask), Flags(reset)};
  }

  View x;  // [steps, batch, step_features], unless there are tokens.
  Tokens tokens;
  View static_input;  // [batch, static_features]
  Weights weights;
  View lengths, slots;  // [batch]
  View mask, reset;     // bool [steps, batch]
  Dropout dropout;
  Variant variant;
  Output output = Output::kAll;
  bool batch_first = false;
  bool reverse = false;
  bool tf32 = false;
  int64_t steps = 0, batch = 0;  // Set by validate().
};

// `final` is either the very elements of `initial` or apart from them. Nothing else that is written
// overlaps any argument.
struct Forward : Lstm {
  State initial;  // Absent: zeros.
  State final;    // Absent: not kept.
  View y;
  View cells;  // [steps, cells, batch, hidden]; zeros at steps that are not active.
  View tape;   // Contiguous [steps + 1, batch, a back end's tape_width]; its layout is private.
};

// Absent upstream gradients are zeros, and absent results are not computed. Results are written,
// not added to. State gradients have one row per row of the batch, with or without slots.
struct Backward : Lstm {
  View tape;
  View dy;
  State dfinal;  // Either half may be absent.
  View dcells;

  View dx;  // Zeros at steps that are not active.
  SparseRows dtable;
  View dstatic;
  State dinitial;
  std::span<const CellWeights> dweights;  // Every array that the weights have, or empty.
};

struct Embedding {
  Tokens tokens;
  View x;  // [steps, batch, features]: the result going forward, its gradient going backward.
  bool batch_first = false;
};

// table[rows[i]] += scale * values[i]
struct RowUpdate {
  View table;
  SparseRows update;
  double scale = 1;
};

}  // namespace fl
