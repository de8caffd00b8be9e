// Each twin is as unkind as hardware may be: asynchronous work lands late, and misuse is a fault.
#include "cuda/primitives.h"

#include <cmath>

#include "cuda/device.h"
#include "fragments.h"
#include "scheduler.h"

using namespace fl;
using namespace fl::cuda;

namespace emulator {
namespace {

// Gathers the warp at one instruction, then has one lane run `body` on all lanes' operands.
template <class Operands, class Body>
void collective(const char* instruction, Operands& operands, Body body) {
  const Thread& thread = this_thread();
  Warp& warp = thread.block->warps[thread.index / kWarpSize];
  if (!warp.barrier.waiters.threads.empty() && warp.instruction != instruction)
    fault(std::string("a warp is split between ") + instruction + " and " + warp.instruction);
  warp.instruction = instruction;
  warp.operands[thread.index % kWarpSize] = &operands;
  warp.barrier.arrive_and_wait(kWarpSize, [&] {
    body([&](int lane) -> Operands& { return *static_cast<Operands*>(warp.operands[lane]); });
  });
}

size_t shared_offset(const void* address, size_t bytes) {
  expect_aligned(address, bytes);
  const size_t offset = static_cast<const char*>(address) - shared_memory();
  const size_t size = this_grid().launch.shared_bytes;
  if (offset >= size || size - offset < bytes) fault("an address is outside shared memory");
  return offset;
}

MBarrier* find_mbarrier(Block& block, const void* address) {
  for (MBarrier& barrier : block.mbarriers)
    if (barrier.address == address) return &barrier;
  return nullptr;
}

MBarrier& own_mbarrier(const void* address) {
  MBarrier* barrier = find_mbarrier(*this_thread().block, address);
  if (!barrier) fault("an mbarrier is used before it is initialised");
  return *barrier;
}

void end_phase_if_complete(MBarrier& barrier) {
  if (!barrier.expecting || barrier.bytes != 0) return;
  barrier.expecting = false;
  ++barrier.phase;
  barrier.waiters.wake_all();
}

float factor(DType dtype, const uint32_t* words, int index) {
  if (dtype == DType::kFloat32) return float_of(words[index] & 0xffffe000);
  const auto bits = static_cast<uint16_t>(words[index / 2] >> index % 2 * 16);
  return dtype == DType::kFloat16 ? widen(Half{bits}) : widen(BFloat16{bits});
}

// Tensor cores round their sums toward zero.
float truncated(double x) {
  return __builtin_bit_cast(double, __builtin_bit_cast(uint64_t, x) >> 29 << 29);
}

}  // namespace

void expect_aligned(const void* address, size_t alignment) {
  if (reinterpret_cast<uintptr_t>(address) % alignment != 0)
    fault("misaligned access of " + std::to_string(alignment) + " bytes");
}

uint64_t shuffle_xor(uint64_t bits, int lanes) {
  struct {
    uint64_t given, received;
    int lanes;
  } operands{bits, 0, lanes};
  collective("shuffle", operands, [](auto of) {
    for (int lane = 0; lane < kWarpSize; ++lane)
      of(lane).received = of(lane ^ of(lane).lanes).given;
  });
  return operands.received;
}

void mma(DType dtype, Quad& c, Packet a, Vector<uint32_t, 2> b) {
  struct {
    Quad& c;
    Packet a;
    Vector<uint32_t, 2> b;
  } operands{c, a, b};
  collective("mma", operands, [&](auto of) {
    const Fragments& layout = dtype == DType::kFloat16    ? kFloat16Fragments
                              : dtype == DType::kBFloat16 ? kBFloat16Fragments
                                                          : kTf32Fragments;
    double left[16 * 16], right[8 * 16], product[16 * 8] = {};
    for (int lane = 0; lane < kWarpSize; ++lane) {
      for (int i = 0; i < layout.depth / 2; ++i)
        left[layout.a[lane][i]] = factor(dtype, of(lane).a.elements, i);
      for (int i = 0; i < layout.depth / 4; ++i)
        right[layout.b[lane][i]] = factor(dtype, of(lane).b.elements, i);
    }
    for (int n = 0; n < 8; ++n)
      for (int k = this_grid().launch.faulty_mma; k < layout.depth; ++k)
        for (int m = 0; m < 16; ++m) product[m + 16 * n] += left[m + 16 * k] * right[n + 8 * k];
    for (int lane = 0; lane < kWarpSize; ++lane)
      for (int i = 0; i < 4; ++i)
        of(lane).c[i] = truncated(of(lane).c[i] + product[layout.c[lane][i]]);
  });
}

}  // namespace emulator

