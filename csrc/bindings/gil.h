// Letting go of the GIL, safely for daemon threads.
#pragma once

#include <pybind11/pybind11.h>
#include <unistd.h>

#include <optional>

namespace fl::bindings {

// Before 3.14, Python ends a thread that asks for the GIL during shutdown by unwinding it, which
// would abort the process from inside a destructor. This parks the thread instead, as 3.14 does.
template <class Acquire>
[[gnu::noinline]] void acquire_or_park(Acquire acquire) {
  struct Park {
    ~Park() {
      while (unwinding) pause();
    }
    bool unwinding = true;
  } park;
  acquire();
  park.unwinding = false;
}

// Python code may let go of the GIL too. So these call it with no pybind11 temporary between it and
// the park, which unwinding would release without the GIL.

template <class Call>
pybind11::object run_python(Call call) {
  PyObject* result;
  acquire_or_park([&] { result = call(); });
  if (!result) throw pybind11::error_already_set();
  return pybind11::reinterpret_steal<pybind11::object>(result);
}

inline pybind11::object attribute_of(pybind11::handle self, const char* name) {
  return run_python([&] { return PyObject_GetAttrString(self.ptr(), name); });
}

inline pybind11::object call_method(pybind11::handle self, const char* name,
                                    const pybind11::tuple& arguments = pybind11::tuple(),
                                    pybind11::handle keywords = {}) {
  const pybind11::object method = attribute_of(self, name);
  return run_python([&] { return PyObject_Call(method.ptr(), arguments.ptr(), keywords.ptr()); });
}

class WithoutGil {
 public:
  WithoutGil() = default;
  WithoutGil(const WithoutGil&) = delete;
  ~WithoutGil() {
    acquire_or_park([this] { PyEval_RestoreThread(thread_); });
  }

 private:
  PyThreadState* thread_ = PyEval_SaveThread();
};

// For a moment inside a WithoutGil.
class WithGil {
 public:
  WithGil() {
    acquire_or_park([this] { gil_.emplace(); });
  }

 private:
  std::optional<pybind11::gil_scoped_acquire> gil_;
};

}  // namespace fl::bindings
