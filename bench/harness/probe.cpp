// What this machine can do at best. It shares no code with the package.
//
// Each exported function repeats one idealised loop on `threads` threads, and returns how much work
// that was. The caller times it.
#include <omp.h>

#include <cstdint>

#if defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

namespace {

#if defined(__AVX512F__)
constexpr int kBytes = 64;
#elif defined(__AVX2__)
constexpr int kBytes = 32;
#else
constexpr int kBytes = 16;
#endif
constexpr int kLanes = kBytes / 4;

using Floats = float __attribute__((vector_size(kBytes)));
using Ints = std::int32_t __attribute__((vector_size(kBytes)));

// Makes the compiler forget what a register holds, at no cost.
template <class Vector>
inline void hide(Vector& value) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+v"(value));
#endif
}

// Covers a latency of 6 cycles on 2 pipes, or of 4 on 4 pipes where there are 32 registers.
#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kSums = 24;
#else
constexpr int kSums = 12;
#endif

// Returns the operations done, where `accumulate` sums `depth` products into each lane.
template <class Sum, class Accumulate>
double products(int threads, long repeats, int depth, Accumulate accumulate) {
#pragma omp parallel num_threads(threads)
  {
    Sum sums[kSums] = {};
    Sum a = Sum{} + 1;
    for (long i = 0; i < repeats; ++i) {
#pragma GCC unroll kSums
      for (Sum& sum : sums) {
        hide(a);
        sum = accumulate(sum, a);
        hide(sum);
      }
    }
  }
  return 2.0 * depth * kLanes * kSums * repeats * threads;
}

// e^x as 2^n times a polynomial of degree 5, the least that reaches float32's accuracy.
inline Floats exponential(Floats x) {
  constexpr float kRound = 0x1.8p23f;
  const Floats limit = Floats{} + 20.0f;
  x = x < limit ? x : limit;
  const Floats shifted = x * 1.44269504f + kRound;
  const Floats r = x - (shifted - kRound) * 0.69314718f;
  const Floats r2 = r * r;
  const Floats p = (r + 1.0f) + r2 * ((r * 0.166665f + 0.49999f) + r2 * (r * 0.00831f + 0.04189f));
  return (Floats)((Ints)p + ((Ints)shifted << 23));
}

// `kCells` cells at their cheapest: five exponentials, and two divisions by common denominators. It
// does without the care for tiny and huge inputs that a real one needs. Short passes over all the
// cells keep many in flight. The gates come with their signs and factors already applied.
template <int kCells>
inline void update(const Floats (&gates)[kCells][4], Floats (&c)[kCells], Floats (&h)[kCells]) {
  Floats e[kCells][4], squashed[kCells];
  for (int v = 0; v < kCells; ++v) {
    for (int gate = 0; gate < 4; ++gate) e[v][gate] = exponential(gates[v][gate]) + 1.0f;
  }
  for (int v = 0; v < kCells; ++v) {
    const auto [i, f, g, o] = e[v];
    c[v] = (c[v] * (i * g) + (g - 2.0f) * f) / (i * g * f);
  }
  for (int v = 0; v < kCells; ++v) squashed[v] = exponential(c[v] + c[v]);
  for (int v = 0; v < kCells; ++v) h[v] = (squashed[v] - 1.0f) / (e[v][3] * squashed[v] + e[v][3]);
}

}  // namespace

extern "C" {

double float32_products(int threads, long repeats) {
  return products<Floats>(threads, repeats, 1, [](Floats sum, Floats a) { return sum + a * a; });
}

// The narrow formats fall back to float32's rate where the CPU has no dot product for them.
double bfloat16_products(int threads, long repeats) {
#if defined(__AVX512BF16__)
  return products<Floats>(threads, repeats, 2, [](Floats sum, Floats a) {
    return (Floats)_mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)a);
  });
#else
  return float32_products(threads, repeats);
#endif
}

double int8_products(int threads, long repeats) {
#if defined(__AVX512VNNI__)
  return products<Ints>(threads, repeats, 4, [](Ints sum, Ints a) {
    asm("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(a));  // GCC 12 copies the intrinsic's operands.
    return sum;
  });
#elif defined(__AVX2__) && !defined(__AVX512F__)
  return products<Ints>(threads, repeats, 4, [](Ints sum, Ints a) {
    const __m256i pairs = _mm256_maddubs_epi16((__m256i)a, (__m256i)a);
    return sum + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
  });
#elif defined(__ARM_FEATURE_DOTPROD)
  return products<Ints>(threads, repeats, 4, [](Ints sum, Ints a) {
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)a, (int8x16_t)a);
  });
#else
  return float32_products(threads, repeats);
#endif
}

// Independent cells, with their gates in L1. Returns the units updated.
double cells(int threads, long repeats) {
  constexpr int kVectors = 32;
#pragma omp parallel num_threads(threads)
  {
    Floats z[kVectors][4], c[kVectors] = {}, h[kVectors];
    for (auto& gates : z)
      for (Floats& gate : gates) gate = Floats{} + 0.3f;
    for (long i = 0; i < repeats; ++i) {
      update(z, c, h);
      asm volatile("" : : "r"(z), "r"(c), "r"(h) : "memory");
    }
  }
  return 1.0 * kLanes * kVectors * repeats * threads;
}

// Each thread reads its own share of `bytes`, which must be aligned to a vector. With `alternate`,
// every other sweep runs backwards, and so starts on what is still in the nearer cache.
double reads(int threads, long repeats, const void* data, long bytes, int alternate) {
  constexpr int kStreams = 4, kRun = 4;  // Several streams keep more prefetches in flight.
  const long blocks = bytes / (kBytes * kStreams * kRun * threads);
#pragma omp parallel num_threads(threads)
  {
    const long stream = blocks * kRun;
    const Ints* share = static_cast<const Ints*>(data) + omp_get_thread_num() * kStreams * stream;
    for (long i = 0; i < repeats; ++i) {
      const bool backwards = alternate && i % 2;
      const long stride = backwards ? -kRun : kRun;
      const Ints* block = backwards ? share + stream - kRun : share;
      for (long b = 0; b < blocks; ++b, block += stride) {
#pragma GCC unroll 16
        for (int v = 0; v < kStreams * kRun; ++v) {
          Ints value = block[v / kRun * stream + v % kRun];
          hide(value);
        }
      }
      asm volatile("" : : : "memory");
    }
  }
  return 1.0 * kBytes * kStreams * kRun * blocks * repeats * threads;
}

// The chain that no parallelism shortens: spread a unit of h over the lanes, multiply, sum a tree
// `depth` deep, and run the cell. One core, so no hand-over. Returns the steps taken.
double dependent_steps(int /*threads*/, long repeats, int depth) {
  Floats h[1] = {Floats{} + 0.1f}, c[1] = {}, weight = Floats{} + 0.5f, term = Floats{} + 0.01f;
  for (long i = 0; i < repeats; ++i) {
    hide(weight);
    Floats sum = h[0][0] * weight;
    for (int level = 0; level < depth; ++level) sum += term;
    Floats z[1][4] = {{sum, sum, sum, sum}};
    for (Floats& gate : z[0]) hide(gate);
    update(z, c, h);
    hide(h[0]);
  }
  return repeats;
}

}  // extern "C"
