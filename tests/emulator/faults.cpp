// Small kernels, each right or with one planted fault, that show what the emulator catches.
#include <cuda_runtime.h>

#include <map>
#include <string>

#include "cuda/context.h"
#include "cuda/device.h"

namespace {

using namespace fl::cuda;

struct Specimen {
  float* data;  // [kThreads], 16-byte aligned
  bool faulty;
};

// Reverses the data through shared memory.
void missing_barrier(Specimen p) {
  auto* const shared = reinterpret_cast<float*>(shared_memory());
  shared[thread_index()] = p.data[thread_index()];
  if (!p.faulty) sync_block();
  p.data[thread_index()] = shared[kThreads - 1 - thread_index()];
}

// The same with an asynchronous copy.
void unfinished_copy(Specimen p) {
  auto* const shared = reinterpret_cast<float*>(shared_memory());
  if (thread_index() % 4 == 0) start_copy(shared + thread_index(), p.data + thread_index());
  if (!p.faulty) finish_copies();
  sync_block();
  p.data[thread_index()] = shared[kThreads - 1 - thread_index()];
  finish_copies();
}

void misaligned(Specimen p) {
  if (thread_index() == 0) store(p.data + p.faulty, Quad{});
}

void past_global(Specimen p) { p.data[thread_index() + p.faulty] = 0; }

void past_shared(Specimen p) {
  reinterpret_cast<float*>(shared_memory())[thread_index() + p.faulty] = 0;
}

void divergent_barrier(Specimen p) {
  if (!p.faulty || thread_index() > 0) sync_block();
}

// The fault is in the launch, which is not cooperative.
void absent_block(Specimen p) {
  if (thread_index() > 0) return;
  auto* const counter = reinterpret_cast<uint32_t*>(p.data);
  increment(counter);
  wait_for_count(counter, block_count());
}

void early_exit(Specimen p) {
  auto* const barrier = reinterpret_cast<uint64_t*>(shared_memory());
  if (thread_index() == 0) init_barrier(barrier);
  sync_cluster();
  if (block_index() == 0) send(1, barrier + 2 + 2 * thread_index(), barrier, {});
  if (p.faulty) return;
  if (thread_index() == 0 && block_index() == 1) {
    expect_bytes(barrier, kThreads * sizeof(Packet));
    wait_for_phase(barrier, 0);
  }
  sync_cluster();
}

}  // namespace

// Returns the emulator's complaint, which is empty if it has none.
extern "C" const char* emulator_run_specimen(const char* name, float* data, bool faulty) {
  constexpr int kBytes = kThreads * sizeof(float);
  const std::map<std::string, std::pair<void (*)(Specimen), Grid>> specimens{
      {"missing_barrier", {missing_barrier, {1, kBytes}}},
      {"unfinished_copy", {unfinished_copy, {1, kBytes}}},
      {"misaligned", {misaligned, {1}}},
      {"past_global", {past_global, {1}}},
      {"past_shared", {past_shared, {1, kBytes}}},
      {"divergent_barrier", {divergent_barrier, {1}}},
      {"absent_block", {absent_block, {.blocks = 2, .cooperative = !faulty}}},
      {"early_exit", {early_exit, {2, (1 + kThreads) * sizeof(Packet), 2}}},
  };
  const auto& [kernel, grid] = specimens.at(name);
  const LaunchConfig launch(grid, nullptr);
  const cudaError_t error = cudaLaunchKernelEx(&launch.config, kernel, Specimen{data, faulty});
  return error ? cudaGetErrorString(error) : "";
}
