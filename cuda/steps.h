// The tier that serves every shape and option: a cuBLAS product and one cell kernel for each step.
#pragma once

#include "cuda/layer.h"
#include "cuda/products.h"

namespace fl::cuda {

// Each takes all its scratch memory when it is made, and then serves every layer of a call in turn.

class ForwardSteps {
 public:
  ForwardSteps(Context& context, Products& products, const Lstm& call);

  // The layer's records must hold the product of its input.
  void run(const ForwardLayer& layer);

  // All are [directions * batch, units]. The last two are for a projection.
  struct Scratch {
    Matrix c, h, operand, unprojected, projected;
  };

 private:
  Context& context_;
  Products& products_;
  std::vector<Matrix> w_hh_, w_hr_;
  Scratch scratch_;
};

class BackwardSteps {
 public:
  BackwardSteps(Context& context, Products& products, const Backward& call);

  // Writes the gradients of the layer's gates and initial state, and that of its projection if
  // the call wants it.
  void run(const BackwardLayer& layer);

  struct Scratch {
    void *output_carries, *cell_carries;
    Matrix drecurrent, dunprojected;  // [directions * batch, units]
    Matrix dprojected, unprojected;   // [directions * steps * batch, units]
  };

 private:
  Context& context_;
  Products& products_;
  std::vector<Matrix> w_hh_, w_hr_;
  std::span<const CellWeights> dweights_;
  Scratch scratch_{};
};

}  // namespace fl::cuda
