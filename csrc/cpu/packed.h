// Weights packed once, for inference.
#pragma once

#include <string>
#include <variant>
#include <vector>

#include "cpu/operands.h"

namespace fl::cpu {

// Immutable. It keeps to the instruction set that was in use when it was made.
class Packed {
 public:
  template <class T>
  struct Cells {
    const Kernels<T>* kernels;
    std::vector<CellOperands<T>> operands;  // Each for all units.
  };

  // `format` is the name of the weights' dtype, or for float32 that of a narrow Format.
  Packed(const Weights& weights, const std::string& format);

  const Weights& weights() const { return weights_; }  // Sizes and types, but no arrays.
  Format format() const { return format_; }
  int64_t bytes() const { return bytes_; }

  template <class T>
  const Cells<T>& cells() const {
    return std::get<Cells<T>>(cells_);
  }

 private:
  template <class T>
  void pack(const Weights& weights);

  Weights weights_;
  Format format_;
  Block memory_;
  int64_t bytes_ = 0;
  std::variant<Cells<float>, Cells<double>> cells_;
};

template <class T>
constexpr int64_t weight_bytes(Format format) {
  return format == Format::kFull ? sizeof(T) : format == Format::kInt8 ? 1 : 2;
}

}  // namespace fl::cpu
