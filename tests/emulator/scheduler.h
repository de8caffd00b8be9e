// Runs a kernel with one fiber for each CUDA thread, in a shuffled order.
#pragma once

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "cuda/types.h"

namespace emulator {

struct Thread;

// Threads that wait for one thing.
struct Waiters {
  void wait();
  void wake_all();
  std::vector<Thread*> threads;
};

struct Barrier {
  // Returns once `size` threads have come. The last to come runs `completion` first.
  template <class Completion>
  void arrive_and_wait(size_t size, Completion completion) {
    if (waiters.threads.size() + 1 < size) return waiters.wait();
    completion();
    waiters.wake_all();
  }
  Waiters waiters;
};

struct Warp {
  Barrier barrier;
  const char* instruction = nullptr;  // What the lanes at the barrier are there for.
  void* operands[fl::cuda::kWarpSize];
};

struct MBarrier {
  const void* address = nullptr;
  bool expecting = false;
  int64_t bytes = 0;
  uint32_t phase = 0;
  Waiters waiters;
};

struct Block {
  int index;
  int running = fl::cuda::kThreads;
  Block* cluster;  // Its first block.
  std::unique_ptr<fl::cuda::Packet[]> shared;
  Barrier barrier, cluster_barrier;
  Warp warps[fl::cuda::kWarps];
  MBarrier mbarriers[2];
};

struct Copy {
  void* target;
  const void* source;
};

struct Thread {
  Block* block;
  int index;
  std::vector<Copy> copies;
};

struct Launch {
  std::function<void()> kernel;
  int blocks, cluster;  // A cluster of 0 is none.
  size_t shared_bytes;
  bool cooperative;
  bool faulty_mma;
};

// What the blocks that are alive together share.
struct Grid {
  const Launch& launch;
  Barrier barrier;
  Waiters counter_waiters;
};

// Empty, or what went wrong. All blocks of a cooperative launch are alive at once. Otherwise one
// block or cluster runs at a time, as on the smallest device there could be.
std::string run(const Launch& launch);
void seed_scheduler(uint64_t seed);

// For a running thread.
Thread& this_thread();
Grid& this_grid();
[[noreturn]] void fault(const std::string& message);

// Has `event` happen at some later time, before the kernel ends. It returns a fault, or null.
void defer(std::function<const char*()> event);

}  // namespace emulator
