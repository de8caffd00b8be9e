#include "cpu/packed.h"

#include <bit>
#include <cmath>
#include <utility>

namespace fl::cpu {
namespace {

using std::uint16_t;
using std::uint8_t;

Format format_named(const std::string& name, DType dtype) {
  if (name == name_of(dtype)) return Format::kFull;
  if (dtype == DType::kFloat32) {
    if (name == "bfloat16") return Format::kBFloat16;
    if (name == "float16") return Format::kFloat16;
    if (name == "int8") return Format::kInt8;
  }
  fail(Fault::kValue, dtype, " weights cannot be packed as '", name, "'");
}

// Both round to nearest, ties to even.
uint16_t to_bfloat16(float x) {
  const auto bits = std::bit_cast<uint32_t>(x);
  return static_cast<uint16_t>(std::isnan(x) ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

uint16_t to_float16(float x) {
  const float size = std::fabs(x);
  if (std::isnan(x)) return 0x7e00;
  if (size >= 65520) fail(Fault::kValue, "weights must fit float16, up to 65504, got ", x);
  const auto bits = std::bit_cast<uint32_t>(size);
  const uint32_t magnitude = size < 0x1p-14f
                                 ? static_cast<uint32_t>(std::lrint(size * 0x1p24f))
                                 : (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  return static_cast<uint16_t>(magnitude | (std::signbit(x) ? 0x8000 : 0));
}

// Rewrites one float panel, [depth][width], as [depth / group][width][group].
template <class Narrow, class Convert>
void regroup(char* to, const float* from, int64_t depth, int64_t width, int group,
             Convert convert) {
  auto* out = reinterpret_cast<Narrow*>(to);
  for (int64_t first = 0; first < depth; first += group)
    for (int64_t n = 0; n < width; ++n)
      for (int64_t k = first; k < first + group; ++k)
        *out++ = convert(k < depth ? from[k * width + n] : 0.0f, n);
}

// `scales` heads a column of rows `stride` apart, whose others receive the sums of each block.
void narrow_panel(Format format, char* to, float* scales, int64_t stride, const float* from,
                  int64_t depth, int64_t width, int group) {
  if (format == Format::kBFloat16)
    return regroup<uint16_t>(to, from, depth, width, group,
                             [](float x, int64_t) { return to_bfloat16(x); });
  if (format == Format::kFloat16)
    return regroup<uint16_t>(to, from, depth, width, group,
                             [](float x, int64_t) { return to_float16(x); });
  std::fill_n(scales, width, 0.0f);
  for (int64_t k = 0; k < depth; ++k)
    for (int64_t n = 0; n < width; ++n) {
      const float x = from[k * width + n];
      if (!std::isfinite(x)) fail(Fault::kValue, "weights must be finite for int8, got ", x);
      scales[n] = std::max(scales[n], std::fabs(x) / 127);
    }
  const auto level = [&](float x, int64_t n) {
    return std::clamp(scales[n] > 0 ? std::lrint(x / scales[n]) : 0, -127L, 127L);
  };
  regroup<uint8_t>(to, from, depth, width, group,
                   [&](float x, int64_t n) { return static_cast<uint8_t>(128 + level(x, n)); });
  float* sums = scales;
  int64_t k = 0;
  do {
    std::fill_n(sums += stride, width, 0.0f);
    for (const int64_t end = k + block_depth(depth, k); k < end; ++k)
      for (int64_t n = 0; n < width; ++n)
        sums[n] += static_cast<float>(level(from[k * width + n], n));
  } while (k < depth);
}

}  // namespace

Packed::Packed(const Weights& weights, const std::string& format)
    : weights_{{}, weights.sizes, weights.dtype, weights.device},
      format_(format_named(format, weights.dtype)) {
  with_scalar(weights.dtype, weights.device, "weights", [&]<class T>(T) { pack<T>(weights); });
}

template <class T>
void Packed::pack(const Weights& weights) {
  const Kernels<T>& kernels = cpu::kernels<T>();
  const Packer<T> packer(kernels);
  const Sizes& sizes = weights.sizes;
  const int64_t width = kernels.panel(), gate_columns = packer.gate_columns(sizes.hidden);
  const int group = kernels.products[static_cast<int>(format_)].group;
  const auto panel_bytes = [&](int64_t depth) {
    return round_up(round_up(depth, group) * width * weight_bytes<T>(format_), kCacheLine);
  };
  const auto matrix_bytes = [&](int64_t depth, int64_t columns) {
    const int64_t scales =
        format_ == Format::kInt8 ? (depth / kDepthBlock + 2) * width * int64_t{sizeof(float)} : 0;
    return checked_product(ceil_div(columns, width), panel_bytes(depth) + scales);
  };
  const int64_t vector_bytes = gate_columns * int64_t{sizeof(T)};
  for (const CellWeights& cell : weights.cells)
    bytes_ += matrix_bytes(cell.w_ih.shape[1], gate_columns) +
              matrix_bytes(sizes.output(), gate_columns) +
              matrix_bytes(sizes.hidden, sizes.projection) +
              vector_bytes * (cell.peepholes ? 2 : 1);
  memory_ = Block::for_cache(bytes_);
  char* next = memory_.data();
  const auto take = [&](int64_t bytes) { return std::exchange(next, next + bytes); };

  // A panel at a time, through `staged` when it has to be narrowed.
  std::vector<T> staged;
  const auto pack_matrix = [&](const View& w, bool gates) {
    const int64_t depth = w.shape[1], rows = gates ? sizes.hidden : w.shape[0];
    const int64_t rows_per_panel = gates ? kernels.lanes : width;
    const int64_t panels = ceil_div(rows, rows_per_panel), stride = panel_bytes(depth);
    char* data = take(matrix_bytes(depth, panels * width));
    float* scales =
        format_ == Format::kInt8 ? reinterpret_cast<float*>(data + panels * stride) : nullptr;
    for (int64_t panel = 0; panel < panels; ++panel) {
      const Range some{panel * rows_per_panel, std::min((panel + 1) * rows_per_panel, rows)};
      char* to = data + panel * stride;
      if (format_ != Format::kFull) staged.assign(depth * width, 0);
      T* full = format_ == Format::kFull ? reinterpret_cast<T*>(to) : staged.data();
      gates ? packer.gates_transposed(full, w, some) : packer.transposed(full, w, some);
      if constexpr (std::is_same_v<T, float>)
        if (format_ != Format::kFull)
          narrow_panel(format_, to, scales ? scales + panel * width : nullptr, panels * width, full,
                       depth, width, group);
    }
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
