// The pretend devices. Work runs as it is enqueued, except during a capture.
#include <cuda_runtime.h>

#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "scheduler.h"

namespace emulator {
namespace {

// As `emulated.Card` has it.
struct Card {
  int major, minor, processors, shared_bytes;
  int largest_cluster;  // 0 for none.
  int cooperative, ptx_version, faulty_mma;
};

// As `emulated.Counts` has it.
struct Counts {
  int64_t kernels, library_calls, waits;
  cudaStream_t stream;
};

struct Permits {
  size_t shared_bytes = 48 << 10;
  bool large_clusters = false;
};

using Work = std::function<std::string()>;

std::recursive_mutex mutex;
std::vector<Card> cards;
std::map<std::pair<int, const void*>, Permits> permits;
Counts counts;
cudaStream_t capturing;
std::vector<Work> graph;
thread_local int device;
thread_local std::string message;

cudaError_t refuse(const std::string& why, cudaError_t error = cudaErrorInvalidValue) {
  message = why;
  return error;
}

Card card() {
  const std::lock_guard lock(mutex);
  return cards.at(device);
}

Permits permits_of(const void* kernel) {
  const std::lock_guard lock(mutex);
  return permits[{device, kernel}];
}

bool is_capturing(cudaStream_t stream) { return stream && stream == capturing; }

cudaError_t submit(cudaStream_t stream, int64_t Counts::* counter, Work work) {
  const std::lock_guard lock(mutex);
  ++(counts.*counter);
  counts.stream = stream;
  if (is_capturing(stream)) {
    graph.push_back(std::move(work));
  } else if (capturing) {
    return refuse("work went to another stream than the one that is capturing");
  } else if (const std::string fault = work(); !fault.empty()) {
    return refuse(fault, cudaErrorLaunchFailure);
  }
  return cudaSuccess;
}

const cudaLaunchAttribute* find(const cudaLaunchConfig_t& config, cudaLaunchAttributeID id) {
  for (unsigned i = 0; i < config.numAttrs; ++i)
    if (config.attrs[i].id == id) return &config.attrs[i];
  return nullptr;
}

int cluster_of(const cudaLaunchConfig_t& config) {
  const cudaLaunchAttribute* attribute = find(config, cudaLaunchAttributeClusterDimension);
  return attribute ? attribute->val.clusterDim.x : 0;
}

cudaError_t check(const cudaLaunchConfig_t& config, const void* kernel) {
  const int cluster = cluster_of(config);
  if (config.gridDim.x == 0 || config.gridDim.x >= 1u << 31) return refuse("a bad grid size");
  if (config.blockDim.x != fl::cuda::kThreads) return refuse("a bad block size");
  if (config.dynamicSmemBytes > permits_of(kernel).shared_bytes)
    return refuse("more shared memory than the kernel was allowed");
  if (cluster > card().largest_cluster || (cluster > 8 && !permits_of(kernel).large_clusters) ||
      (cluster && config.gridDim.x % cluster))
    return refuse("a bad cluster size");
  return cudaSuccess;
}

}  // namespace

cudaError_t launch(const cudaLaunchConfig_t& config, const void* kernel,
                   std::function<void()> thread) {
  if (const cudaError_t error = check(config, kernel)) return error;
  const Launch launch{std::move(thread),
                      static_cast<int>(config.gridDim.x),
                      cluster_of(config),
                      config.dynamicSmemBytes,
                      find(config, cudaLaunchAttributeCooperative) != nullptr,
                      card().faulty_mma != 0};
  if (launch.cooperative && (!card().cooperative || launch.blocks > card().processors))
    return refuse("too many blocks in cooperative launch");
  if (launch.cluster && card().ptx_version < 90) return refuse("a trap", cudaErrorLaunchFailure);
  return submit(config.stream, &Counts::kernels, [=] { return run(launch); });
}

cudaError_t enqueue(cudaStream_t stream, std::function<void()> work) {
  return submit(stream, &Counts::library_calls, [=] { return work(), std::string(); });
}

extern "C" {

int emulator_add_card(const Card* card) {
  const std::lock_guard lock(mutex);
  cards.push_back(*card);
  return cards.size() - 1;
}

void emulator_seed(uint64_t seed) {
  const std::lock_guard lock(mutex);
  seed_scheduler(seed);
}

void emulator_take_counts(Counts* result) { *result = std::exchange(counts, {}); }
int emulator_current_device() { return device; }

// A stream starts a new graph, and null ends it.
void emulator_capture(cudaStream_t stream) {
  if ((capturing = stream)) graph.clear();
}

const char* emulator_replay() {
  message.clear();
  for (size_t i = 0; i < graph.size() && message.empty(); ++i) message = graph[i]();
  return message.c_str();
}
}

}  // namespace emulator

using namespace emulator;

const char* cudaGetErrorString(cudaError_t) { return message.c_str(); }
cudaError_t cudaGetLastError() { return cudaSuccess; }

cudaError_t cudaGetDevice(int* ordinal) {
  *ordinal = device;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int ordinal) {
  device = ordinal;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int ordinal) {
  const std::lock_guard lock(mutex);
  if (ordinal < 0 || ordinal >= std::ssize(cards)) return refuse("invalid device ordinal");
  const Card& card = cards[ordinal];
  const int values[] = {card.major,        card.minor,       card.processors,
                        card.shared_bytes, card.cooperative, card.largest_cluster > 0};
  *value = values[attribute];
  return cudaSuccess;
}

cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void*) {
  *attributes = {0, card().ptx_version};
  return cudaSuccess;
}

cudaError_t cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  const std::lock_guard lock(mutex);
  Permits& granted = permits[{device, kernel}];
  if (attribute == cudaFuncAttributeNonPortableClusterSizeAllowed) {
    granted.large_clusters = value;
  } else if (value <= card().shared_bytes) {
    granted.shared_bytes = value;
  } else {
    return refuse("more shared memory than the device has");
  }
  return cudaSuccess;
}

// One block to a processor, as for a kernel that takes all its registers.
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* kernel, int,
                                                          size_t shared_bytes) {
  *blocks = shared_bytes <= permits_of(kernel).shared_bytes;
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveClusters(int* clusters, const void* kernel,
                                           const cudaLaunchConfig_t* config) {
  if (const cudaError_t error = check(*config, kernel)) return error;
  const int group = card().largest_cluster;  // Processors come in groups that no cluster straddles.
  *clusters = card().processors / group * (group / cluster_of(*config));
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  if (is_capturing(stream)) return refuse("operation not permitted when stream is capturing");
  return submit(stream, &Counts::waits, [] { return std::string(); });
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  return enqueue(stream, [=] { std::memcpy(target, source, bytes); });
}
