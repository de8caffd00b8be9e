#include "cpu/packed.h"

#include <utility>

#include "cpu/narrow.h"
#include "cpu/plan.h"

namespace fl::cpu {
namespace {

Format format_named(const std::string& name, DType dtype) {
  const bool own = name == name_of(dtype);
  if (own || dtype == DType::kFloat32) {
    if (name == "bfloat16") return Format::kBFloat16;
    if (name == "float16") return Format::kFloat16;
    if (name == "int8") return Format::kInt8;
  }
  if (own) return Format::kFull;
  fail(Fault::kValue, dtype, " weights cannot be packed as '", name, "'");
}

}  // namespace

Packed::Packed(const Weights& weights, const std::string& format, bool for_one_call)
    : weights_{{}, weights.sizes, widened(weights.dtype), weights.device},
      format_(format_named(format, weights.dtype)),
      has_peepholes_(weights.cells[0].peepholes) {
  with_scalar(weights_.dtype, weights.device, "weights",
              [&]<class T>(T) { pack<T>(weights, for_one_call); });
}

template <class T>
void Packed::pack(const Weights& weights, bool threaded) {
  const Kernels<T>& kernels = cpu::kernels<T>();
  const Packer<T> packer(kernels);
  const Sizes& sizes = weights.sizes;
  const int64_t width = kernels.panel(), pitch = packer.gate_pitch(sizes.hidden);
  const int group = kernels.product(format_).group;
  const auto panel_bytes = [&](int64_t depth) {
    return round_up(round_up(depth, group) * width * bytes_per_weight<T>(format_), kCacheLine);
  };
  const auto balances = [&](int64_t depth, int64_t columns) {
    return format_ == Format::kFull && kernels.has_winograd() && suits_winograd(depth, columns);
  };
  const auto matrix_bytes = [&](int64_t depth, int64_t columns) {
    if (balances(depth, columns))
      return checked_product(packer.balanced_size(depth, columns), sizeof(T));
    const int64_t scales =
        format_ == Format::kInt8 ? (depth / kDepthBlock + 2) * width * int64_t{sizeof(float)} : 0;
    return checked_product(ceil_div(columns, width), panel_bytes(depth) + scales);
  };
  const int64_t vector_bytes = pitch * int64_t{sizeof(T)};
  for (const CellWeights& cell : weights.cells)
    bytes_ += matrix_bytes(cell.w_ih.shape[1], kGates * sizes.hidden) +
              matrix_bytes(sizes.output(), kGates * sizes.hidden) +
              matrix_bytes(sizes.hidden, sizes.projection) +
              vector_bytes * (cell.peepholes ? 2 : 1);
  memory_ = Block::for_cache(bytes_);
  char* next = memory_.data();
  const auto take = [&](int64_t bytes) { return std::exchange(next, next + bytes); };

  // A panel at a time, through `staged` when it has to be converted.
  const bool paired = size_of(weights.dtype) == 2;
  const bool direct = format_ == Format::kFull || (paired && group == 2);
  std::vector<T> staged;
  std::vector<float> storage;
  const auto pack_matrix = [&](const View& given, bool gates) {
    const View w = paired ? as_pairs(given, storage) : given;
    const int64_t depth = given.shape[1], rows = gates ? sizes.hidden : w.shape[0];
    const int64_t rows_per_panel = gates ? kernels.lanes : width;
    const int64_t panels = ceil_div(rows, rows_per_panel), stride = panel_bytes(depth);
    char* data = take(matrix_bytes(depth, w.shape[0]));
    float* scales =
        format_ == Format::kInt8 ? reinterpret_cast<float*>(data + panels * stride) : nullptr;
    const auto pack_panel = [&](int64_t panel, T* to) {
      const Range some{panel * rows_per_panel, std::min((panel + 1) * rows_per_panel, rows)};
      gates ? packer.gates_transposed(to, w, some) : packer.transposed(to, w, some);
    };
    if (direct) {
      const auto pack_part = [&](Range part) {
        for (int64_t panel = part.begin; panel < part.end; ++panel)
          pack_panel(panel, reinterpret_cast<T*>(data + panel * stride));
      };
      Arena arena;
      threaded ? in_parts(panels, panels * stride, arena, pack_part) : pack_part({0, panels});
    } else if constexpr (std::is_same_v<T, float>) {
      for (int64_t panel = 0; panel < panels; ++panel) {
        staged.assign(w.shape[1] * width, 0);
        pack_panel(panel, staged.data());
        char* to = data + panel * stride;
        paired ? unpair_panel(to, staged.data(), depth, width)
               : narrow_panel(format_, to, scales ? scales + panel * width : nullptr,
                              panels * width, staged.data(), depth, width, group);
      }
    }
    if (balances(depth, w.shape[0]))
      return packer.balanced(reinterpret_cast<T*>(data), depth, w.shape[0], gates, nullptr);
    const Levels levels =
        scales ? Levels{scales, scales + panels * width, panels * width} : Levels{};
    return Operand<T>{{data, stride, depth, levels}, format_};
  };

  Cells<T>& cells = cells_.emplace<Cells<T>>(Cells<T>{&kernels, {}});
  const Range units{0, sizes.hidden};
  edges_.push_back(next);
  for (const CellWeights& cell : weights.cells) {
    CellOperands<T>& operands = cells.operands.emplace_back();
    operands.bias = packer.bias(reinterpret_cast<T*>(take(vector_bytes)), cell, units);
    operands.input = pack_matrix(cell.w_ih, true);
    operands.recurrent = pack_matrix(cell.w_hh, true);
    if (cell.w_hr) operands.projection = pack_matrix(cell.w_hr, false);
    if (cell.peepholes)
      operands.peepholes =
          packer.peepholes(reinterpret_cast<T*>(take(vector_bytes)), cell.peepholes, units);
    most_cell_bytes_ = std::max<int64_t>(most_cell_bytes_, next - edges_.back());
    edges_.push_back(next);
  }
}

}  // namespace fl::cpu
