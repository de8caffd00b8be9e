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
