// The host twin of cuda/primitives.h, which says what each of these does.
#pragma once

#include <cstring>

#include "cuda/types.h"

#define FL_DEVICE inline
#define FL_KERNEL
#define FL_RESIDENT_KERNEL
#define FL_PARAMETER(Type) const Type
#define FL_UNROLL(...)

namespace emulator {

void expect_aligned(const void* address, std::size_t alignment);
uint64_t shuffle_xor(uint64_t bits, int lanes);
void mma(fl::DType dtype, fl::cuda::Quad& c, fl::cuda::Packet a, fl::cuda::Vector<uint32_t, 2> b);

}  // namespace emulator

namespace fl::cuda {

int thread_index();
int block_index();
int block_count();

void sync_warp();
void sync_block();
void sync_cluster();
void sync_grid();

template <class T>
T shuffle_xor(T value, int lanes) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = emulator::shuffle_xor(bits, lanes);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline bool any_lane(bool condition) {
  for (int lanes = 1; lanes < kWarpSize; lanes *= 2) condition |= shuffle_xor(condition, lanes);
  return condition;
}

char* shared_memory();

template <class Vector>
Vector load(const void* address) {
  emulator::expect_aligned(address, sizeof(Vector));
  Vector value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

template <class Vector>
void store(void* address, Vector value) {
  emulator::expect_aligned(address, sizeof(Vector));
  std::memcpy(address, &value, sizeof value);
}

inline void store_global(void* address, Packet packet) { store(address, packet); }

void start_copy(void* shared, const void* global);
void finish_copies();

void increment(uint32_t* counter);
void wait_for_count(const uint32_t* counter, uint32_t target);

void init_barrier(uint64_t* barrier);
void expect_bytes(uint64_t* barrier, uint32_t bytes);
void wait_for_phase(uint64_t* barrier, uint32_t parity);
void send(int rank, void* address, uint64_t* barrier, Packet packet);

inline uint32_t bits_of(float x) { return __builtin_bit_cast(uint32_t, x); }
inline float float_of(uint32_t bits) { return __builtin_bit_cast(float, bits); }

float from_half(Half x);
Half to_half(float x);
BFloat16 to_bfloat16(float x);
float to_tf32(float x);

inline float quotient(float a, float b) { return a / (b > 0x1p126f ? __builtin_inff() : b); }

template <class T>
void mma(Quad& c, Packet a, Vector<uint32_t, 2> b) {
  emulator::mma(std::is_same_v<T, Half>       ? DType::kFloat16
                : std::is_same_v<T, BFloat16> ? DType::kBFloat16
                                              : DType::kFloat32,
                c, a, b);
}

}  // namespace fl::cuda
