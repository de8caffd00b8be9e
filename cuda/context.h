// One call's hold on a device: its stream, its scratch memory and its launches.
#pragma once

#include <cuda_runtime.h>

#include <string>
#include <vector>

#include "cuda/types.h"

namespace fl::cuda {

// Throws an Error that says what failed, unless `status` is success.
void check(cudaError_t status, const char* action);

// What a call needs of whoever makes it.
class Caller {
 public:
  // Memory that stays valid for the work that this call puts on its stream.
  virtual void* allocate(int64_t bytes) = 0;
  virtual bool checks_indices() = 0;
  virtual void warn(const std::string& message) = 0;

 protected:
  ~Caller() = default;
};

// What a device offers this process, which under MIG or MPS is less than the chip has.
struct Card {
  int ordinal;
  int major, minor;
  int processors;
  int shared_bytes;  // The most that one block may have.
  int cooperative, clusters;
};

struct Grid {
  int blocks = 0;
  int shared_bytes = 0;
  int cluster = 0;  // Blocks in each, or 0 for no clusters.
  bool cooperative = false;
};

// Not copyable, since `config` points into it.
struct LaunchConfig {
  LaunchConfig(const Grid& grid, cudaStream_t stream);
  LaunchConfig(const LaunchConfig&) = delete;

  cudaLaunchConfig_t config{};
  cudaLaunchAttribute attribute{};
};

class Context {
 public:
  // Makes `device` current until the context ends.
  Context(Device device, cudaStream_t stream, Caller& caller);
  Context(const Context&) = delete;
  ~Context();

  const Card& card() const { return card_; }
  cudaStream_t stream() const { return stream_; }
  Caller& caller() const { return caller_; }
  bool capturing() const;

  // Null for no elements.
  void* allocate(int64_t count, DType dtype) { return allocate_bytes(count, size_of(dtype)); }

  template <class T>
  T* allocate(int64_t count) {
    return static_cast<T*>(allocate_bytes(count, sizeof(T)));
  }

  // These two wait for the stream. Nothing else in the back end does.
  void wait();
  template <class T>
  std::vector<T> download(const void* source, int64_t count) {
    std::vector<T> values(count);
    copy_to_host(values.data(), source, values.size() * sizeof(T));
    return values;
  }

  // How many of a kernel's blocks the device can hold at once, in whole clusters if `grid` has any.
  // Zero if the kernel cannot run that way. Asking also readies the kernel for such a launch.
  int resident_blocks(const void* kernel, const Grid& grid);

  // A grid for a loop that strides over this many threads' worth of work.
  Grid covering(int64_t threads) const;

  template <class Kernel, class Parameter>
  void launch(Kernel kernel, const Grid& grid, const Parameter& parameter) {
    if (grid.blocks == 0) return;
    const LaunchConfig launch(grid, stream_);
    check(cudaLaunchKernelEx(&launch.config, kernel, parameter), "launch a kernel");
  }

 private:
  void* allocate_bytes(int64_t count, int64_t size);
  void copy_to_host(void* target, const void* source, size_t bytes);

  Card card_;
  cudaStream_t stream_;
  Caller& caller_;
  int previous_device_ = 0;
};

}  // namespace fl::cuda
