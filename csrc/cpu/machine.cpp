#include "cpu/machine.h"

#include <unistd.h>

#include <algorithm>
#include <climits>
#include <fstream>

namespace fl::cpu {
namespace {

int64_t l2_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  if (const long bytes = sysconf(_SC_LEVEL2_CACHE_SIZE); bytes > 0) return bytes;
#endif
  return 1 << 20;  // Arm's C library does not say, and its server cores have at least this.
}

// OpenMP counts the cores it may run on, but a container is often held to a fraction of their time.
int quota() {
  int64_t allowed = 0, period = 0;
  if (!(std::ifstream("/sys/fs/cgroup/cpu.max") >> allowed >> period)) {
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_quota_us") >> allowed;
    std::ifstream("/sys/fs/cgroup/cpu/cpu.cfs_period_us") >> period;
  }
  if (allowed <= 0 || period <= 0) return INT_MAX;
  return static_cast<int>(std::clamp<int64_t>(allowed / period, 1, INT_MAX));
}

const Machine kMachine{l2_bytes(), quota()};

}  // namespace

const Machine& machine() { return kMachine; }

}  // namespace fl::cpu
