// Borrows Python arrays as views, without converting or copying, and allocates results.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "core/validate.h"

namespace fl::bindings {

namespace py = pybind11;

// Lives for one call and keeps alive whatever its views point into. Needs the GIL.
class Intake final : public Allocator {
 public:
  // `runtime` is a fused_lstm._arrays.Runtime, or None for NumPy.
  explicit Intake(py::handle runtime) : runtime_(runtime) {}
  ~Intake();

  View view(py::handle array, const char* name);
  View optional(py::handle array, const char* name) {
    return array.is_none() ? View{} : view(array, name);
  }

  View empty(const char* name, const Shape& shape, DType dtype) override;

  // The array that empty() made under this name, or else `given`.
  py::object result(const char* name, py::handle given) const;

 private:
  View from_capsule(py::handle array, const char* name);

  struct Made {
    const char* name;
    py::object array;
  };

  py::handle runtime_;
  std::vector<py::object> capsules_;
  std::vector<Made> made_;
};

}  // namespace fl::bindings
