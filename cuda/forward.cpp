#include "core/indices.h"
#include "cuda/persistent/persistent.h"
#include "cuda/single_step.h"
#include "cuda/steps.h"
#include "cuda/walk.h"

namespace fl::cuda {
namespace {

// Where each layer puts its gates and its output: on the tape, or in scratch memory that all share.
class Storage {
 public:
  Storage(Context& context, const Forward& call) : call_(call), tape_(call, call.tape) {
    if (call.tape) return;
    const Sizes& sizes = call.weights.sizes;
    const int64_t tokens = call.steps * call.batch;
    for (int d = 0; d < sizes.directions; ++d)
      gates_[d] = context.allocate(tokens * kGates * sizes.hidden, widened(call.weights.dtype));
    for (int i = 0; i < std::min<int64_t>(sizes.layers - 1, 2); ++i)
      outputs_[i] = context.allocate(tokens * sizes.width(), call.weights.dtype);
  }

  Record record(int64_t layer, int direction) const {
    return call_.tape ? tape_.record(layer, direction) : Record{gates_[direction]};
  }

  void* output(int64_t layer) const {
    return layer < 0 ? nullptr : call_.tape ? tape_.output(layer) : outputs_[layer % 2];
  }

 private:
  const Forward& call_;
  Tape tape_;
  void *gates_[2] = {}, *outputs_[2] = {};
};

ForwardLayer layer_of(const Forward& call, int64_t index, Marks marks, const Storage& storage) {
  const Sizes& sizes = call.weights.sizes;
  ForwardLayer layer(call, index, marks);
  layer.variant = call.variant;
  for (int d = 0; d < layer.directions; ++d) {
    const CellWeights& weights = call.weights.cells[layer.cell(d)];
    layer.records[d] = storage.record(index, d);
    layer.b_ih[d] = Array(weights.b_ih);
    layer.b_hh[d] = Array(weights.b_hh);
    layer.peepholes[d] = Array(weights.peepholes);
    layer.cells[d] = cells_of(call.cells, layer, d);
  }
  layer.h_initial = state_of(call.initial.h, layer);
  layer.c_initial = state_of(call.initial.c, layer);
  layer.h_final = state_of(call.final.h, layer);
  layer.c_final = state_of(call.final.c, layer);
  if (index + 1 < sizes.layers) {
    layer.y = layer.matrix(storage.output(index), sizes.width(), layer.dtype).sequence(layer.batch);
  } else {
    layer.y = output_of(call.y, call.output);
    layer.last_only = call.output == Output::kLast;
  }
  return layer;
}

}  // namespace

void run(Context& context, const Forward& call, const Plan& plan) {
  const Marking marking(context, call.timeline(), call.tokens, slot_limit(call));
  const bool checked = marking.has_indices() && checks_indices(context);
  const bool marks_in_kernel = plan.tier == Tier::kSingleStep && !checked;
  if (!marks_in_kernel) write_marks(context, marking);
  if (checked) refuse_bad_rows(context, marking);

  // Each layer moves its state on as it ends. So all memory is taken before the first starts, and
  // running out of it leaves the state whole.
  const Storage storage(context, call);
  const auto each_layer = [&](auto body) {
    for (int64_t index = 0; index < call.weights.sizes.layers; ++index) {
      const ForwardLayer layer = layer_of(call, index, marking.marks, storage);
      body(layer, Input(call, layer, storage.output(index - 1)));
    }
  };

  if (plan.tier == Tier::kSingleStep) {
    SingleStep step(context, plan.single_step, call);
    return each_layer([&](const ForwardLayer& layer, const Input& input) {
      step.run(layer, input, marks_in_kernel && layer.index == 0 ? marking : Marking());
    });
  }

  Products products(context, call.tf32);
  InputStage stage(context, call, /*zero_padding=*/false);
  const std::vector<Matrix> w_ih = matrices_of(context, call.weights, &CellWeights::w_ih);
  const auto run_with = [&](auto steps) {
    each_layer([&](const ForwardLayer& layer, const Input& input) {
      for (int d = 0; d < layer.directions; ++d)
        products.assign(layer.gates_of(d), stage.matrix(layer, input, d),
                        transposed(w_ih[layer.cell(d)]));
      steps.run(layer);
    });
  };
  plan.persistent() ? run_with(PersistentSteps(context, plan, call))
                    : run_with(ForwardSteps(context, products, call));
}

}  // namespace fl::cuda
