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
  // `format` is the name of the weights' dtype, or for float32 that of a narrow Format.
  // 16-bit weights pack about as fast as they copy, and then take and return float32.
  // A pack `for_one_call` is made on all threads. One that lasts is not: its memory is new, and
  // waiting for the system to clear it would count against them.
  Packed(const Weights& weights, const std::string& format, bool for_one_call = false);

  const Weights& weights() const { return weights_; }  // Sizes and types, but no arrays.
  Format format() const { return format_; }
  int64_t bytes() const { return bytes_; }

  int64_t most_cell_bytes() const { return most_cell_bytes_; }
  bool has_peepholes() const { return has_peepholes_; }

  template <class T>
  const Kernels<T>& kernels() const {
    return *std::get<Cells<T>>(cells_).kernels;
  }

  // For all units of a cell. Unless `copy` is null, they are copied there first.
  template <class T>
  CellOperands<T> operands(int64_t cell, char* copy) const {
    const CellOperands<T>& own = std::get<Cells<T>>(cells_).operands[cell];
    if (!copy) return own;
    std::copy(edges_[cell], edges_[cell + 1], copy);
    const auto moved = [&]<class P>(const P* at) {
      return at ? reinterpret_cast<const P*>(copy +
                                             (reinterpret_cast<const char*>(at) - edges_[cell]))
                : at;
    };
    const auto operand = [&](Operand<T> from) {
      Levels& levels = from.panels.levels;
      from.panels.data = moved(from.panels.data);
      levels = {moved(levels.scales), moved(levels.sums), levels.block_stride};
      return from;
    };
    return {operand(own.input), operand(own.recurrent), operand(own.projection), moved(own.bias),
            moved(own.peepholes)};
  }

 private:
  template <class T>
  struct Cells {
    const Kernels<T>* kernels;
    std::vector<CellOperands<T>> operands;
  };
  template <class T>
  void pack(const Weights& weights, bool threaded);

  Weights weights_;
  Format format_;
  bool has_peepholes_;
  Block memory_;
  int64_t bytes_ = 0, most_cell_bytes_ = 0;
  std::vector<const char*> edges_;  // Where each cell starts, then the end.
  std::variant<Cells<float>, Cells<double>> cells_;
};

}  // namespace fl::cpu
