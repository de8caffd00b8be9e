#define FL_WITH_GRID_BARRIER

#include "cuda/single_step.h"

#include "cuda/input_row.h"
#include "cuda/mark_rows.h"
#include "cuda/unit.h"

namespace fl::cuda {
namespace {

constexpr int kRows = kSingleStepRows;
static_assert(kRows <= kWarps, "each row is staged by its own warp");

struct Step {
  ForwardLayer layer;
  Input input;
  Marking marking;
  void* unprojected;  // T [directions, batch, hidden], or null without a projection.
  Array w_ih[2], w_hh[2], w_hr[2];
};

template <class Number>
FL_DEVICE Number warp_sum(Number x) {
  FL_UNROLL()
  for (int lanes = kWarpSize / 2; lanes > 0; lanes /= 2) x += shuffle_xor(x, lanes);
  return x;
}

// Adds this lane's share of a unit's four rows of `weights`, times each of `rows` operands.
template <class T>
FL_DEVICE void accumulate(Real<T> (&sums)[kRows][kGates], const Array& weights, int unit,
                          int hidden, int depth, const T* operands, int stride, int rows) {
  FL_UNROLL(4)
  for (int k = lane_index(); k < depth; k += kWarpSize) {
    Real<T> w[kGates];
    FL_UNROLL()
    for (int gate = 0; gate < kGates; ++gate)
      w[gate] = widen(weights.at<T>(gate * hidden + unit, k));
    FL_UNROLL()
    for (int row = 0; row < kRows; ++row) {
      const Real<T> x = row < rows ? widen(operands[row * stride + k]) : 0;
      FL_UNROLL()
      for (int gate = 0; gate < kGates; ++gate) sums[row][gate] += w[gate] * x;
    }
  }
}

// Every block stages [x, h] of some rows in shared memory, and each warp multiplies whole units.
template <class T>
FL_DEVICE void multiply_rows(const Step& p, int direction, int first_row, int rows) {
  const ForwardLayer& layer = p.layer;
  const int hidden = layer.hidden, output = layer.output;
  const int features = p.input.features, stride = features + output;
  T* const operands = reinterpret_cast<T*>(shared_memory());
  if (const int row = warp_index(); row < rows)
    gather_input(layer, p.input, direction, 0, first_row + row, operands + row * stride);
  for (int i = thread_index(); i < rows * output; i += kThreads) {
    const int row = i / output, column = i % output;
    const ForwardUnit<T> unit(layer, {direction, first_row + row, column});
    operands[row * stride + features + column] =
        unit.operand(unit.initial_h(), unit.recurrent_scale());
  }
  sync_block();

  auto* const gates = static_cast<Real<T>*>(layer.records[direction].gates);
  each_by_warp(hidden, [&](int64_t unit) {
    Real<T> sums[kRows][kGates] = {};
    accumulate(sums, p.w_ih[direction], unit, hidden, features, operands, stride, rows);
    accumulate(sums, p.w_hh[direction], unit, hidden, output, operands + features, stride, rows);
    FL_UNROLL()
    for (int row = 0; row < kRows; ++row) {
      if (row >= rows) break;
      FL_UNROLL()
      for (int gate = 0; gate < kGates; ++gate) {
        const Real<T> sum = warp_sum(sums[row][gate]);
        if (lane_index() == 0)
          gates[(int64_t{first_row + row} * kGates + gate) * hidden + unit] = sum;
      }
    }
  });
  sync_block();
}

template <class T>
FL_DEVICE void advance_output(const ForwardUnit<T>& unit, Real<T> fresh) {
  const Mark mark = unit.mark(0);
  Real<T> h = unit.begin_h();
  unit.write(0, mark, unit.advance_h(0, mark, fresh, unit.recurrent_scale(), h));
  unit.end_h(h);
}

template <class T>
FL_RESIDENT_KERNEL void single_step_kernel(FL_PARAMETER(Step) p) {
  const ForwardLayer& layer = p.layer;
  if (p.marking.marks.data) {
    mark_rows(p.marking);
    sync_grid();
  }
  for (int direction = 0; direction < layer.directions; ++direction)
    for (int row = 0; row < layer.batch; row += kRows)
      multiply_rows<T>(p, direction, row, layer.batch - row < kRows ? layer.batch - row : kRows);
  sync_grid();

  const int64_t sequences = int64_t{layer.directions} * layer.batch;
  T* const unprojected = static_cast<T*>(p.unprojected);
  each_by_thread(sequences * layer.hidden, [&](int64_t i) {
    const ForwardUnit<T> unit(layer, place_of(i, layer, layer.hidden));
    const auto [product, mark] = unit.fetch(0);
    Real<T> c = unit.begin_c();
    const auto cell = unit.advance_c(0, mark, product + unit.biases(), c);
    unit.write(0, cell);
    unit.end_c(c);
    if (!unprojected) return advance_output(unit, cell.fresh);
    unprojected[i] = narrow<T>(cell.fresh);
  });
  if (!unprojected) return;
  sync_grid();

  each_by_warp(sequences * layer.output, [&](int64_t i) {
    const Place at = place_of(i, layer, layer.output);
    const T* const row = unprojected + i / layer.output * layer.hidden;
    Real<T> sum = 0;
    FL_UNROLL(8)
    for (int k = lane_index(); k < layer.hidden; k += kWarpSize)
      sum += widen(p.w_hr[at.direction].at<T>(at.unit, k)) * widen(row[k]);
    sum = warp_sum(sum);
    if (lane_index() == 0) advance_output(ForwardUnit<T>(layer, at), sum);
  });
}

auto kernel_for(DType dtype) {
  return with_type(dtype, []<class T>(T) { return single_step_kernel<T>; });
}

}  // namespace

Grid single_step_grid(Context& context, const Sizes& sizes, DType dtype, int64_t batch) {
  const int64_t depth = widest_input(sizes) + sizes.output();
  const int64_t bytes = std::min<int64_t>(batch, kRows) * depth * size_of(dtype);
  if (bytes > context.card().shared_bytes) return {};
  Grid grid{.shared_bytes = static_cast<int>(bytes), .cooperative = true};
  const int resident =
      context.resident_blocks(reinterpret_cast<const void*>(kernel_for(dtype)), grid);
  grid.blocks = std::min<int64_t>(ceil_div(sizes.hidden, kWarps), resident);
  return grid;
}

SingleStep::SingleStep(Context& context, const Grid& grid, const Lstm& call)
    : context_(context), grid_(grid), cells_(call.weights.cells) {
  const Sizes& sizes = call.weights.sizes;
  if (sizes.projection)
    unprojected_ =
        context.allocate(sizes.directions * call.batch * sizes.hidden, call.weights.dtype);
}

void SingleStep::run(const ForwardLayer& layer, const Input& input, const Marking& marking) {
  const auto weights = weights_of(cells_, layer);
  Step step{layer, input, marking, unprojected_};
  for (int d = 0; d < layer.directions; ++d) {
    step.w_ih[d] = Array(weights[d].w_ih);
    step.w_hh[d] = Array(weights[d].w_hh);
    step.w_hr[d] = Array(weights[d].w_hr);
  }
  context_.launch(kernel_for(layer.dtype), grid_, step);
}

}  // namespace fl::cuda
