// Weights as the right-hand side of products, and how they are packed into that form.
#pragma once

#include "core/arguments.h"
#include "cpu/arena.h"
#include "cpu/kernels.h"
#include "cpu/narrow.h"
#include "cpu/sequence.h"

namespace fl::cpu {

// Gate weights that only one product reads. It packs them as it goes, into lines that stay in L2.
template <class T>
struct LatePanels {
  static constexpr int kRoom = 2;  // Panels, so that a thin last one can join its neighbour.
  const View* weights = nullptr;   // Row-major.
  Range units;
  T* room = nullptr;
};

// Panels, or weight rows read in place, or panels to be made.
template <class T>
struct Operand {
  void multiply(const Kernels<T>& kernels, const Product<T>& product) const {
    if (rows.data) return kernels.products_in_place[static_cast<int>(format)](product, rows);
    if (late.weights) return pack_and_multiply(kernels, product, late);
    kernels.product(format).multiply(product, panels);
  }

  Operand from_panel(int64_t panel, int64_t panel_width) const {
    Operand rest = *this;
    rest.panels.data += panel * panels.stride;
    if (Levels& levels = rest.panels.levels; levels.scales) {
      levels.scales += panel * panel_width;
      levels.sums += panel * panel_width;
    }
    return rest;
  }

  Panels panels = {};
  Format format = Format::kFull;
  WeightRows rows = {};
  LatePanels<T> late = {};
};

inline Format format_of(DType dtype) {
  return dtype == DType::kBFloat16  ? Format::kBFloat16
         : dtype == DType::kFloat16 ? Format::kFloat16
                                    : Format::kFull;
}

inline bool readable_in_place(const View& w) {
  return (w.strides[1] == 1 || (w.strides[0] == 1 && format_of(w.dtype) == Format::kFull)) &&
         w.data;
}

// What one slice of a cell's units multiplies by.
template <class T>
struct CellOperands {
  Operand<T> input, recurrent, projection;
  const T* bias = nullptr;       // The sum of both, or zeros.
  const T* peepholes = nullptr;  // Or null.
};

// The row pointers of a product.
template <class T>
struct RowLists {
  RowLists(Arena& arena, int64_t rows)
      : a(arena.take<const T*>(rows)), init(arena.take<const T*>(rows)), c(arena.take<T*>(rows)) {}
  const T** a;
  const T** init;
  T** c;
};

template <class T>
class Packer {
 public:
  explicit Packer(const Kernels<T>& kernels)
      : kernels_(kernels), lanes_(kernels.lanes), panel_(kernels.panel()) {}

  // The columns that a product writes for some units, and those that a buffer needs for them.
  int64_t gate_columns(int64_t units) const { return round_up(kGates * units, lanes_); }
  int64_t gate_pitch(int64_t units) const { return kGates * round_up(units, lanes_); }

  // Elements of a packed matrix, without and with the room to balance it.
  int64_t size(int64_t depth, int64_t columns) const {
    return checked_product(depth, round_up(columns, panel_));
  }
  int64_t balanced_size(int64_t depth, int64_t columns) const {
    return size(depth + Balancing::level_rows(depth), columns);
  }

  // Panels that have just been packed, made fit for Winograd's product. Their levels follow them.
  Operand<T> balanced(T* panels, int64_t depth, int64_t columns, bool gates, char* scratch) const {
    const int64_t pitch = round_up(columns, panel_);
    auto* const data = reinterpret_cast<float*>(panels);
    float* const levels = data + size(depth, columns);
    for (int64_t column = 0; column < columns; column += panel_)
      kernels_.product(Format::kBalanced)
          .balance({data + column * depth, depth, columns - column, levels + column, pitch, gates});
    const Panels plain = operand(panels, depth).panels;
    return {{plain.data, plain.stride, depth, {levels, levels + pitch, pitch}, scratch},
            Format::kBalanced};
  }

  Operand<T> operand(const T* panels, int64_t depth) const {
    return {{reinterpret_cast<const char*>(panels), depth * panel_ * int64_t{sizeof(T)}, depth}};
  }

  // B[k][gate columns of `units`] = w[gate * hidden + unit][k]
  Operand<T> gates_transposed(T* to, const View& w, Range units) const {
    const int64_t depth = w.shape[1], hidden = w.shape[0] / kGates;
    const auto at = [&](int64_t k, int64_t column) {
      return to + (column / panel_ * depth + k) * panel_ + column % panel_;
    };
    if (units.size() % lanes_)
      kernels_.pack({at(0, gate_columns(units.size()) - lanes_), 0, nullptr, 0, 0, depth, lanes_});
    // Packing writes whole vectors, so in the last panel each gate overwrites the end of another.
    for_each_band(w, {0, depth}, [&](Range k) {
      for_each_gate_vector(units, [&](int gate, Range some, int64_t column) {
        kernels_.pack({at(k.begin, column), 0, w.at<T>(gate * hidden + some.begin, k.begin),
                       w.strides[1], w.strides[0], k.size(), some.size()});
      });
    });
    return operand(to, depth);
  }

  // B[k][n] = w[rows.begin + n][k]
  Operand<T> transposed(T* to, const View& w, Range rows) const {
    const int64_t depth = w.shape[1];
    kernels_.pack(
        {to, depth * panel_, w.at<T>(rows.begin), w.strides[1], w.strides[0], depth, rows.size()});
    return operand(to, depth);
  }

