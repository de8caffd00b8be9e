// The operations that every back end's module exports, written once over a `Backend`:
//
//   static int64_t tape_width(const Sizes&);
//   Backend(Intake&, py::handle runtime);          one per call
//   Weights weights(py::handle, storage);          for forward, which also takes its own packs
//   void forward(const Forward&);                  these five release the GIL while they work
//   void backward(const Backward&);
//   void embed(const Embedding&);
//   void embed_backward(const Embedding&, const SparseRows&);
//   void add_rows(const RowUpdate&);
//
// fused_lstm/_native.py documents the Python side.
#pragma once

#include <pybind11/stl.h>

#include <algorithm>
#include <array>

#include "bindings/read.h"

namespace fl::bindings {

// Takes its arguments as CPython passes them, since pybind11 would allocate for this many.
template <class Backend>
PyObject* forward(PyObject*, PyObject* const* arguments, Py_ssize_t count) try {
  return named("fused_lstm", [&] {
    if (count != 9) fail(Fault::kType, "the native forward takes 9 arguments, got ", count);
    std::array<py::handle, 9> given;
    std::copy_n(arguments, count, given.begin());
    const auto [x, weights, state, final_state, options, out, cells, tape, runtime] = given;
    Intake intake(runtime);
    Backend backend(intake, runtime);
    Forward call;
    std::vector<CellWeights> storage;
    call.weights = backend.weights(weights, storage);
    read_forward(intake, call, x, state, final_state, options, out, cells, tape);
    validate(call, !tape.is_none(), Backend::tape_width, intake);
    backend.forward(call);
    return py::make_tuple(intake.result("out", out), intake.result("tape", tape)).release().ptr();
  });
} catch (const std::exception&) {
  py::detail::try_translate_exceptions();
  return nullptr;
}

template <class Backend>
void define_forward(py::module_& module, const char* name) {
  static PyMethodDef direct[] = {
      {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(forward<Backend>)),
       METH_FASTCALL},
      {}};
  if (PyModule_AddFunctions(module.ptr(), direct) != 0) throw py::error_already_set();
}

template <class Backend>
void define_operations(py::module_& module) {
  using py::handle;

  module.def("tape_width",
             [](int64_t hidden, int64_t projection, int64_t layers, int64_t directions) {
               return Backend::tape_width({0, hidden, projection, layers, directions});
             });

  define_forward<Backend>(module, "forward");

  module.def("backward", [](handle x, handle weights, handle options, handle tape, handle upstream,
                            handle gradients, handle runtime) {
    named("fused_lstm backward", [&] {
      Intake intake(runtime);
      Backend backend(intake, runtime);
      Backward call;
      std::vector<CellWeights> storage, gradient_storage;
      call.weights = read_weights(intake, weights, storage);
      read_backward(intake, call, x, options, tape, upstream, gradients, gradient_storage);
      validate(call, Backend::tape_width);
      backend.backward(call);
    });
  });

  module.def("embed", [](handle tokens, handle batch_first, handle out, handle runtime) {
    return named("embedding_dropout", [&] {
      Intake intake(runtime);
      Embedding call = read_embedding(intake, tokens, batch_first, out, "out");
      validate(call, intake);
      Backend(intake, runtime).embed(call);
      return intake.result("out", out);
    });
  });

  module.def("embed_backward",
             [](handle tokens, handle batch_first, handle dx, handle gradient, handle runtime) {
               named("embedding_dropout backward", [&] {
                 Intake intake(runtime);
                 Embedding call = read_embedding(intake, tokens, batch_first, dx, "dx");
                 const SparseRows dtable = read_sparse(intake, gradient);
                 validate(call, dtable);
                 Backend(intake, runtime).embed_backward(call, dtable);
               });
             });

  module.def("add_rows", [](handle table, handle update, handle scale, handle runtime) {
    named("add_to", [&] {
      Intake intake(runtime);
      const RowUpdate call = read_row_update(intake, table, update, scale);
      validate(call);
      Backend(intake, runtime).add_rows(call);
    });
  });
}

}  // namespace fl::bindings
