#include "core/validate.h"

#include <algorithm>
#include <string>

#include "core/error.h"
#include "core/overlap.h"

namespace fl {
namespace {

// What the floating-point arguments of one call must agree with.
struct Anchor {
  const char* name;
  DType dtype;
  Device device;
  bool packed = false;  // Then `dtype` is that of the activations, and says nothing of the weights.
};

void expect_rank(const View& view, int rank, const char* axes) {
  if (view.shape.rank != rank)
    fail(Fault::kValue, view.name, " must have shape ", axes, ", got ", view.shape);
}

void expect_shape(const View& view, const Shape& shape) {
  if (view.shape != shape)
    fail(Fault::kValue, view.name, " must have shape ", shape, ", got ", view.shape);
}

void expect_device(const View& view, const Anchor& anchor) {
  if (view.device != anchor.device)
    fail(Fault::kValue, view.name, " must be on ", anchor.device, " like ", anchor.name, ", got ",
         view.device);
}

void expect_float(const View& view) {
  if (!is_float(view.dtype))
    fail(Fault::kType, view.name, " must have a floating-point dtype, got ", view.dtype);
}

void expect_at_most(const char* what, int64_t size) {
  if (size > kMaxAxis) fail(Fault::kValue, what, " must be at most ", kMaxAxis, ", got ", size);
}

// Absent views pass this and the checks built on it.
void expect(const View& view, const Shape& shape, DType dtype, const Anchor& anchor) {
  if (!view) return;
  expect_device(view, anchor);
  if (view.dtype != dtype)
    fail(Fault::kType, view.name, " must be ", dtype, " to go with ",
         anchor.packed ? "these packed" : name_of(anchor.dtype), " ", anchor.name, ", got ",
         view.dtype);
  expect_shape(view, shape);
}

void expect_indices(const View& view, const Shape& shape, const Anchor& anchor) {
  if (!view) return;
  expect_device(view, anchor);
  if (view.dtype != DType::kInt32 && view.dtype != DType::kInt64)
    fail(Fault::kType, view.name, " must be int32 or int64, got ", view.dtype);
  expect_shape(view, shape);
}

Shape in_callers_order(Shape time_major, bool batch_first) {
  if (batch_first) std::swap(time_major[0], time_major[1]);
  return time_major;
}

// Checks a sequence in the caller's axis order, then makes it time-major.
void expect_sequence(View& view, const Shape& shape, DType dtype, const Anchor& anchor,
                     bool batch_first) {
  if (!view) return;
  expect(view, in_callers_order(shape, batch_first), dtype, anchor);
  if (batch_first) view.swap_leading_axes();
}

void expect_state(const State& state, const Weights& weights, int64_t rows, const Anchor& anchor) {
  const Sizes& sizes = weights.sizes;
  expect(state.h, {sizes.cells(), rows, sizes.output()}, weights.dtype, anchor);
  expect(state.c, {sizes.cells(), rows, sizes.hidden}, widened(weights.dtype), anchor);
}

template <class Visit>
void for_each_array(std::span<const CellWeights> cells, Visit visit) {
  for (const CellWeights& cell : cells)
    for (const View* view :
         {&cell.w_ih, &cell.w_hh, &cell.b_ih, &cell.b_hh, &cell.w_hr, &cell.peepholes})
      if (*view) visit(*view);
}

void expect_apart(const View& written, const View& other) {
  if (other && overlap(written, other))
    fail(Fault::kValue, written.name, " is written in place and must not overlap ", other.name);
}

void expect_writable(const View& view) {
  if (!view.writable) fail(Fault::kValue, view.name, " is written in place but is read-only");
  if (overlaps_itself(view))
    fail(Fault::kValue, view.name, " is written in place but its elements overlap each other");
}

using Views = std::initializer_list<const View*>;

void expect_exclusive(Views written, Views read) {
  for (const View* const* view = written.begin(); view != written.end(); ++view) {
    if (!**view) continue;
    expect_writable(**view);
    for (const View* const* other = written.begin(); other != view; ++other)
      expect_apart(**view, **other);
    for (const View* other : read) expect_apart(**view, *other);
  }
}

void expect_apart_from_inputs(const View& written, const Lstm& call) {
  if (!written) return;
  for (const View* input : {&call.x, &call.tokens.ids, &call.tokens.table, &call.static_input,
                            &call.lengths, &call.slots, &call.mask, &call.reset})
    expect_apart(written, *input);
  for_each_array(call.weights.cells, [&](const View& array) { expect_apart(written, array); });
}

// Returns the time-major shape of the embedded sequence.
Shape validate(Tokens& tokens, bool batch_first) {
  const View& table = tokens.table;
  expect_rank(table, 2, "[vocabulary, features]");
  expect_float(table);
  expect_rank(tokens.ids, 2, batch_first ? "[batch, steps]" : "[steps, batch]");
  expect_indices(tokens.ids, tokens.ids.shape, {table.name, table.dtype, table.device});
  if (batch_first) tokens.ids.swap_leading_axes();
  expect_at_most("the number of steps in ids", tokens.ids.shape[0]);
  expect_at_most("the batch size of ids", tokens.ids.shape[1]);
  return {tokens.ids.shape[0], tokens.ids.shape[1], table.shape[1]};
}

void expect_sparse(const SparseRows& sparse, const View& table, int64_t least_capacity) {
  const Anchor anchor{table.name, table.dtype, table.device};
  expect_rank(sparse.rows, 1, "[capacity]");
  const int64_t capacity = std::max(sparse.rows.shape[0], least_capacity);
  expect(sparse.rows, {capacity}, DType::kInt64, anchor);
  expect(sparse.values, {capacity, table.shape[1]}, table.dtype, anchor);
  expect(sparse.count, {1}, DType::kInt64, anchor);
}

void expect_gradient(const SparseRows& dtable, const Tokens& tokens) {
  expect_sparse(dtable, tokens.table, std::min(tokens.ids.count(), tokens.table.shape[0]));
}

Anchor validate_inputs(Lstm& call) {
  const Weights& weights = call.weights;
  const Anchor anchor{"weights", weights.dtype, weights.device, weights.cells.empty()};
  Shape shape;
  if (call.tokens) {
    shape = validate(call.tokens, call.batch_first);
  } else {
    expect_rank(call.x, 3, call.batch_first ? "[batch, steps, input]" : "[steps, batch, input]");
    shape = in_callers_order(call.x.shape, call.batch_first);
    expect_at_most("the number of steps in x", shape[0]);
    expect_at_most("the batch size of x", shape[1]);
  }
  const int64_t steps = call.steps = shape[0], batch = call.batch = shape[1];

  if (const View& features = call.static_input) {
    expect_rank(features, 2, "[batch, features]");
    expect(features, {batch, features.shape[1]}, weights.dtype, anchor);
    if (shape[2] != call.step_features())
      fail(Fault::kValue, "x and static must have ", weights.sizes.input,
           " features together, got ", shape[2], " and ", features.shape[1]);
  }
  const View& table = call.tokens.table;
  expect(table, {table.shape[0], call.step_features()}, weights.dtype, anchor);
  expect_sequence(call.x, {steps, batch, call.step_features()}, weights.dtype, anchor,
                  call.batch_first);
  expect_indices(call.lengths, {batch}, anchor);
  expect_indices(call.slots, {batch}, anchor);
  expect_sequence(call.mask, {steps, batch}, DType::kBool, anchor, call.batch_first);
  expect_sequence(call.reset, {steps, batch}, DType::kBool, anchor, call.batch_first);
  return anchor;
}

Shape output_shape(const Lstm& call) {
  const int64_t width = call.weights.sizes.width();
  if (call.output == Output::kLast) return {call.batch, width};
  return in_callers_order({call.steps, call.batch, width}, call.batch_first);
}

void expect_output(View& y, const Lstm& call, const Anchor& anchor) {
  if (!y) return;
  if (call.output == Output::kNone)
    fail(Fault::kValue, y.name, " must be None when output is \"none\"");
  expect(y, output_shape(call), anchor.dtype, anchor);
  if (call.output == Output::kAll && call.batch_first) y.swap_leading_axes();
}

void expect_cells(const View& cells, const Lstm& call, const Anchor& anchor) {
  const Sizes& sizes = call.weights.sizes;
  expect(cells, {call.steps, sizes.cells(), call.batch, sizes.hidden}, widened(anchor.dtype),
         anchor);
}

Shape tape_shape(const Lstm& call, TapeWidth tape_width) {
  if (call.weights.cells.empty())
    fail(Fault::kType,
         "packed weights are for inference: differentiate the Weights they came from");
  if (call.variant.clip != 0 || call.variant.coupled || call.weights.cells[0].peepholes)
    fail(Fault::kValue, "peepholes, clip and coupled are for inference and have no gradient");
  return {call.steps + 1, call.batch, tape_width(call.weights.sizes)};
}

void expect_tape(const View& tape, const Shape& shape, const Anchor& anchor) {
  expect(tape, shape, widened(anchor.dtype), anchor);
  int64_t stride = 1;
  for (int axis = 2; axis >= 0 && tape.count() > 0; stride *= shape[axis--])
    if (shape[axis] > 1 && tape.strides[axis] != stride)
      fail(Fault::kValue, tape.name, " must be contiguous");
}

// Checks `cells` against sizes that are already known, and against the arrays that `model` has.
void expect_cell_weights(std::span<const CellWeights> cells, const CellWeights& model,
                         const Sizes& sizes, const Anchor& anchor) {
  const int64_t gates = kGates * sizes.hidden;
  for (size_t index = 0; index < cells.size(); ++index) {
    const int64_t layer = static_cast<int64_t>(index) / sizes.directions;
    const auto check = [&](View CellWeights::* field, const Shape& shape) {
      const View &view = cells[index].*field, &wanted = model.*field;
      if (!view != !wanted)
        fail(Fault::kValue, "every layer and direction must have ", view ? view.name : wanted.name,
             ", or none");
      try {
        expect(view, shape, anchor.dtype, anchor);
      } catch (const Error& error) {
        fail(error.fault, "in layer ", layer, index % sizes.directions ? " (reverse), " : ", ",
             error.what());
      }
    };
    check(&CellWeights::w_ih, {gates, sizes.input_of(layer)});
    check(&CellWeights::w_hh, {gates, sizes.output()});
    check(&CellWeights::b_ih, {gates});
    check(&CellWeights::b_hh, {gates});
    check(&CellWeights::w_hr, {sizes.projection, sizes.hidden});
    check(&CellWeights::peepholes, {3, sizes.hidden});
  }
}

}  // namespace

Weights validate(std::span<const CellWeights> cells, int64_t directions) {
  const auto count = static_cast<int64_t>(cells.size());
  if (directions < 1 || directions > 2 || count == 0 || count % directions != 0)
    fail(Fault::kValue, "weights must have at least one layer, each with 1 or 2 directions");
  const CellWeights& first = cells[0];
  if (!first.w_ih || !first.w_hh) fail(Fault::kValue, "weights must have weight_ih and weight_hh");
  if (first.b_hh && !first.b_ih) fail(Fault::kValue, "weights with bias_hh must have bias_ih");
  expect_rank(first.w_ih, 2, "[4 * hidden, input]");
  expect_float(first.w_ih);
  if (first.w_ih.shape[0] == 0 || first.w_ih.shape[0] % kGates != 0)
    fail(Fault::kValue, "weight_ih must have shape [4 * hidden, input], got ", first.w_ih.shape);
  if (first.w_hr) {
    expect_rank(first.w_hr, 2, "[projection, hidden]");
    if (first.w_hr.shape[0] == 0) fail(Fault::kValue, "weight_hr must have at least one row");
  }

  const Sizes sizes{.input = first.w_ih.shape[1],
                    .hidden = first.w_ih.shape[0] / kGates,
                    .projection = first.w_hr ? first.w_hr.shape[0] : 0,
                    .layers = count / directions,
                    .directions = directions};
  expect_at_most("each size of the weights",
                 std::max({sizes.input, kGates * sizes.hidden, sizes.width()}));
  expect_cell_weights(cells, first, sizes, {"weight_ih", first.w_ih.dtype, first.w_ih.device});
  return {cells, sizes, first.w_ih.dtype, first.w_ih.device};
}

Rate validate_rate(const char* name, double p) {
  if (!(p >= 0 && p <= 1)) fail(Fault::kValue, name, " must be between 0 and 1, got ", p);
  return Rate(p);
}

void validate(Forward& call, bool record, TapeWidth tape_width, Allocator& allocator) {
  const Anchor anchor = validate_inputs(call);
  const State &initial = call.initial, &final = call.final;
  const View& any_h = initial ? initial.h : final.h;
  const int64_t rows = call.slots && any_h.shape.rank == 3 ? any_h.shape[1] : call.batch;
  expect_state(initial, call.weights, rows, anchor);
  expect_state(final, call.weights, rows, anchor);
  expect_output(call.y, call, anchor);
  expect_cells(call.cells, call, anchor);
  const Shape tape = record ? tape_shape(call, tape_width) : Shape{};
  if (call.tape) expect_tape(call.tape, tape, anchor);

  const Views written = {&final.h, &final.c, &call.y, &call.cells, &call.tape};
  const View none;
  expect_exclusive(written, {same_elements(initial.h, final.h) ? &none : &initial.h,
                             same_elements(initial.c, final.c) ? &none : &initial.c});
  for (const View* view : written) expect_apart_from_inputs(*view, call);

  if (!call.y && call.output != Output::kNone) {
    call.y = allocator.empty("out", output_shape(call), anchor.dtype);
    expect_output(call.y, call, anchor);
  }
  if (record && !call.tape) call.tape = allocator.empty("tape", tape, widened(anchor.dtype));
}

void validate(Backward& call, TapeWidth tape_width) {
  const Anchor anchor = validate_inputs(call);
  const Weights& weights = call.weights;
  if (!call.tape) fail(Fault::kType, "tape must be an array, got None");
  expect_tape(call.tape, tape_shape(call, tape_width), anchor);
  expect_output(call.dy, call, anchor);
  expect_state(call.dfinal, weights, call.batch, anchor);
  expect_cells(call.dcells, call, anchor);

  if ((call.dx && call.tokens) || (call.dtable && !call.tokens))
    fail(Fault::kType, "dx must be sparse for tokens and dense otherwise");
  expect_sequence(call.dx, {call.steps, call.batch, call.step_features()}, anchor.dtype, anchor,
                  call.batch_first);
  if (call.dtable) expect_gradient(call.dtable, call.tokens);
  expect(call.dstatic, {call.batch, call.static_features()}, anchor.dtype, anchor);
  expect_state(call.dinitial, weights, call.batch, anchor);
  if (!call.dweights.empty() && call.dweights.size() != weights.cells.size())
    fail(Fault::kValue, "the weights and their gradient must have the same layers and directions");
  expect_cell_weights(call.dweights, weights.cells[0], weights.sizes, anchor);

  const Views written = {&call.dx,      &call.dtable.rows, &call.dtable.values, &call.dtable.count,
                         &call.dstatic, &call.dinitial.h,  &call.dinitial.c};
  expect_exclusive(written, {&call.tape, &call.dy, &call.dfinal.h, &call.dfinal.c, &call.dcells});
  for (const View* view : written) expect_apart_from_inputs(*view, call);
  for_each_array(call.dweights, expect_writable);
}

void validate(Embedding& call, Allocator& allocator) {
  const Shape shape = validate(call.tokens, call.batch_first);
  const View& table = call.tokens.table;
  if (!call.x)
    call.x = allocator.empty("out", in_callers_order(shape, call.batch_first), table.dtype);
  expect_sequence(call.x, shape, table.dtype, {table.name, table.dtype, table.device},
                  call.batch_first);
  expect_exclusive({&call.x}, {&call.tokens.ids, &table});
}

void validate(Embedding& call, const SparseRows& dtable) {
  const Shape shape = validate(call.tokens, call.batch_first);
  const View& table = call.tokens.table;
  if (!call.x) fail(Fault::kType, "dx must be an array, got None");
  expect_sequence(call.x, shape, table.dtype, {table.name, table.dtype, table.device},
                  call.batch_first);
  expect_gradient(dtable, call.tokens);
  expect_exclusive({&dtable.rows, &dtable.values, &dtable.count}, {&call.tokens.ids, &call.x});
}

void validate(const RowUpdate& call) {
  expect_rank(call.table, 2, "[vocabulary, features]");
  expect_float(call.table);
  const View& values = call.update.values;
  expect(call.table, {call.table.shape[0], values.shape[1]}, values.dtype,
         {"gradient values", values.dtype, values.device});
  expect_sparse(call.update, call.table, 0);
  expect_exclusive({&call.table}, {&call.update.rows, &values, &call.update.count});
}

}  // namespace fl
