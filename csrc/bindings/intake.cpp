#include "bindings/intake.h"

#include <pybind11/numpy.h>

#include <cstring>
#include <optional>
#include <string>

#include "bindings/dlpack.h"
#include "bindings/gil.h"
#include "core/error.h"

namespace fl::bindings {
namespace {

using namespace pybind11::literals;

// Small NumPy results are made directly. Large ones are worth asking the runtime, which recycles.
constexpr int64_t kLeastThroughPython = 256 << 10;

std::optional<DType> dtype_of(dlpack::TypeCode code, int64_t bits) {
  if (code == dlpack::kFloat && bits == 32) return DType::kFloat32;
  if (code == dlpack::kFloat && bits == 64) return DType::kFloat64;
  if (code == dlpack::kFloat && bits == 16) return DType::kFloat16;
  if (code == dlpack::kBFloat && bits == 16) return DType::kBFloat16;
  if (code == dlpack::kInt && bits == 32) return DType::kInt32;
  if (code == dlpack::kInt && bits == 64) return DType::kInt64;
  if (code == dlpack::kInt && bits == 8) return DType::kInt8;
  if (code == dlpack::kUInt && bits == 8) return DType::kUInt8;
  if (code == dlpack::kBool && bits == 8) return DType::kBool;
  return std::nullopt;
}

std::optional<DType> dtype_of(const py::dtype& dtype) {
  if (dtype.byteorder() == '>') return std::nullopt;
  const int64_t bits = 8 * dtype.itemsize();
  switch (dtype.kind()) {
    case 'f':
      return dtype_of(dlpack::kFloat, bits);
    case 'i':
      return dtype_of(dlpack::kInt, bits);
    case 'u':
      return dtype_of(dlpack::kUInt, bits);
    case 'b':
      return DType::kBool;
    default:
      if (py::str(py::handle(dtype)).cast<std::string>() == "bfloat16") return DType::kBFloat16;
      return std::nullopt;
  }
}

View start_view(const char* name, void* data, int64_t rank, DType dtype, bool writable) {
  if (rank > kMaxRank) fail(Fault::kValue, name, " has too many axes: ", rank);
  View view{.name = name, .data = data, .dtype = dtype, .writable = writable};
  view.shape.rank = static_cast<int>(rank);
  return view;
}

// `offsets` is the bitwise or of the array's address and its strides in bytes.
void expect_aligned(const View& view, uintptr_t offsets) {
  if ((offsets & (size_of(view.dtype) - 1)) != 0 && view.count() > 0)
    fail(Fault::kValue, view.name, " must be aligned to its ", size_of(view.dtype),
         "-byte elements; pass a copy");
}

View from_numpy(const py::array& array, const char* name) {
  const std::optional<DType> dtype = dtype_of(array.dtype());
  if (!dtype)
    fail(Fault::kType, name, " has the unsupported dtype ",
         py::str(array.dtype()).cast<std::string>());
  View view =
      start_view(name, const_cast<void*>(array.data()), array.ndim(), *dtype, array.writeable());
  auto offsets = reinterpret_cast<uintptr_t>(view.data);
  const int shift = __builtin_ctz(size_of(*dtype));
  for (int axis = 0; axis < view.shape.rank; ++axis) {
    view.shape[axis] = array.shape()[axis];
    view.strides[axis] = view.shape[axis] > 1 ? array.strides()[axis] >> shift : 1;
    if (view.shape[axis] > 1) offsets |= static_cast<uintptr_t>(array.strides()[axis]);
  }
  expect_aligned(view, offsets);
  return view;
}

View from_tensor(const dlpack::Tensor& tensor, const char* name, bool writable) {
  const std::optional<DType> dtype = dtype_of(tensor.code, tensor.bits);
  if (!dtype || tensor.lanes != 1)
    fail(Fault::kType, name, " has an unsupported dtype: DLPack type code ", int{tensor.code},
         " with ", int{tensor.bits}, " bits");
  View view = start_view(name, static_cast<char*>(tensor.data) + tensor.byte_offset, tensor.rank,
                         *dtype, writable);
  if (tensor.device_type == dlpack::kCuda || tensor.device_type == dlpack::kCudaManaged) {
    view.device.cuda = tensor.device_id;
  } else if (tensor.device_type != dlpack::kCpu && tensor.device_type != dlpack::kCudaHost) {
    fail(Fault::kValue, name, " must be on the CPU or a CUDA device, got DLPack device type ",
         int{tensor.device_type});
  }
  // CuPy divides a negative stride in bytes as if it were unsigned, which loses its top bits.
  const int shift = __builtin_ctz(size_of(*dtype));
  int64_t row_major = 1;
  for (int axis = view.shape.rank - 1; axis >= 0; row_major *= tensor.shape[axis--]) {
    view.shape[axis] = tensor.shape[axis];
    view.strides[axis] = view.shape[axis] <= 1 ? 1
                         : tensor.strides      ? tensor.strides[axis] << shift >> shift
                                               : row_major;
  }
  if (!tensor.data && view.count() > 0) fail(Fault::kValue, name, " has no storage");
  expect_aligned(view, reinterpret_cast<uintptr_t>(view.data));
  return view;
}

// PyTorch's tensors can be read through a C table in a tenth of the time that __dlpack__ takes.
const dlpack::ExchangeApi* exchange_api(py::handle array) {
  static PyObject* const attribute = PyUnicode_InternFromString("__dlpack_c_exchange_api__");
  const py::object capsule = py::getattr(py::type::handle_of(array), attribute, py::none());
  if (!PyCapsule_IsValid(capsule.ptr(), "dlpack_exchange_api")) return nullptr;
  const auto* api =
      static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  return api->version.major == 1 && api->borrow ? api : nullptr;
}

py::handle numpy_runtime() {
  constinit static py::gil_safe_call_once_and_store<py::object> runtime;
  const auto find = [] {
    return py::object(py::module_::import("fused_lstm._arrays").attr("NUMPY"));
  };
  return runtime.call_once_and_store_result(find).get_stored();
}

[[noreturn]] void refuse_export(const char* name, const py::error_already_set& error) {
  fail(Fault::kType, name,
       " cannot be read through DLPack: ", py::str(error.value()).cast<std::string>());
}

}  // namespace

// Freeing an array may run Python code, or let go of the GIL.
Intake::~Intake() {
  acquire_or_park([this] {
    for (py::object& capsule : capsules_) Py_DECREF(capsule.release().ptr());
    for (Made& made : made_) Py_DECREF(made.array.release().ptr());
  });
}

View Intake::view(py::handle array, const char* name) {
  if (py::isinstance<py::array>(array))
    return from_numpy(py::reinterpret_borrow<py::array>(array), name);
  if (const dlpack::ExchangeApi* api = exchange_api(array)) {
    dlpack::Tensor tensor;
    if (api->borrow(array.ptr(), &tensor) != 0) refuse_export(name, py::error_already_set());
    return from_tensor(tensor, name, true);
  }
  return from_capsule(array, name);
}

// The capsule is kept but never marked as consumed, so its own destructor releases the tensor.
View Intake::from_capsule(py::handle array, const char* name) {
  if (!py::hasattr(array, "__dlpack__"))
    fail(Fault::kType, name, " must be an array, got ", Py_TYPE(array.ptr())->tp_name);
  try {
    const int device_type = py::int_(py::tuple(call_method(array, "__dlpack_device__"))[0]);
    const bool on_gpu = device_type == dlpack::kCuda || device_type == dlpack::kCudaManaged;
    const py::object stream =
        on_gpu && !runtime_.is_none() ? attribute_of(runtime_, "dlpack_stream") : py::none();
    capsules_.push_back(
        call_method(array, "__dlpack__", py::tuple(),
                    py::dict("stream"_a = stream, "max_version"_a = py::make_tuple(1, 0))));
  } catch (const py::error_already_set& error) {
    if (!error.matches(PyExc_Exception)) throw;
    refuse_export(name, error);
  }
  PyObject* capsule = capsules_.back().ptr();
  // The older capsule cannot say whether writing is allowed, and immutable JAX arrays use it.
  if (PyCapsule_IsValid(capsule, "dltensor"))
    return from_tensor(*static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule, "dltensor")),
                       name, false);
  const auto* managed =
      static_cast<dlpack::VersionedTensor*>(PyCapsule_GetPointer(capsule, "dltensor_versioned"));
  if (!managed) refuse_export(name, py::error_already_set());
  if (managed->version.major != 1)
    fail(Fault::kType, name, " uses DLPack ", managed->version.major, ", and only 1 is known");
  return from_tensor(managed->tensor, name,
                     !(managed->flags & (dlpack::kReadOnly | dlpack::kIsCopied)));
}

