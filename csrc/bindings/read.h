// Reads the Python interface's values into the argument structs. The tuples are those of
// fused_lstm/_options.py and fused_lstm/_native.py, read in the order of their fields.
#pragma once

#include <vector>

#include "bindings/intake.h"
#include "core/error.h"

namespace fl::bindings {

// `cells` is a sequence of CellWeights. An absent one, None, gives an empty vector.
std::vector<CellWeights> read_cells(Intake& intake, py::handle cells);

// Validates a `(cells, directions)` pair. The result points into `storage`.
Weights read_weights(Intake& intake, py::handle weights, std::vector<CellWeights>& storage);

// Each leaves validation to the caller. `call.weights` must be set already.
void read_forward(Intake& intake, Forward& call, py::handle x, py::handle state,
                  py::handle final_state, py::handle options, py::handle out, py::handle cells,
                  py::handle tape);
void read_backward(Intake& intake, Backward& call, py::handle x, py::handle options,
                   py::handle tape, py::handle upstream, py::handle gradients,
                   std::vector<CellWeights>& storage);

Embedding read_embedding(Intake& intake, py::handle tokens, py::handle batch_first, py::handle x,
                         const char* name);
SparseRows read_sparse(Intake& intake, py::handle sparse);
RowUpdate read_row_update(Intake& intake, py::handle table, py::handle update, py::handle scale);

// Runs `body`, turning an Error into the Python exception of its kind, under `operation`'s name.
[[noreturn]] void raise(const char* operation, const Error& error);

template <class Body>
auto named(const char* operation, Body body) {
  try {
    return body();
  } catch (const Error& error) {
    raise(operation, error);
  }
}

}  // namespace fl::bindings
