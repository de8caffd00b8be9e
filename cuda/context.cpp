#include "cuda/context.h"

#include <algorithm>
#include <map>
#include <mutex>
#include <tuple>

#include "core/error.h"

namespace fl::cuda {
namespace {

// Answers of the driver that do not change while the process lives.
template <class Key, class Value>
class Memo {
 public:
  template <class Ask>
  Value get(const Key& key, Ask ask) {
    const std::lock_guard lock(mutex_);
    auto found = known_.find(key);
    if (found == known_.end()) found = known_.emplace(key, ask()).first;
    return found->second;
  }

 private:
  std::mutex mutex_;
  std::map<Key, Value> known_;
};

Card query_card(int ordinal) {
  const auto ask = [&](cudaDeviceAttr attribute) {
    int value = 0;
    check(cudaDeviceGetAttribute(&value, attribute, ordinal), "query the device");
    return value;
  };
  const Card card{ordinal,
                  ask(cudaDevAttrComputeCapabilityMajor),
                  ask(cudaDevAttrComputeCapabilityMinor),
                  ask(cudaDevAttrMultiProcessorCount),
                  ask(cudaDevAttrMaxSharedMemoryPerBlockOptin),
                  ask(cudaDevAttrCooperativeLaunch),
                  ask(cudaDevAttrClusterLaunch)};
  if (card.major < 8)
    fail(Fault::kRuntime, "cuda:", ordinal, " has compute capability ", card.major, ".", card.minor,
         ", and 8.0 is the oldest that is supported");
  return card;
}

int query_residency(const Card& card, const void* kernel, const Grid& grid) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel), "load a kernel");
  const int room = card.shared_bytes - static_cast<int>(attributes.sharedSizeBytes);
  if (grid.shared_bytes > room || (grid.cooperative && !card.cooperative)) return 0;
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, room),
        "raise a kernel's shared memory");
  int count = 0;
  if (!grid.cluster) {
    check(
        cudaOccupancyMaxActiveBlocksPerMultiprocessor(&count, kernel, kThreads, grid.shared_bytes),
        "query a kernel's occupancy");
    return count * card.processors;
  }

  // Code built for an older card runs on a newer one, but has no cluster instructions in it.
  if (!card.clusters || attributes.ptxVersion < 90) return 0;
  const LaunchConfig one({grid.cluster, grid.shared_bytes, grid.cluster}, nullptr);
  if (cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1) ||
      cudaOccupancyMaxActiveClusters(&count, kernel, &one.config)) {
    cudaGetLastError();  // A refusal of this size is an answer, and must not linger as an error.
    return 0;
  }
  return count * grid.cluster;
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status == cudaSuccess) return;
  cudaGetLastError();
  const char* advice = status == cudaErrorNoKernelImageForDevice
                           ? "; build fused-lstm again on this machine, or with CUDAARCHS set"
                           : "";
  fail(status == cudaErrorMemoryAllocation ? Fault::kMemory : Fault::kRuntime, "CUDA could not ",
       action, ": ", cudaGetErrorString(status), advice);
}

LaunchConfig::LaunchConfig(const Grid& grid, cudaStream_t stream) {
  config.gridDim = dim3(grid.blocks);
  config.blockDim = dim3(kThreads);
  config.dynamicSmemBytes = grid.shared_bytes;
  config.stream = stream;
  config.attrs = &attribute;
  config.numAttrs = grid.cluster || grid.cooperative;
  if (grid.cluster) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  } else if (grid.cooperative) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  }
}

Context::Context(Device device, cudaStream_t stream, Caller& caller)
    : stream_(stream), caller_(caller) {
  static Memo<int, Card> cards;
  card_ = cards.get(device.cuda, [&] { return query_card(device.cuda); });
  check(cudaGetDevice(&previous_device_), "find the current device");
  // Even if it is the same: on a new thread, this is what binds the context that cuBLAS needs.
  check(cudaSetDevice(device.cuda), "select the device");
}

Context::~Context() {
  // A destructor cannot report a failure, and the caller's next use of that device will.
  if (previous_device_ != card_.ordinal && cudaSetDevice(previous_device_) != cudaSuccess)
    cudaGetLastError();
}

bool Context::capturing() const {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream_, &status), "query the stream");
  return status != cudaStreamCaptureStatusNone;
}

void* Context::allocate_bytes(int64_t count, int64_t size) {
  int64_t bytes;
  if (__builtin_mul_overflow(count, size, &bytes))
    fail(Fault::kMemory, "the call needs ", count,
         " elements of scratch memory, which is too many");
  return bytes ? caller_.allocate(bytes) : nullptr;
}

void Context::copy_to_host(void* target, const void* source, size_t bytes) {
  if (bytes == 0) return;
  check(cudaMemcpyAsync(target, source, bytes, cudaMemcpyDeviceToHost, stream_),
        "copy to the host");
  wait();
}

void Context::wait() { check(cudaStreamSynchronize(stream_), "finish the stream's work"); }

int Context::resident_blocks(const void* kernel, const Grid& grid) {
  static Memo<std::tuple<int, const void*, int, int>, int> answers;
  return answers.get({card_.ordinal, kernel, grid.cluster, grid.shared_bytes},
                     [&] { return query_residency(card_, kernel, grid); });
}

Grid Context::covering(int64_t threads) const {
  constexpr int64_t kBlocksPerProcessor = 32;  // Several waves, which evens out the last one.
  return {static_cast<int>(
      std::min(ceil_div(threads, kThreads), kBlocksPerProcessor * card_.processors))};
}

}  // namespace fl::cuda