  // B[gate columns of all units][n] = w[gate * hidden + unit][columns.begin + n]
  Operand<T> gates(T* to, const View& w, Range columns) const {
    const int64_t depth = w.shape[0], hidden = depth / kGates;
    for_each_band(w, columns, [&](Range band) {
      const int64_t n = band.begin - columns.begin;
      T* const first = to + n / panel_ * depth * panel_ + n % panel_;
      for_each_gate_vector({0, hidden}, [&](int gate, Range some, int64_t k) {
        kernels_.pack({first + k * panel_, depth * panel_,
                       w.at<T>(gate * hidden + some.begin, band.begin), w.strides[0], w.strides[1],
                       some.size(), band.size()});
      });
    });
    return operand(to, depth);
  }

  // B[k][n] = from[k * stride + n * column_stride]
  Operand<T> matrix(T* to, const T* from, int64_t stride, int64_t column_stride, int64_t depth,
                    int64_t columns) const {
    kernels_.pack({to, depth * panel_, from, stride, column_stride, depth, columns});
    return operand(to, depth);
  }

  // B[k] = row(k)
  template <class Row>
  Operand<T> rows(T* to, int64_t depth, int64_t columns, Row row) const {
    for (int64_t k = 0; k < depth; ++k)
      kernels_.pack_row(to + k * panel_, depth * panel_, row(k), columns);
    return operand(to, depth);
  }

  const T* bias(T* to, const CellWeights& weights, Range units) const {
    std::fill_n(to, gate_columns(units.size()), T(0));
    for (const View* bias : {&weights.b_ih, &weights.b_hh}) {
      if (!*bias) continue;
      const int64_t hidden = bias->shape[0] / kGates;
      for_each_gate_vector(units, [&](int gate, Range some, int64_t column) {
        T spare[kMaxLanes];
        const T* values = as_scalars(spare, some.size(), *bias, gate * hidden + some.begin);
        for (int64_t n = 0; n < some.size(); ++n) to[column + n] += values[n];
      });
    }
    return to;
  }

  const T* peepholes(T* to, const View& peepholes, Range units) const {
    if (!peepholes) return nullptr;
    std::fill_n(to, gate_columns(units.size()), T(0));
    for_each_gate_vector(units, [&](int gate, Range some, int64_t column) {
      T spare[kMaxLanes];
      const T* values = as_scalars(spare, some.size(), peepholes, std::min(gate, 2), some.begin);
      std::copy_n(values, some.size(), to + column);
    });
    return to;
  }

  // From the gate columns of some units to their places among the rows of a weight.
  void to_weight_order(T* to, const T* columns, Range units, int64_t hidden) const {
    for_each_gate_vector(units, [&](int gate, Range some, int64_t column) {
      std::copy_n(columns + column, some.size(), to + gate * hidden + some.begin);
    });
  }

  // visit(gate, units of one vector, their first column), in the order of the columns.
  template <class Visit>
  void for_each_gate_vector(Range units, Visit visit) const {
    int64_t column = 0;
    for (int64_t unit = units.begin; unit < units.end; unit += lanes_) {
      const Range some{unit, std::min(unit + lanes_, units.end)};
      for (int gate = 0; gate < kGates; ++gate, column += some.size()) visit(gate, some, column);
    }
  }

 private:
  // `count` elements along the last axis from [i, j] on, of T or of 16 bits, in `spare` if need be.
  static const T* as_scalars(T* spare, int64_t count, const View& array, int64_t i, int64_t j = 0) {
    if (format_of(array.dtype) == Format::kFull)
      return row_of<T>(array, i, j).contiguous(spare, count);
    const auto widen = array.dtype == DType::kBFloat16 ? from_bfloat16 : from_float16;
    const auto narrow = row_of<std::uint16_t>(array, i, j);
    for (int64_t n = 0; n < count; ++n) spare[n] = widen(*narrow.from(n).data);
    return spare;
  }

  // Column-major weights go a vector of columns at a time, to be read in the order of memory.
  template <class Visit>
  void for_each_band(const View& w, Range columns, Visit visit) const {
    if (w.inner_stride() == 1) return visit(columns);
    for (int64_t first = columns.begin; first < columns.end; first += lanes_)
      visit(Range{first, std::min(first + lanes_, columns.end)});
  }

  const Kernels<T>& kernels_;
  int64_t lanes_, panel_;
};

// Each quarter of the rows fetches one gate's weights for the next panel.
template <class T>
void pack_and_multiply(const Kernels<T>& kernels, const Product<T>& all,
                       const LatePanels<T>& late) {
  constexpr int64_t kTileRows = 6;  // A multiple of every target's.
  const Packer packer(kernels);
  const View& w = *late.weights;
  const int64_t lanes = kernels.lanes, end = late.units.end;
  for (Range some{0, late.units.begin}; some.end < end;) {
    some = {some.end, end - some.end < late.kRoom * lanes ? end : some.end + lanes};
    const Operand<T> panel = packer.gates_transposed(late.room, w, some);
    Product<T> part = all;
    part.first_column = kGates * (some.begin - late.units.begin);
    part.columns = packer.gate_columns(some.size());
    for (int gate = 0; gate < kGates; ++gate) {
      const Range rows = share(all.rows, gate, kGates, kTileRows);
      part.rows = rows.size();
      part.a = all.a + rows.begin;
      part.init = all.init ? all.init + rows.begin : nullptr;
      part.c = all.c + rows.begin;
      if (some.end < end)
        part.upcoming = {w.at<T>(gate * w.shape[0] / kGates + some.end),
                         lanes * std::abs(w.strides[0]) * int64_t{sizeof(T)}};
      panel.multiply(kernels, part);
    }
  }
}

}  // namespace fl::cpu
