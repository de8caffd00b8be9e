// Chooses the instruction set at run time.
#include <atomic>

#include "core/error.h"
#include "cpu/backend.h"
#include "cpu/kernels.h"

namespace fl::cpu {

extern const Target baseline, avx2, avx512, neon;

namespace {

struct Choice {
  const char* name;
  Target target;
};

std::vector<Choice> detect() {
#if defined(__x86_64__)
  __builtin_cpu_init();
  std::vector<Choice> found = {{"baseline", baseline}};
  // Every CPU with these two has F16C, which not every compiler can ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return found;
  found.push_back({"avx2", avx2});
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl"))
    return found;
  found.push_back({"avx512", avx512});
  return found;
#elif defined(__aarch64__)
  return {{"neon", neon}};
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
