// Forward as a custom call, which XLA makes without entering Python.
#pragma once

#include "bindings/xla_abi.h"
#include "cpu/backend.h"

namespace fl::xla {

// fused_lstm/jax/_call.py lists the operands, results and attributes, which are read by position.
// Returns null, or an error that XLA then owns.
void* forward(const CallFrame& frame, cpu::Poll poll);

}  // namespace fl::xla
