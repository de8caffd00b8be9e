#include "bindings/read.h"

#include <initializer_list>
#include <string>

namespace fl::bindings {
namespace {

std::string shown(py::handle value) { return py::repr(value).cast<std::string>(); }
const char* type_name(py::handle value) { return Py_TYPE(value.ptr())->tp_name; }

// The items of a tuple of known length, one after another.
class Fields {
 public:
  Fields(py::handle tuple, Py_ssize_t size, const char* name, const char* expected)
      : tuple_(tuple) {
    if (!PyTuple_Check(tuple.ptr()) || PyTuple_GET_SIZE(tuple.ptr()) != size)
      fail(Fault::kType, name, " must be ", expected, ", got ", type_name(tuple));
  }
  py::handle next() { return PyTuple_GET_ITEM(tuple_.ptr(), index_++); }

 private:
  py::handle tuple_;
  Py_ssize_t index_ = 0;
};

template <class T>
T read_scalar(py::handle value, const char* name, const char* expected, bool convert) {
  py::detail::make_caster<T> caster;
  if (!caster.load(value, convert))
    fail(Fault::kType, name, " must be ", expected, ", got ", shown(value));
  return caster;
}

bool read_flag(py::handle value, const char* name) {
  return read_scalar<bool>(value, name, "True or False", PyLong_Check(value.ptr()));
}

double read_number(py::handle value, const char* name) {
  return read_scalar<double>(value, name, "a number", true);
}

int64_t read_integer(py::handle value, const char* name) {
  return read_scalar<int64_t>(value, name, "a 64-bit integer", false);
}

Rate read_rate(py::handle value, const char* name) {
  return validate_rate(name, read_number(value, name));
}

bool spells(py::handle value, const char* text) {
  return PyUnicode_Check(value.ptr()) && PyUnicode_CompareWithASCIIString(value.ptr(), text) == 0;
}

// The position of `value` among `choices`.
int read_choice(py::handle value, const char* name, std::initializer_list<const char*> choices) {
  int index = 0;
  for (const char* choice : choices) {
    if (spells(value, choice)) return index;
    ++index;
  }
  std::string listed;
  for (const char* choice : choices)
    listed += (listed.empty() ? "'" : ", '") + (choice + std::string("'"));
  fail(Fault::kValue, name, " must be one of ", listed, ", got ", shown(value));
}

// An integer, taken modulo 2^64, or an int64 array of one element on the call's device.
Seed read_seed(Intake& intake, py::handle value, const char* name, Device device) {
  if (PyLong_Check(value.ptr())) return {.value = PyLong_AsUnsignedLongLongMask(value.ptr())};

  if (!py::hasattr(value, "__dlpack__"))
    fail(Fault::kType, name, " must be an integer or None, got ", shown(value));
  const View seed = intake.view(value, name);
  if (seed.dtype != DType::kInt64 || seed.count() != 1)
    fail(Fault::kType, name, " must be an integer or one int64, got ", seed.dtype, " ", seed.shape);
  if (seed.device == Device{}) return {.value = *seed.at<uint64_t>()};
  if (seed.device != device)
    fail(Fault::kValue, name, " must be on ", device, ", got ", seed.device);
  return {.address = seed.at<uint64_t>()};
}

Tokens read_tokens(Intake& intake, py::handle value) {
  Fields fields(value, 6, "x", "an array or Tokens");
  Tokens tokens;
  tokens.ids = intake.view(fields.next(), "ids");
  tokens.table = intake.view(fields.next(), "table");
  tokens.rate = read_rate(fields.next(), "p");
  if (const py::handle seed = fields.next(); tokens.rate || !seed.is_none())
    tokens.seed = read_seed(intake, seed, "seed", tokens.table.device);
  tokens.scope = Scope(read_choice(fields.next(), "scope", {"sequence", "batch", "token"}));
  if (const py::handle padding = fields.next(); !padding.is_none()) {
    const int64_t index = read_integer(padding, "padding_idx"), rows = tokens.table.shape[0];
    if (index < -rows || index >= rows)
      fail(Fault::kIndex, "padding_idx must name one of the table's ", rows, " rows, got ", index);
    tokens.padding = index < 0 ? index + rows : index;
  }
  return tokens;
}

Dropout read_dropout(Intake& intake, py::handle value, Device device) {
  Fields fields(value, 7, "dropout", "a Dropout");
  Dropout dropout;
  dropout.between_layers = read_rate(fields.next(), "dropout.between_layers");
  dropout.input = read_rate(fields.next(), "dropout.input");
  dropout.recurrent = read_rate(fields.next(), "dropout.recurrent");
  dropout.zoneout = read_rate(fields.next(), "dropout.zoneout");
  dropout.seed = read_seed(intake, fields.next(), "dropout.seed", device);
  dropout.step_offset = static_cast<uint64_t>(read_integer(fields.next(), "dropout.step_offset"));
  dropout.training = read_flag(fields.next(), "dropout.training");
  if (!dropout.training) dropout.between_layers = dropout.input = dropout.recurrent = Rate();
  return dropout;
}

void read_lstm(Intake& intake, Lstm& call, py::handle x, py::handle options) {
  if (PyTuple_Check(x.ptr())) {
    call.tokens = read_tokens(intake, x);
  } else {
    call.x = intake.view(x, "x");
  }
  Fields fields(options, 12, "options", "an Options");
  const auto read_optional = [&](View& view, const char* name) {
    if (const py::handle array = fields.next(); !array.is_none()) view = intake.view(array, name);
  };
  read_optional(call.slots, "slots");
  read_optional(call.lengths, "lengths");
  read_optional(call.mask, "mask");
  read_optional(call.reset, "reset");
  read_optional(call.static_input, "static");
  call.batch_first = read_flag(fields.next(), "batch_first");
  call.reverse = read_flag(fields.next(), "reverse");
  call.output = Output(read_choice(fields.next(), "output", {"all", "last", "none"}));
  if (const py::handle dropout = fields.next(); !dropout.is_none())
    call.dropout = read_dropout(intake, dropout, call.weights.device);
  if (!call.dropout.training) call.tokens.rate = Rate();
  if (const py::handle precision = fields.next(); !precision.is_none()) {
    call.tf32 = spells(precision, "tf32");
    if (!call.tf32) fail(Fault::kValue, "precision must be 'tf32' or None, got ", shown(precision));
  }
  if (const py::handle clip = fields.next(); !clip.is_none()) {
    call.variant.clip = read_number(clip, "clip");
    if (!(call.variant.clip > 0)) fail(Fault::kValue, "clip must be positive, got ", shown(clip));
  }
  call.variant.coupled = read_flag(fields.next(), "coupled");
}

struct StateNames {
  const char *pair, *h, *c;
};

void read_state(Intake& intake, State& state, py::handle value, StateNames names) {
  if (value.is_none()) return;
  Fields fields(value, 2, names.pair, "an (h, c) pair");
  state.h = intake.view(fields.next(), names.h);
  state.c = intake.view(fields.next(), names.c);
}

}  // namespace

std::vector<CellWeights> read_cells(Intake& intake, py::handle cells) {
  std::vector<CellWeights> result;
  if (cells.is_none()) return result;
  result.reserve(py::len(cells));
  for (const py::handle cell : cells) {
    Fields fields(cell, 6, "each layer of weights", "a CellWeights");
    const auto next = [&](const char* name) { return intake.optional(fields.next(), name); };
    result.push_back({next("weight_ih"), next("weight_hh"), next("bias_ih"), next("bias_hh"),
                      next("weight_hr"), next("peepholes")});
  }
  return result;
}

Weights read_weights(Intake& intake, py::handle weights, std::vector<CellWeights>& storage) {
  Fields fields(weights, 2, "weights", "Weights or packed weights");
  storage = read_cells(intake, fields.next());
  return validate(storage, read_integer(fields.next(), "directions"));
}

void read_forward(Intake& intake, Forward& call, py::handle x, py::handle state,
                  py::handle final_state, py::handle options, py::handle out, py::handle cells,
                  py::handle tape) {
  read_lstm(intake, call, x, options);
  read_state(intake, call.initial, state, {"state", "state.h", "state.c"});
  if (final_state.is(state)) {
    call.final = call.initial;
  } else {
    read_state(intake, call.final, final_state, {"final_state", "final_state.h", "final_state.c"});
  }
  call.y = intake.optional(out, "out");
  call.cells = intake.optional(cells, "cells");
  if (tape.ptr() != Py_True) call.tape = intake.optional(tape, "tape");
}

void read_backward(Intake& intake, Backward& call, py::handle x, py::handle options,
                   py::handle tape, py::handle upstream, py::handle gradients,
                   std::vector<CellWeights>& storage) {
  read_lstm(intake, call, x, options);
  call.tape = intake.optional(tape, "tape");

  Fields given(upstream, 4, "upstream", "an Upstream");
  call.dy = intake.optional(given.next(), "dy");
  call.dfinal.h = intake.optional(given.next(), "dstate.h");
  call.dfinal.c = intake.optional(given.next(), "dstate.c");
  call.dcells = intake.optional(given.next(), "dcells");

  Fields wanted(gradients, 4, "gradients", "a GradientBuffers");
  if (const py::handle dx = wanted.next(); PyTuple_Check(dx.ptr())) {
    call.dtable = read_sparse(intake, dx);
  } else {
    call.dx = intake.optional(dx, "the gradient of x");
  }
  storage = read_cells(intake, wanted.next());
  call.dweights = storage;
  read_state(intake, call.dinitial, wanted.next(),
             {"the gradient of state", "the gradient of state.h", "the gradient of state.c"});
  call.dstatic = intake.optional(wanted.next(), "the gradient of static");
}

Embedding read_embedding(Intake& intake, py::handle tokens, py::handle batch_first, py::handle x,
                         const char* name) {
  return {read_tokens(intake, tokens), intake.optional(x, name),
          read_flag(batch_first, "batch_first")};
}

SparseRows read_sparse(Intake& intake, py::handle sparse) {
  Fields fields(sparse, 3, "a sparse gradient", "(rows, values, count)");
  return {intake.view(fields.next(), "rows"), intake.view(fields.next(), "values"),
          intake.view(fields.next(), "count")};
}

RowUpdate read_row_update(Intake& intake, py::handle table, py::handle update, py::handle scale) {
  return {intake.view(table, "table"), read_sparse(intake, update), read_number(scale, "scale")};
}

void raise(const char* operation, const Error& error) {
  PyObject* const types[] = {PyExc_TypeError, PyExc_ValueError, PyExc_IndexError, PyExc_MemoryError,
                             PyExc_RuntimeError};
  PyErr_Format(types[static_cast<int>(error.fault)], "%s: %s", operation, error.what());
  throw py::error_already_set();
}

}  // namespace fl::bindings