namespace fl::cuda {

using namespace emulator;

int thread_index() { return this_thread().index; }
int block_index() { return this_thread().block->index; }
int block_count() { return this_grid().launch.blocks; }
char* shared_memory() { return reinterpret_cast<char*>(this_thread().block->shared.get()); }

void sync_warp() {
  int nothing = 0;
  collective("sync_warp", nothing, [](auto) {});
}

void sync_block() {
  this_thread().block->barrier.arrive_and_wait(kThreads, [] {});
}

void sync_cluster() {
  const int blocks = this_grid().launch.cluster;
  if (!blocks) fault("a cluster barrier in a launch without clusters");
  this_thread().block->cluster->cluster_barrier.arrive_and_wait(blocks * kThreads, [] {});
}

void sync_grid() {
  if (!this_grid().launch.cooperative) fault("a grid barrier in a launch that is not cooperative");
  this_grid().barrier.arrive_and_wait(block_count() * kThreads, [] {});
}

// The target is undefined from now on, and the source is read as late as it can be.
void start_copy(void* shared, const void* global) {
  shared_offset(shared, sizeof(Packet));
  expect_aligned(global, sizeof(Packet));
  std::memset(shared, 0xff, sizeof(Packet));
  this_thread().copies.push_back({shared, global});
}

void finish_copies() {
  // Through a pointer, so that the copy is a call that a sanitizer sees.
  void* (*volatile const copy_bytes)(void*, const void*, size_t) = std::memcpy;
  for (const Copy& copy : this_thread().copies)
    copy_bytes(copy.target, copy.source, sizeof(Packet));
  this_thread().copies.clear();
}

void increment(uint32_t* counter) {
  ++*counter;
  this_grid().counter_waiters.wake_all();
}

void wait_for_count(const uint32_t* counter, uint32_t target) {
  while (static_cast<int32_t>(*counter - target) < 0) this_grid().counter_waiters.wait();
}

void init_barrier(uint64_t* address) {
  shared_offset(address, sizeof *address);
  MBarrier* barrier = find_mbarrier(*this_thread().block, nullptr);
  if (!barrier) fault("more mbarriers than the emulator keeps");
  barrier->address = address;
}

void expect_bytes(uint64_t* address, uint32_t bytes) {
  MBarrier& barrier = own_mbarrier(address);
  if (barrier.expecting) fault("two arrivals in one phase of an mbarrier");
  if (bytes >= 1 << 20) fault("more bytes than an mbarrier can count");
  barrier.expecting = true;
  barrier.bytes += bytes;
  end_phase_if_complete(barrier);
}

void wait_for_phase(uint64_t* address, uint32_t parity) {
  MBarrier& barrier = own_mbarrier(address);
  while (barrier.phase % 2 == parity) barrier.waiters.wait();
}

void send(int rank, void* address, uint64_t* barrier_address, Packet packet) {
  if (rank < 0 || rank >= this_grid().launch.cluster)
    fault("a store to a block outside the cluster");
  const Block* const sender = this_thread().block;
  Block* const receiver = sender->cluster + rank;
  char* const memory = reinterpret_cast<char*>(receiver->shared.get());
  char* const target = memory + shared_offset(address, sizeof packet);
  MBarrier* const barrier =
      find_mbarrier(*receiver, memory + shared_offset(barrier_address, sizeof *barrier_address));
  if (!barrier) fault("a store to a block that has not initialised its mbarrier");
  std::memset(target, 0xff, sizeof packet);
  defer([=]() -> const char* {
    if (!receiver->running || !sender->running)
      return "a block exited while a store to or from it was in flight";
    std::memcpy(target, &packet, sizeof packet);
    barrier->bytes -= sizeof packet;
    end_phase_if_complete(*barrier);
    return nullptr;
  });
}

// Scaling by a power of two moves the exponent into place, for subnormal numbers too.
float from_half(Half x) {
  const uint32_t magnitude = (x.bits & 0x7fff) << 13;
  const float value =
      magnitude >= 0x7c00 << 13 ? float_of(magnitude | 0x7f800000) : float_of(magnitude) * 0x1p112f;
  return x.bits & 0x8000 ? -value : value;
}

Half to_half(float x) {
  const uint16_t sign = bits_of(x) >> 16 & 0x8000;
  const float magnitude = std::abs(x);
  if (std::isnan(x)) return {0x7fff};
  if (magnitude >= 65520) return {static_cast<uint16_t>(sign | 0x7c00)};
  const int exponent = std::ilogb(std::max(magnitude, 0x1p-14f));
  const auto units = static_cast<int>(std::nearbyint(std::ldexp(magnitude, 10 - exponent)));
  return {static_cast<uint16_t>(sign | (((exponent + 14) << 10) + units))};
}

BFloat16 to_bfloat16(float x) {
  const uint32_t bits = bits_of(x);
  return {static_cast<uint16_t>(std::isnan(x) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

float to_tf32(float x) {
  return std::isfinite(x) ? float_of((bits_of(x) + 0x1000) & 0xffffe000) : x;
}

}  // namespace fl::cuda
