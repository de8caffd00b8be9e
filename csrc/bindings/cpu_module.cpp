// fused_lstm._cpu
#include <pybind11/numpy.h>

#include "bindings/gil.h"
#include "bindings/operations.h"
#include "bindings/xla_handler.h"
#include "cpu/backend.h"

namespace fl::bindings {
namespace {

// Runs Python's signal handlers from inside a long call, and throws what they raise.
void poll_signals() {
  const WithGil gil;
  if (PyErr_CheckSignals() != 0) throw py::error_already_set();
}

class CpuBackend {
 public:
  CpuBackend(Intake& intake, py::handle) : intake_(intake) {}

  static int64_t tape_width(const Sizes& sizes) { return cpu::tape_width(sizes); }

  Weights weights(py::handle given, std::vector<CellWeights>& storage) {
    if (!PyTuple_Check(given.ptr()) && py::isinstance<cpu::Packed>(given)) {
      packed_ = given.cast<const cpu::Packed*>();
      return packed_->weights();
    }
    const Weights weights = read_weights(intake_, given, storage);
    if (size_of(weights.dtype) == 2 && weights.device == Device{})
      fail(Fault::kType, "weights must be float32 or float64 on the CPU, got ", weights.dtype,
           "; pack() them for inference on float32 input");
    return weights;
  }

  void forward(const Forward& call) {
    const WithoutGil released;
    cpu::forward(call, packed_, poll_signals);
  }

  void backward(const Backward& call) {
    const WithoutGil released;
    cpu::backward(call, poll_signals);
  }

  void embed(const Embedding& call) {
    const WithoutGil released;
    cpu::embed(call);
  }

  void embed_backward(const Embedding& call, const SparseRows& dtable) {
    const WithoutGil released;
    cpu::embed_backward(call, dtable);
  }

  void add_rows(const RowUpdate& call) {
    const WithoutGil released;
    cpu::add_rows(call);
  }

 private:
  Intake& intake_;
  const cpu::Packed* packed_ = nullptr;
};

// Forward only: 16-bit weights, with float32 for everything else.
class WideningBackend {
 public:
  WideningBackend(Intake& intake, py::handle) : intake_(intake) {}

  static int64_t tape_width(const Sizes& sizes) { return cpu::tape_width(sizes); }

  Weights weights(py::handle given, std::vector<CellWeights>& storage) {
    Weights weights = read_weights(intake_, given, storage);
    weights.dtype = widened(weights.dtype);
    return weights;
  }

  void forward(const Forward& call) {
    const WithoutGil released;
    cpu::forward_widening(call, poll_signals);
  }

 private:
  Intake& intake_;
};

// XLA's own threads get no signals, and may still be running once Python has shut down.
void* xla_forward(const xla::CallFrame* frame) {
  return xla::forward(*frame, PyGILState_GetThisThreadState() ? poll_signals : nullptr);
}

void check_weights(py::handle weights, py::handle runtime) {
  named("Weights", [&] {
    Intake intake(runtime);
    std::vector<CellWeights> storage;
    read_weights(intake, weights, storage);
  });
}

// Notes the shape of each result instead of allocating it, for frameworks that trace.
struct ResultShapes : Allocator {
  View empty(const char* name, const Shape& shape, DType dtype) override {
    shapes[name] = py::tuple(py::cast(std::vector(shape.sizes, shape.sizes + shape.rank)));
    return {.name = name, .shape = shape, .dtype = dtype};
  }
  py::dict shapes;
};

py::dict check_forward(py::handle x, py::handle weights, py::handle state, py::handle options,
                       bool record) {
  return named("fused_lstm", [&] {
    const py::none none;
    Intake intake(none);
    Forward call;
    std::vector<CellWeights> storage;
    call.weights = CpuBackend(intake, none).weights(weights, storage);
    read_forward(intake, call, x, state, none, options, none, none, none);
    ResultShapes results;
    validate(call, record, cpu::tape_width, results);
    return results.shapes;
  });
}

std::unique_ptr<cpu::Packed> pack(py::handle given, const std::string& format) {
  return named("pack", [&] {
    Intake intake{py::none()};
    std::vector<CellWeights> storage;
    const Weights weights = read_weights(intake, given, storage);
    const WithoutGil released;
    return std::make_unique<cpu::Packed>(weights, format);
  });
}

// The masks themselves, for an adapter that has to apply them outside the kernels.
bool unit_dropped(double p, int64_t seed, int purpose, int64_t place, int64_t stream,
                  int64_t counter, int64_t unit) {
  const uint64_t family = mask_family(seed, Purpose(purpose), place);
  return is_dropped(Rate(p), mask_key(family, stream, counter), unit);
}

bool word_dropped(double p, int64_t seed, int scope, int64_t stream, int64_t step, int64_t word) {
  return WordMask(Rate(p), seed, Scope(scope)).drops(stream, step, word);
}

py::array_t<std::uint8_t> recycled(int64_t bytes) {
  return named("fused_lstm", [&] {
    auto block = std::make_unique<cpu::Block>(cpu::checked_product(bytes, 1));
    const auto* data = reinterpret_cast<std::uint8_t*>(block->data());
    const py::capsule owner(block.get(), [](void* held) { delete static_cast<cpu::Block*>(held); });
    static_cast<void>(block.release());
    return py::array_t<std::uint8_t>(bytes, data, owner);
  });
}

}  // namespace

PYBIND11_MODULE(_cpu, module) {
  module.def("recycled", recycled);
  module.def("release_memory", cpu::release_memory);
  module.attr("LEAST_RECYCLED") = cpu::kLeastRecycled;
  define_operations<CpuBackend>(module);
  define_forward<WideningBackend>(module, "forward_widening");
  module.attr("xla_forward") = py::capsule(reinterpret_cast<void*>(xla_forward));
  module.def("check_weights", check_weights);
  module.def("check_forward", check_forward);
  py::class_<cpu::Packed>(module, "Packed")
      .def(py::init(&pack))
      .def_property_readonly("nbytes", &cpu::Packed::bytes);
  module.def("unit_is_dropped", py::vectorize(unit_dropped));
  module.def("word_is_dropped", py::vectorize(word_dropped));
  module.def("instruction_sets", cpu::instruction_sets);
  module.def("instruction_set", cpu::instruction_set);
  module.def("use_instruction_set", [](const std::string& name) {
    named("FUSED_LSTM_ISA", [&] { cpu::use_instruction_set(name); });
  });
  module.def("max_threads", cpu::max_threads);
  module.def("force_plan", cpu::force_plan, py::arg("threads") = 0, py::arg("unit_slices") = 0,
             py::arg("chunk_tokens") = 0, py::arg("pack") = -1, py::arg("wavefront") = -1,
             py::arg("winograd") = -1, py::arg("runs") = -1);
}

}  // namespace fl::bindings
