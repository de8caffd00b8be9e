// Every device primitive that the kernels use. The tests' emulator replaces this one header.
#pragma once

#ifdef FL_WITH_GRID_BARRIER  // The header triples the time that a small file takes to compile.
#include <cooperative_groups.h>
#endif

#include "cuda/types.h"

#define FL_DEVICE __device__ __forceinline__
#define FL_KERNEL __global__ __launch_bounds__(fl::cuda::kThreads)
#define FL_RESIDENT_KERNEL __global__ __launch_bounds__(fl::cuda::kThreads, 1)
#define FL_PARAMETER(Type) const __grid_constant__ Type
#define FL_PRAGMA(text) _Pragma(#text)
#define FL_UNROLL(...) FL_PRAGMA(unroll __VA_ARGS__)

// Cluster instructions do not assemble before sm_90, where the host never launches their kernels.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 900
#define FL_CLUSTER_ASM(...) __trap()
#else
#define FL_CLUSTER_ASM(...) asm volatile(__VA_ARGS__)
#endif

namespace fl::cuda {

// Threads and barriers. Grids and blocks have one axis.

FL_DEVICE int thread_index() { return threadIdx.x; }
FL_DEVICE int block_index() { return blockIdx.x; }
FL_DEVICE int block_count() { return gridDim.x; }

FL_DEVICE void sync_warp() { __syncwarp(); }
FL_DEVICE void sync_block() { __syncthreads(); }

FL_DEVICE void sync_cluster() {
  FL_CLUSTER_ASM("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" :: : "memory");
}

#ifdef FL_WITH_GRID_BARRIER
FL_DEVICE void sync_grid() { cooperative_groups::this_grid().sync(); }
#endif

template <class T>
FL_DEVICE T shuffle_xor(T value, int lanes) {
  return __shfl_xor_sync(~0u, value, lanes);
}

FL_DEVICE bool any_lane(bool condition) { return __any_sync(~0u, condition); }

// Memory.

FL_DEVICE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

FL_DEVICE uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// The address must be aligned to the whole vector.
template <class Vector>
FL_DEVICE Vector load(const void* address) {
  return *static_cast<const Vector*>(address);
}

template <class Vector>
FL_DEVICE void store(void* address, Vector value) {
  *static_cast<Vector*>(address) = value;
}

// To global memory. The compiler sometimes splits a plain store of a vector into its elements.
FL_DEVICE void store_global(void* address, Packet packet) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(address)),
               "r"(packet[0]), "r"(packet[1]), "r"(packet[2]), "r"(packet[3])
               : "memory");
}

// Starts to copy a Packet from global to shared memory, past L1.
FL_DEVICE void start_copy(void* shared, const void* global) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)),
               "l"(__cvta_generic_to_global(global))
               : "memory");
}

// Waits for this thread's copies only.
FL_DEVICE void finish_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// A counter in global memory. What came before an increment is seen after a wait that counts it.

FL_DEVICE void increment(uint32_t* counter) {
  asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(__cvta_generic_to_global(counter))
               : "memory");
}

FL_DEVICE void wait_for_count(const uint32_t* counter, uint32_t target) {
  uint32_t count;
  do {
    asm volatile("ld.acquire.gpu.global.u32 %0, [%1];"
                 : "=r"(count)
                 : "l"(__cvta_generic_to_global(counter))
                 : "memory");
  } while (static_cast<int32_t>(count - target) < 0);  // Counts may wrap.
}

// An mbarrier whose phase ends once one thread has announced some bytes and they have all come.

FL_DEVICE void init_barrier(uint64_t* barrier) {
  FL_CLUSTER_ASM(
      "mbarrier.init.shared.b64 [%0], 1;\n\t"
      "fence.mbarrier_init.release.cluster;" ::"r"(shared_address(barrier)) : "memory");
}

FL_DEVICE void expect_bytes(uint64_t* barrier, uint32_t bytes) {
  FL_CLUSTER_ASM(
      "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
      "r"(bytes) : "memory");
}

FL_DEVICE void wait_for_phase(uint64_t* barrier, uint32_t parity) {
  uint32_t ended = 0;
  do {
    FL_CLUSTER_ASM(
        "{\n\t.reg .pred ended;\n\t"
        "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 ended, [%1], %2;\n\t"
        "selp.u32 %0, 1, 0, ended;\n\t}" : "=r"(ended) : "r"(shared_address(barrier)),
        "r"(parity) : "memory");
  } while (!ended);
}

// Stores a packet in the shared memory of the cluster's block `rank`, and counts its bytes at that
// block's barrier. Both addresses are given as this block's own.
FL_DEVICE void send(int rank, void* address, uint64_t* barrier, Packet packet) {
  FL_CLUSTER_ASM(
      "{\n\t.reg .u32 address, barrier;\n\t"
      "mapa.shared::cluster.u32 address, %0, %2;\n\t"
      "mapa.shared::cluster.u32 barrier, %1, %2;\n\t"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [address], {%3, %4, %5, %6}, [barrier];\n\t}" ::"r"(shared_address(address)),
      "r"(shared_address(barrier)), "r"(rank), "r"(packet[0]), "r"(packet[1]), "r"(packet[2]),
      "r"(packet[3]) : "memory");
}

// Numbers.

FL_DEVICE uint32_t bits_of(float x) { return __float_as_uint(x); }
FL_DEVICE float float_of(uint32_t bits) { return __uint_as_float(bits); }

FL_DEVICE float from_half(Half x) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(x.bits));
  return result;
}

FL_DEVICE Half to_half(float x) {
  Half result;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}

FL_DEVICE BFloat16 to_bfloat16(float x) {
  BFloat16 result;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(x));
  return result;
}

FL_DEVICE float to_tf32(float x) {
  uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return float_of(bits);
}

// Within 2 ulp, and zero once the divisor passes 2^126.
FL_INLINE float quotient(float a, float b) {
#ifdef __CUDA_ARCH__
  return __fdividef(a, b);
#else
  return a / b;
#endif
}

// The warp's c[16, 8] += a[16, 8 words] * b[8 words, 8]. A word is two 16-bit numbers, or one float
// of which the TF32 bits count. With g = lane / 4 and q = lane % 4, a lane holds
//
//   a: (row g, word q), (g + 8, q), (g, q + 4), (g + 8, q + 4)
//   b: (word q, column g), (q + 4, g)
//   c: (row g, column 2q), (g, 2q + 1), (g + 8, 2q), (g + 8, 2q + 1)
template <class T>
FL_DEVICE void mma(Quad& c, Packet a, Vector<uint32_t, 2> b) {
#define FL_MMA(shape, type)                                                           \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
  if constexpr (std::is_same_v<T, Half>) {
    FL_MMA("m16n8k16", "f16");
  } else if constexpr (std::is_same_v<T, BFloat16>) {
    FL_MMA("m16n8k16", "bf16");
  } else {
    FL_MMA("m16n8k8", "tf32");
  }
#undef FL_MMA
}

}  // namespace fl::cuda
