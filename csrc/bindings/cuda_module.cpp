// fused_lstm._cuda
#include "bindings/gil.h"
#include "bindings/operations.h"
#include "cuda/backend.h"
#include "cuda/products.h"

namespace fl::bindings {
namespace {

using namespace pybind11::literals;

// A private copy of some weights. The kernels lay weights out as they go, so it has no layout of
// its own.
struct Packed {
  py::object arrays;
  bool tf32;
  int64_t nbytes;
};

class CudaBackend final : cuda::Caller {
 public:
  CudaBackend(Intake& intake, py::handle runtime) : intake_(intake), runtime_(runtime) {}

  static int64_t tape_width(const Sizes& sizes) { return cuda::tape_width(sizes); }

  Weights weights(py::handle given, std::vector<CellWeights>& storage) {
    if (PyTuple_Check(given.ptr())) return read_weights(intake_, given, storage);
    if (!py::isinstance<Packed>(given))
      fail(Fault::kValue, "weights must be on the GPU like x, but were packed on the CPU");
    packed_ = given.cast<const Packed*>();
    Weights weights = read_weights(intake_, packed_->arrays, packed_cells_);
    weights.cells = {};  // Which tells validation that they have no gradient.
    return weights;
  }

  void forward(Forward call) {
    if (packed_) {
      call.weights.cells = packed_cells_;
      call.tf32 |= packed_->tf32;
    }
    on(call.weights.device, [&](cuda::Context& context) { cuda::forward(context, call); });
  }

  void backward(const Backward& call) {
    on(call.weights.device, [&](cuda::Context& context) { cuda::backward(context, call); });
  }

  void embed(const Embedding& call) {
    on(call.x.device, [&](cuda::Context& context) { cuda::embed(context, call); });
  }

  void embed_backward(const Embedding& call, const SparseRows& dtable) {
    on(call.x.device, [&](cuda::Context& context) { cuda::embed_backward(context, call, dtable); });
  }

  void add_rows(const RowUpdate& call) {
    on(call.table.device, [&](cuda::Context& context) { cuda::add_rows(context, call); });
  }

  // Runs `work` without the GIL, on the runtime's current stream.
  template <class Work>
  void on(Device device, Work work) {
    if (device != runtime_device())
      fail(Fault::kValue, "the arrays must be on ", runtime_device(), ", got ", device);
    const auto stream =
        reinterpret_cast<cudaStream_t>(attribute_of(runtime_, "stream").cast<uintptr_t>());
    const bool foreign = attribute_of(runtime_, "foreign").cast<bool>();
    checks_indices_ = attribute_of(runtime_, "checks_indices").cast<bool>();
    const WithoutGil released;
    cuda::Context context(device, stream, *this);
    work(context);
    // Another library may reuse or read its arrays on its own stream as soon as the call returns.
    if (foreign && !context.capturing()) context.wait();
  }

  Device runtime_device() const { return {attribute_of(runtime_, "ordinal").cast<int>()}; }

 private:
  void* allocate(int64_t bytes) override {
    const WithGil gil;
    return intake_.empty("scratch memory", {bytes}, DType::kUInt8).data;
  }

  bool checks_indices() override { return checks_indices_; }

  void warn(const std::string& message) override {
    const WithGil gil;
    if (PyErr_WarnFormat(PyExc_RuntimeWarning, 1, "fused_lstm: %s", message.c_str()) != 0)
      throw py::error_already_set();
  }

  Intake& intake_;
  py::handle runtime_;
  bool checks_indices_ = true;
  const Packed* packed_ = nullptr;
  std::vector<CellWeights> packed_cells_;
};

DType float_named(const std::string& name) {
  for (DType dtype : {DType::kFloat32, DType::kFloat64, DType::kFloat16, DType::kBFloat16})
    if (name == name_of(dtype)) return dtype;
  fail(Fault::kType, "dtype must be a floating-point type, got ", name);
}

py::dict plan(py::handle runtime, int64_t steps, int64_t batch, int64_t input, int64_t hidden,
              int64_t directions, const std::string& dtype, bool tf32, bool backward, bool settle) {
  return named("plan", [&] {
    const cuda::Problem problem{{input, hidden, 0, 1, directions},
                                steps,
                                batch,
                                float_named(dtype),
                                tf32,
                                backward ? cuda::Pass::kBackward : cuda::Pass::kForward};
    Intake intake(runtime);
    CudaBackend backend(intake, runtime);
    cuda::Plan plan;
    backend.on(backend.runtime_device(), [&](cuda::Context& context) {
      plan = settle ? cuda::settle_plan(context, problem) : cuda::best_plan(context, problem);
    });
    py::dict result("tier"_a = cuda::name_of(plan.tier), "microseconds"_a = plan.microseconds);
    if (plan.persistent())
      result.attr("update")("units"_a = cuda::kTilings[plan.tiling].units,
                            "reach"_a = cuda::kTilings[plan.tiling].reach,
                            "blocks"_a = plan.team.blocks, "rows"_a = plan.team.rows,
                            "teams"_a = plan.teams(), "teams_per_launch"_a = plan.teams_per_launch,
                            "shared_bytes"_a = plan.layout().shared_bytes());
    return result;
  });
}

}  // namespace

PYBIND11_MODULE(_cuda, module) {
  define_operations<CudaBackend>(module);
  py::class_<Packed>(module, "Packed", py::module_local())
      .def(py::init<py::object, bool, int64_t>())
      .def_readonly("nbytes", &Packed::nbytes);
  module.attr("build") = FL_CUDA_BUILD;
  module.def("load_cublas", [](const std::string& path) {
    named("fused_lstm", [&] { cuda::load_cublas(path); });
  });
  module.def("force_tier", [](const std::optional<std::string>& name) {
    return named("FUSED_LSTM_CUDA_TIER", [&] {
      const auto before =
          cuda::force_tier(name ? std::optional(cuda::tier_named(*name)) : std::nullopt);
      return before ? cuda::name_of(*before) : nullptr;
    });
  });
  module.def("plan", plan, "runtime"_a, "steps"_a, "batch"_a, "input"_a, "hidden"_a,
             "directions"_a = 1, "dtype"_a = "float32", "tf32"_a = false, "backward"_a = false,
             "settle"_a = true);
}

}  // namespace fl::bindings
