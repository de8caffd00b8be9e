#include "cpu/team.h"

#include <pthread.h>
#include <sched.h>

#include <algorithm>
#include <chrono>

#include "cpu/machine.h"

#ifdef _OPENMP
#include <omp.h>
#endif
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace fl::cpu {
namespace {

int64_t now_ns() {
  return std::chrono::nanoseconds(std::chrono::steady_clock::now().time_since_epoch()).count();
}

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;  // Results and operands.
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(static_cast<unsigned>(mode)); }
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void relax() { asm volatile("isb"); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t float_mode() { return 0; }
void set_float_mode(uint64_t) {}
void relax() {}
#endif

// Fading states and gradients reach denormals, which some CPUs take a hundred cycles over.
class FlushDenormals {
 public:
  FlushDenormals() { set_float_mode(saved_ | kFlushBits); }
  ~FlushDenormals() { set_float_mode(saved_); }

 private:
  const uint64_t saved_ = float_mode();
};

// Whether threads have been paying off for this caller. OpenMP's closing join waits for every
// thread, so when cores are taken, or threads sleep between short calls, one thread is faster.
// Calls earn credit for time saved and spend it on time lost; in debt, they run alone for long
// enough to make the next attempt cheap in comparison. That time grows with each debt since the
// last good record, from none, because a few calls in a row may stall on memory that is new.
class Ledger {
 public:
  bool in_debt() const { return alone_ns_ > 0; }
  void record_alone(int64_t ns) { alone_ns_ -= ns; }

  void record_shared(int64_t ns, int64_t ns_if_alone) {
    const int64_t saved = ns_if_alone - ns;
    credit_ns_ = std::min(credit_ns_ + (saved > 0 ? saved / 2 : saved), kMostCredit + ns);
    if (credit_ns_ >= kMostCredit) patience_ = 0;
    if (credit_ns_ >= 0) return;
    alone_ns_ = std::min(patience_ * (kFreshCredit - credit_ns_), kLongestAlone);
    patience_ = std::clamp<int64_t>(4 * patience_, 1, kMostPatience);
    credit_ns_ = kFreshCredit;
  }

 private:
  static constexpr int64_t kFreshCredit = 300'000;    // Covers waking a sleeping thread.
  static constexpr int64_t kMostCredit = 10'000'000;  // Covers a stray time slice.
  static constexpr int64_t kLongestAlone = 1'000'000'000;
  static constexpr int64_t kMostPatience = 16;

  int64_t credit_ns_ = kFreshCredit, alone_ns_ = 0;
  int64_t patience_ = 0;  // Time alone for each unit of time lost.
};

thread_local Ledger ledger;

void run_alone(Team& team, void (*program)(void*, Worker&), void* context) {
  const FlushDenormals flush;
  Worker worker(team, 0, true);
  program(context, worker);
}

#ifdef _OPENMP
// A child of fork() would wait forever for the parent's idle threads, so they are let go first.
// LLVM's runtime sees to this itself.
#ifndef KMP_VERSION_MAJOR
[[maybe_unused]] const int kForkHandler =
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
#endif

#ifdef __linux__
int current_core() { return sched_getcpu(); }

// Moves this thread if it is on `core`. Where it may run stays as it was.
void leave_core(int core) {
  cpu_set_t allowed;
  if (current_core() != core || sched_getaffinity(0, sizeof allowed, &allowed) != 0) return;
  cpu_set_t others = allowed;
  CPU_CLR(core, &others);
  if (sched_setaffinity(0, sizeof others, &others) == 0)
    sched_setaffinity(0, sizeof allowed, &allowed);
}
#else
int current_core() { return 0; }
void leave_core(int) {}
#endif

// Linux often wakes a thread on its waker's core, even beside an idle one. There each of the two
// would spin in OpenMP's barrier through the other's time slice, which costs milliseconds. So the
// caller yields wherever such a thread may be waiting, and the thread moves as soon as it runs.
void run_shared(Team& team, Arena& arena, void (*program)(void*, Worker&), void* context) {
  constexpr int64_t kLikelyAwakeNs = 50'000;
  thread_local int64_t last_end = 0;
  const auto fresh = [](int64_t) { return Progress{}; };
  team.crews = arena.make<Progress>(team.shape.crews, fresh);
  team.slices = arena.make<Progress>(team.shape.size(), fresh);
  const int64_t start = now_ns();
  const int callers_core = current_core();
  alignas(kOwnLines) std::atomic<int> arrived = 1;
  double ns_if_alone = 0;
#pragma omp parallel num_threads(team.shape.size())
  {
    const int thread = omp_get_thread_num(), threads = omp_get_num_threads();
    if (thread > 0) {
      leave_core(callers_core);
      ++arrived;
    } else if (start - last_end > kLikelyAwakeNs) {
      sched_yield();
    }
    const int64_t begin = thread == 0 ? now_ns() : 0;
    const FlushDenormals flush;
    Worker worker(team, thread, threads == 1);
    program(context, worker);
    if (thread == 0) {
      const auto own = static_cast<double>(worker.own_work + 1);
      const double share =
          (own + static_cast<double>(worker.others_work)) / (own * team.shape.size());
      ns_if_alone =
          static_cast<double>(now_ns() - begin - worker.stalled_ns) / std::min(share, 1.0);
      while (worker.others_work > 0 && arrived < threads) sched_yield();
    }
  }
  last_end = now_ns();
  ledger.record_shared(last_end - start, static_cast<int64_t>(ns_if_alone));
}
#else
void run_shared(Team& team, Arena&, void (*program)(void*, Worker&), void* context) {
  run_alone(team, program, context);
}
#endif

}  // namespace

bool Worker::finishes_soon(const Ticket& done, uint64_t value) {
  for (int spin = 0; spin < 64; ++spin, relax())
    if (reached(done, value)) return true;
  return false;
}

void Worker::wait(const Ticket& ticket, uint64_t value) {
  for (int spin = 0; spin < 1024; ++spin, relax())
    if (reached(ticket, value)) return;
  // The holder may be waiting for this very core.
  const int64_t start = now_ns();
  while (!reached(ticket, value) && !cancelled()) {
    sched_yield();
    if (polls_) poll();
  }
  stalled_ns += now_ns() - start;
}

void Worker::poll() {
  constexpr int64_t kInterval = 100'000'000;
  unpolled_ = 0;
  const int64_t now = now_ns();
  if (polled_ns_ == 0) polled_ns_ = now;
  if (now - polled_ns_ < kInterval || team_.error) return;
  polled_ns_ = now;
  const uint64_t mode = float_mode();
  set_float_mode(mode & ~kFlushBits);
  try {
    team_.poll();
  } catch (const std::exception&) {
    team_.error = std::current_exception();
    team_.settle(Course::kCancelled);
  }
  set_float_mode(mode);
}

void run_team(TeamShape shape, Arena& arena, Poll poll, void (*program)(void*, Worker&),
              void* context) {
  Team team{shape, poll};
  if (ledger.in_debt() && !shape.insists) {
    const int64_t start = now_ns();
    run_alone(team, program, context);
    ledger.record_alone(now_ns() - start);
  } else if (shape.size() == 1) {
    run_alone(team, program, context);
  } else {
    run_shared(team, arena, program, context);
  }
  if (team.error) std::rethrow_exception(team.error);
}

double meeting_cycles(double work_cycles) {
  constexpr double kNear = 250, kFar = 2500, kCyclesPerNs = 4, kWorkPerMeasurement = 3e7;
  constexpr int kPhases = 8;
  thread_local double cycles = kNear, unmeasured = 0;

  if ((unmeasured += work_cycles) < kWorkPerMeasurement) return cycles;
  unmeasured = 0;
  double& result = cycles;
  Arena arena;
  run_team({1, 2}, arena, nullptr, [&](Worker& worker) {
    worker.each_crew([&](int) {
      for (int round = 0; round < 3; ++round) {
        const int64_t start = now_ns(), covered = worker.others_work;
        for (int n = 0; n < kPhases; ++n) worker.phase(0, [](int) {});
        if (&result != &cycles || worker.others_work != covered) continue;
        const double measured = static_cast<double>(now_ns() - start) * kCyclesPerNs / kPhases;
        result = std::clamp(measured, kNear, kFar);
      }
    });
  });

  return cycles;
}

int paying_threads() { return ledger.in_debt() ? 1 : max_threads(); }

int max_threads() {
#ifdef _OPENMP
  return std::min(omp_get_max_threads(), machine().quota);
#else
  return 1;
#endif
}

}  // namespace fl::cpu
