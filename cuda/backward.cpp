#include "cuda/biases.h"
#include "cuda/input.h"
#include "cuda/persistent/persistent.h"
#include "cuda/steps.h"
#include "cuda/table_gradient.h"
#include "cuda/walk.h"

namespace fl::cuda {
namespace {

// Scratch memory that serves every layer in turn.
struct Storage {
  Storage(Context& context, const Backward& call) {
    const Sizes& sizes = call.weights.sizes;
    const DType dtype = call.weights.dtype;
    const int64_t tokens = call.steps * call.batch, gates = kGates * sizes.hidden;
    for (int d = 0; d < sizes.directions; ++d) dgates[d] = context.allocate(tokens * gates, dtype);
    if (!call.dweights.empty() && call.dweights[0].b_ih)
      dbiases = context.allocate(sizes.directions * call.batch * gates, widened(dtype));
    if (sizes.layers > 1)
      between = Matrix::allocate(context, tokens, sizes.width(), dtype).sequence(call.batch);
    dx = call.dtable
             ? Matrix::allocate(context, tokens, call.step_features(), dtype).sequence(call.batch)
             : Array(call.dx);
  }

  void* dgates[2] = {};
  void* dbiases = nullptr;
  Array between;  // A layer's dy, and once its steps have read that, its dx.
  Array dx;       // The first layer's.
};

BackwardLayer layer_of(const Backward& call, int64_t index, Marks marks, const Tape& tape,
                       const Storage& storage) {
  BackwardLayer layer(call, index, marks);
  for (int d = 0; d < layer.directions; ++d) {
    layer.records[d] = tape.record(index, d);
    layer.dcells[d] = cells_of(call.dcells, layer, d);
    layer.dgates[d] = storage.dgates[d];
  }
  layer.dbiases = storage.dbiases;
  layer.dh_final = state_of(call.dfinal.h, layer);
  layer.dc_final = state_of(call.dfinal.c, layer);
  layer.dh_initial = state_of(call.dinitial.h, layer);
  layer.dc_initial = state_of(call.dinitial.c, layer);
  const bool top = index + 1 == call.weights.sizes.layers;
  layer.dy = top ? output_of(call.dy, call.output) : storage.between;
  layer.last_only = top && call.output == Output::kLast;
  return layer;
}

}  // namespace

void run(Context& context, const Backward& call, const Plan& plan) {
  // Forward has refused bad indices, or has left NaN on the tape for their rows.
  const Marking marking(context, call.timeline(), call.tokens, INT64_MAX);
  write_marks(context, marking);

  const Tape tape(call, call.tape);
  const Storage storage(context, call);
  Products products(context, call.tf32);
  std::optional<InputStage> stage;  // Only the weights' gradient reads the input.
  if (!call.dweights.empty())
    stage.emplace(context, call, /*zero_padding=*/call.lengths || call.mask);
  InputGradient input_gradient(context, products, call);
  const auto run_with = [&](auto steps) {
    for (int64_t index = call.weights.sizes.layers - 1; index >= 0; --index) {
      const BackwardLayer layer = layer_of(call, index, marking.marks, tape, storage);
      const Input input(call, layer, index ? tape.output(index - 1) : nullptr);
      steps.run(layer);
      if (stage) {
        const auto dweights = weights_of(call.dweights, layer);
        for (int d = 0; d < layer.directions; ++d) {
          const Factor dgates = transposed(layer.dgates_of(d));
          products.assign(dweights[d].w_ih, dgates, stage->matrix(layer, input, d));
          products.assign(dweights[d].w_hh, dgates,
                          layer.matrix(layer.records[d].h_before, layer.output, layer.dtype));
        }
        write_bias_gradients(context, layer, dweights);
      }
      input_gradient.write(layer, input, index ? storage.between : storage.dx,
                           index ? Array() : Array(call.dstatic));
    }
  };
  plan.persistent() ? run_with(PersistentSteps(context, plan, call))
                    : run_with(BackwardSteps(context, products, call));

  if (call.dtable)
    write_table_gradient(context, call.tokens, marking.timeline, call.dropout.step_offset,
                         storage.dx, call.dtable);
}

}  // namespace fl::cuda
