// Chooses the instruction set at run time.
#include <atomic>

#include "core/error.h"
#include "cpu/backend.h"
#include "cpu/kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace fl::cpu {

extern const Target baseline, avx2, avx512, neon;
extern const ProductKernel<float> avx2_int8, avx512_int8, avx512_bfloat16, avx512_winograd,
    neon_int8, neon_bfloat16;

namespace {

struct Choice {
  const char* name;
  Target target;
};

// Adds a choice that is the last one with a better product for `format`.
[[maybe_unused]] void extend(std::vector<Choice>& found, const char* name, Format format,
                             const ProductKernel<float>& product) {
  found.push_back({name, found.back().target});
  found.back().target.f32.products[static_cast<int>(format)] = product;
}

#if defined(__x86_64__)
// No flag says so. From Zen 5 on, AMD's cores add in two pipes while they multiply in two others.
bool has_idle_adders() {
  unsigned a, b, c, d;
  return __builtin_cpu_is("amd") && __get_cpuid(1, &a, &b, &c, &d) &&
         (a >> 8 & 0xf) + (a >> 20 & 0xff) >= 0x1a;
}
#endif

std::vector<Choice> detect() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  std::vector<Choice> found = {{"baseline", baseline}};
  // Every CPU with these two has F16C. Not every compiler can ask about that, or about AVX-VNNI.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back({"avx2", avx2});
  if (unsigned a, b, c, d; __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a >> 4 & 1))
    extend(found, "avx2_vnni", Format::kInt8, avx2_int8);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return found;
  found.push_back({"avx512", avx512});
  if (__builtin_cpu_supports("avx512vnni"))
    extend(found, "avx512_vnni", Format::kInt8, avx512_int8);
  if (__builtin_cpu_supports("avx512bf16"))
    extend(found, "avx512_bf16", Format::kBFloat16, avx512_bfloat16);
  // Any of these CPUs runs it, but the default is the last.
  extend(found, "avx512_winograd", Format::kBalanced, avx512_winograd);
  if (!has_idle_adders()) std::swap(found.back(), found.end()[-2]);
  return found;
#elif defined(__aarch64__)
  std::vector<Choice> found = {{"neon", neon}};
#ifdef __linux__
  constexpr unsigned long kDotProduct = 1 << 20, kBFloat16 = 1 << 14;  // Newer than some headers.
  if (getauxval(AT_HWCAP) & kDotProduct) extend(found, "neon_dot", Format::kInt8, neon_int8);
  if (getauxval(AT_HWCAP2) & kBFloat16)
    extend(found, "neon_bf16", Format::kBFloat16, neon_bfloat16);
#endif
  return found;
#else
  return {{"baseline", baseline}};
#endif
}

// Never freed, since daemon threads may still be in a call while the process exits.
const std::vector<Choice>& choices = *new std::vector(detect());
std::atomic<const Choice*> chosen = &choices.back();

}  // namespace

template <>
const Kernels<float>& kernels() {
  return chosen.load()->target.f32;
}

template <>
const Kernels<double>& kernels() {
  return chosen.load()->target.f64;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const Choice& choice : choices) names.emplace_back(choice.name);
  return names;
}

std::string instruction_set() { return chosen.load()->name; }

void use_instruction_set(const std::string& name) {
  std::string names;
  for (const Choice& choice : choices) {
    if (choice.name == name) return chosen.store(&choice);
    names.append(names.empty() ? "" : ", ").append(choice.name);
  }
  fail(Fault::kValue, "this CPU runs ", names, ", got '", name, "'");
}

}  // namespace fl::cpu
