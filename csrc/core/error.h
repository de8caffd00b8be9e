// The one exception type. Its kind picks the Python exception that the caller sees.
#pragma once

#include <sstream>
#include <stdexcept>
#include <string>

namespace fl {

enum class Fault { kType, kValue, kIndex, kMemory, kRuntime };

struct Error : std::runtime_error {
  Error(Fault fault, const std::string& message) : std::runtime_error(message), fault(fault) {}
  Fault fault;
};

template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fail(Fault fault, const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw Error(fault, message.str());
}

}  // namespace fl
