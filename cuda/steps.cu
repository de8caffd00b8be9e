#include "cuda/steps.h"
#include "cuda/unit.h"

namespace fl::cuda {
namespace {

// A projection's product comes between the two sides of a step, so each then has its own launch.
enum Sides { kCellSide = 1, kOutputSide = 2, kBothSides = 3 };

template <class AnyLayer, class Scratch>
struct Step {
  AnyLayer layer;
  Scratch scratch;
  int step;  // -1 is the state before the first step.
  Sides sides;
};

using ForwardStep = Step<ForwardLayer, ForwardSteps::Scratch>;
using BackwardStep = Step<BackwardLayer, BackwardSteps::Scratch>;

FL_INLINE int units_of(const Layer& layer, Sides sides) {
  return sides == kCellSide ? layer.hidden : layer.output;
}

FL_INLINE int64_t threads_of(const Layer& layer, Sides sides) {
  return int64_t{layer.directions} * layer.batch * units_of(layer, sides);
}

template <class Element>
FL_DEVICE Element& element(const Matrix& matrix, int64_t index) {
  return static_cast<Element*>(matrix.data)[index];
}

template <class T>
FL_KERNEL void forward_step_kernel(FL_PARAMETER(ForwardStep) p) {
  using Number = Real<T>;
  const bool begins = p.step < 0, ends = p.step == p.layer.steps - 1;
  each_by_thread(threads_of(p.layer, p.sides), [&](int64_t i) {
    const ForwardUnit<T> unit(p.layer, place_of(i, p.layer, units_of(p.layer, p.sides)));
    const int t = unit.time_of(p.step);
    Number fresh = 0;
    if (p.sides & kCellSide) {
      Number c = begins ? unit.begin_c() : element<Number>(p.scratch.c, i);
      if (!begins) {
        const auto [product, mark] = unit.fetch(t);
        const auto step = unit.advance_c(t, mark, product + unit.biases(), c);
        unit.write(t, step);
        fresh = step.fresh;
      }
      element<Number>(p.scratch.c, i) = c;
      if (p.sides == kCellSide) element<T>(p.scratch.unprojected, i) = narrow<T>(fresh);
      if (ends) unit.end_c(c);
    }
    if (p.sides & kOutputSide) {
      const Number scale = unit.recurrent_scale();
      Number h = begins ? unit.begin_h() : element<Number>(p.scratch.h, i);
      if (!begins) {
        if (p.sides == kOutputSide) fresh = element<Number>(p.scratch.projected, i);
        const Mark mark = unit.mark(t);
        unit.write(t, mark, unit.advance_h(t, mark, fresh, scale, h));
      }
      element<Number>(p.scratch.h, i) = h;
      element<T>(p.scratch.operand, i) = unit.operand(h, scale);
      if (ends) unit.end_h(h);
    }
  });
}

template <class T>
FL_KERNEL void backward_step_kernel(FL_PARAMETER(BackwardStep) p) {
  using Number = Real<T>;
  using Unit = BackwardUnit<T>;
  const bool begins = p.step == p.layer.steps - 1, ends = p.step < 0;
  const int units = units_of(p.layer, p.sides);
  each_by_thread(threads_of(p.layer, p.sides), [&](int64_t i) {
    const Place at = place_of(i, p.layer, units);
    const Unit unit(p.layer, at);
    const int t = unit.time_of(p.step);
    const int64_t in_sequence =
        (at.direction * p.layer.tokens() + p.layer.token(t, at.row)) * units + at.unit;
    Number dfresh = 0;
    if (p.sides & kOutputSide) {
      auto& saved = static_cast<typename Unit::OutputCarry*>(p.scratch.output_carries)[i];
      auto carry = begins ? unit.begin_h() : saved;
      if (!begins)
        carry.dh += masked(element<Number>(p.scratch.drecurrent, i), unit.recurrent_scale());
      if (ends) {
        unit.end_h(carry);
      } else {
        dfresh = unit.retreat_h(t, unit.mark(t), unit.fetch_dy(t), carry);
        if (p.sides == kOutputSide)
          element<T>(p.scratch.dprojected, in_sequence) = narrow<T>(dfresh);
        saved = carry;
      }
    }
    if (p.sides & kCellSide) {
      auto& saved = static_cast<typename Unit::CellCarry*>(p.scratch.cell_carries)[i];
      auto carry = begins ? unit.begin_c() : saved;
      if (ends) return unit.end_c(carry);
      const Mark mark = unit.mark(t);
      const auto fetched = unit.fetch(t);
      if (p.sides == kCellSide) {
        dfresh = element<Number>(p.scratch.dunprojected, i);
        element<T>(p.scratch.unprojected, in_sequence) =
            narrow<T>(mark.active() ? Unit::Equations::output(fetched.gates, fetched.c_before) : 0);
      }
      unit.retreat_c(t, mark, fetched, dfresh, carry);
      saved = carry;
    }
  });
}

// A direction's half of a scratch matrix.
Matrix part(const Matrix& matrix, const Layer& layer, int direction) {
  const int64_t rows = matrix.rows / layer.directions;
  return matrix.slice(direction * rows, rows);
}

// The rows that a direction works on at a step, of a matrix with a row for every token.
Matrix rows_at(const Matrix& matrix, const Layer& layer, int step, int direction) {
  return matrix.slice(layer.token(layer.time_of(step, direction), 0), layer.batch);
}

}  // namespace

ForwardSteps::ForwardSteps(Context& context, Products& products, const Lstm& call)
    : context_(context),
      products_(products),
      w_hh_(matrices_of(context, call.weights, &CellWeights::w_hh)),
      w_hr_(matrices_of(context, call.weights, &CellWeights::w_hr)) {
  const Sizes& sizes = call.weights.sizes;
  const DType dtype = call.weights.dtype, wide = widened(dtype);
  const int64_t rows = sizes.directions * call.batch;
  scratch_.c = Matrix::allocate(context, rows, sizes.hidden, wide);
  scratch_.h = Matrix::allocate(context, rows, sizes.output(), wide);
  scratch_.operand = Matrix::allocate(context, rows, sizes.output(), dtype);
  if (!sizes.projection) return;
  scratch_.unprojected = Matrix::allocate(context, rows, sizes.hidden, dtype);
  scratch_.projected = Matrix::allocate(context, rows, sizes.projection, wide);
}

void ForwardSteps::run(const ForwardLayer& layer) {
  const bool projects = !w_hr_.empty();
  const auto kernel = with_type(layer.dtype, []<class T>(T) { return forward_step_kernel<T>; });
  for (int step = -1; step < layer.steps; ++step) {
    const auto launch = [&](Sides sides) {
      context_.launch(kernel, context_.covering(threads_of(layer, sides)),
                      ForwardStep{layer, scratch_, step, sides});
    };
    for (int d = 0; d < layer.directions && step >= 0; ++d)
      products_.add(rows_at(layer.gates_of(d), layer, step, d), part(scratch_.operand, layer, d),
                    transposed(w_hh_[layer.cell(d)]));
    launch(projects ? kCellSide : kBothSides);
    if (!projects) continue;
    for (int d = 0; d < layer.directions && step >= 0; ++d)
      products_.assign(part(scratch_.projected, layer, d), part(scratch_.unprojected, layer, d),
                       transposed(w_hr_[layer.cell(d)]));
    launch(kOutputSide);
  }
}

BackwardSteps::BackwardSteps(Context& context, Products& products, const Backward& call)
    : context_(context),
      products_(products),
      w_hh_(matrices_of(context, call.weights, &CellWeights::w_hh)),
      w_hr_(matrices_of(context, call.weights, &CellWeights::w_hr)),
      dweights_(call.dweights) {
  const Sizes& sizes = call.weights.sizes;
  const DType dtype = call.weights.dtype, wide = widened(dtype);
  const int64_t rows = sizes.directions * call.batch;
  with_type(dtype, [&]<class T>(T) {
    using Unit = BackwardUnit<T>;
    scratch_.output_carries = context.allocate<typename Unit::OutputCarry>(rows * sizes.output());
    scratch_.cell_carries = context.allocate<typename Unit::CellCarry>(rows * sizes.hidden);
  });
  scratch_.drecurrent = Matrix::allocate(context, rows, sizes.output(), wide);
  if (!sizes.projection) return;
  scratch_.dunprojected = Matrix::allocate(context, rows, sizes.hidden, wide);
  scratch_.dprojected = Matrix::allocate(context, rows * call.steps, sizes.projection, dtype);
  scratch_.unprojected = Matrix::allocate(context, rows * call.steps, sizes.hidden, dtype);
}

void BackwardSteps::run(const BackwardLayer& layer) {
  const bool projects = !w_hr_.empty();
  const auto kernel = with_type(layer.dtype, []<class T>(T) { return backward_step_kernel<T>; });
  for (int step = layer.steps - 1; step >= -1; --step) {
    const auto launch = [&](Sides sides) {
      context_.launch(kernel, context_.covering(threads_of(layer, sides)),
                      BackwardStep{layer, scratch_, step, sides});
    };
    if (projects) {
      launch(kOutputSide);
      for (int d = 0; d < layer.directions && step >= 0; ++d)
        products_.assign(part(scratch_.dunprojected, layer, d),
                         rows_at(part(scratch_.dprojected, layer, d), layer, step, d),
                         w_hr_[layer.cell(d)]);
    }
    launch(projects ? kCellSide : kBothSides);
    for (int d = 0; d < layer.directions && step >= 0; ++d)
      products_.assign(part(scratch_.drecurrent, layer, d),
                       rows_at(layer.dgates_of(d), layer, step, d), w_hh_[layer.cell(d)]);
  }
  if (!projects || dweights_.empty()) return;
  for (int d = 0; d < layer.directions; ++d)
    products_.assign(dweights_[layer.cell(d)].w_hr, transposed(part(scratch_.dprojected, layer, d)),
                     part(scratch_.unprojected, layer, d));
}

}  // namespace fl::cuda
