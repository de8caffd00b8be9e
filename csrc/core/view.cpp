#include "core/view.h"

#include <ostream>
#include <utility>

namespace fl {

const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float64", "float16", "bfloat16", "int32",
                                    "int64",   "int8",    "uint8",   "bool"};
  return kNames[static_cast<int>(dtype)];
}

void View::swap_leading_axes() {
  std::swap(shape[0], shape[1]);
  std::swap(strides[0], strides[1]);
}

std::ostream& operator<<(std::ostream& out, DType dtype) { return out << name_of(dtype); }

std::ostream& operator<<(std::ostream& out, Device device) {
  return device.cuda < 0 ? out << "cpu" : out << "cuda:" << device.cuda;
}

std::ostream& operator<<(std::ostream& out, const Shape& shape) {
  out << '[';
  for (int axis = 0; axis < shape.rank; ++axis) out << (axis ? ", " : "") << shape[axis];
  return out << ']';
}

}  // namespace fl
