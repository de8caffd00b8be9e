#include "cuda/products.h"

#include <dlfcn.h>

#include <map>
#include <mutex>

#include "core/error.h"

namespace fl::cuda {
namespace {

struct Library {
  cublas::Create* create;
  cublas::SetStream* set_stream;
  cublas::SetWorkspace* set_workspace;
  cublas::SetMathMode* set_math_mode;
  cublas::GetStatusString* status_string;
  cublas::GemmEx* gemm;
} library;

// Handles that no call is using, by device. There are never more than there were calls at once, and
// they are never destroyed, since at exit the driver may be gone first.
std::mutex idle_mutex;
std::map<int, std::vector<cublas::Handle>> idle_handles;

cublas::Handle take_idle_handle(int device) {
  const std::lock_guard lock(idle_mutex);
  std::vector<cublas::Handle>& handles = idle_handles[device];
  if (handles.empty()) return nullptr;
  const cublas::Handle handle = handles.back();
  handles.pop_back();
  return handle;
}

void check(cublas::Status status, const char* action) {
  if (status != cublas::kSuccess)
    fail(status == cublas::kAllocationFailed ? Fault::kMemory : Fault::kRuntime,
         "cuBLAS could not ", action, ": ", library.status_string(status));
}

cublas::Handle create_handle(const Context& context) {
  // Starting cuBLAS allocates, which would void the capture.
  if (context.capturing())
    fail(Fault::kRuntime, "cuBLAS cannot start during graph capture: make the call once before");
  cublas::Handle handle;
  check(library.create(&handle), "start");
  check(library.set_math_mode(handle, cublas::kDisallowReducedPrecisionReduction),
        "set its math mode");
  return handle;
}

cublas::DataType type_of(const Matrix& matrix) {
  return matrix.dtype == DType::kFloat32   ? cublas::kFloat32
         : matrix.dtype == DType::kFloat64 ? cublas::kFloat64
         : matrix.dtype == DType::kFloat16 ? cublas::kFloat16
                                           : cublas::kBFloat16;
}

}  // namespace

void load_cublas(const std::string& path) {
  void* const file = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  if (!file) fail(Fault::kRuntime, "could not load cuBLAS: ", dlerror());
  const auto find = [&]<class Function>(Function*& function, const char* name) {
    void* const symbol = dlsym(file, name);
    if (!symbol) fail(Fault::kRuntime, path, " has no ", name, ": is it cuBLAS 12 or newer?");
    function = reinterpret_cast<Function*>(symbol);
  };
  find(library.create, "cublasCreate_v2");
  find(library.set_stream, "cublasSetStream_v2");
  find(library.set_workspace, "cublasSetWorkspace_v2");
  find(library.set_math_mode, "cublasSetMathMode");
  find(library.status_string, "cublasGetStatusString");
  find(library.gemm, "cublasGemmEx");
}

Products::Products(Context& context, bool tf32) : context_(context), tf32_(tf32) {
  if (!library.gemm) fail(Fault::kRuntime, "cuBLAS has not been loaded");
  // The sizes that the cuBLAS manual recommends.
  const int64_t bytes = int64_t{context.card().major >= 9 ? 32 : 4} << 20;
  void* const workspace = context.allocate<char>(bytes);
  handle_ = take_idle_handle(context.card().ordinal);
  if (!handle_) handle_ = create_handle(context);
  // In this order, since setting the stream resets the workspace.
  check(library.set_stream(handle_, context.stream()), "take the stream");
  check(library.set_workspace(handle_, workspace, bytes), "take its workspace");
}

Products::~Products() {
  const std::lock_guard lock(idle_mutex);
  idle_handles[context_.card().ordinal].push_back(handle_);
}

void Products::multiply(const Matrix& c, const Factor& a, const Factor& b, bool add) {
  const int64_t depth = a.transposed ? a.matrix.rows : a.matrix.columns;
  if (c.rows == 0 || c.columns == 0) return;
  if (depth == 0) {
    if (!add) copy(context_, {}, c.array(), c.rows, c.columns, c.dtype);
    return;
  }

  const bool wide = c.dtype == DType::kFloat64;
  const cublas::ComputeType compute = wide ? cublas::kCompute64
                                      : tf32_ && a.matrix.dtype == DType::kFloat32
                                          ? cublas::kComputeTf32
                                          : cublas::kCompute32;
  static constexpr double kDoubles[] = {0, 1};
  static constexpr float kFloats[] = {0, 1};
  const auto scalar = [&](int value) {
    return wide ? static_cast<const void*>(&kDoubles[value]) : &kFloats[value];
  };
  const auto operation = [](const Factor& factor) {
    return factor.transposed ? cublas::kTransposed : cublas::kPlain;
  };
  // cuBLAS is column-major, and so sees the transpose of each matrix: c' = b' a'.
  check(library.gemm(handle_, operation(b), operation(a), c.columns, c.rows, depth, scalar(1),
                     b.matrix.data, type_of(b.matrix), b.matrix.stride, a.matrix.data,
                     type_of(a.matrix), a.matrix.stride, scalar(add), c.data, type_of(c), c.stride,
                     compute, cublas::kDefaultAlgorithm),
        "multiply");
}

void Products::assign(const View& c, const Factor& a, const Factor& b) {
  if (const std::optional<Matrix> matrix = Matrix::of(c)) return assign(*matrix, a, b);
  const Matrix dense = Matrix::allocate(context_, c.shape[0], c.shape[1], c.dtype);
  assign(dense, a, b);
  copy(context_, dense.array(), Array(c), dense.rows, dense.columns, c.dtype);
}

}  // namespace fl::cuda