View Intake::empty(const char* name, const Shape& shape, DType dtype) {
  int64_t bytes = size_of(dtype);
  for (int axis = 0; axis < shape.rank; ++axis)
    if (__builtin_mul_overflow(bytes, shape[axis], &bytes))
      fail(Fault::kMemory, name, " would have shape ", shape, ", which is too large");
  py::object array;
  if (runtime_.is_none() && bytes < kLeastThroughPython) {
    const py::dtype type = dtype == DType::kFloat32   ? py::dtype::of<float>()
                           : dtype == DType::kFloat64 ? py::dtype::of<double>()
                                                      : py::dtype(name_of(dtype));
    array = py::array(type, py::array::ShapeContainer(shape.sizes, shape.sizes + shape.rank));
  } else {
    py::tuple sizes(shape.rank);
    for (int axis = 0; axis < shape.rank; ++axis) sizes[axis] = shape[axis];
    const py::handle runtime = runtime_.is_none() ? numpy_runtime() : runtime_;
    array = call_method(runtime, "empty", py::make_tuple(sizes, name_of(dtype)));
  }
  made_.push_back({name, array});
  return view(array, name);
}

py::object Intake::result(const char* name, py::handle given) const {
  for (const Made& made : made_)
    if (std::strcmp(made.name, name) == 0) return made.array;
  return py::reinterpret_borrow<py::object>(given);
}

}  // namespace fl::bindings
