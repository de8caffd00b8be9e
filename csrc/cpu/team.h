// Threads that wait for claimed work, never for each other to arrive.
//
// A team is divided into crews, which work independently, and a crew into slices, which meet after
// every phase. Each slice has a thread of its own, whose cache keeps that slice's weights, but any
// thread runs a slice that nobody has claimed. So results do not depend on which threads turn up.
//
// Every thread runs the same program, and one that comes late replays it, skipping what is done.
// Hence a program keeps all of its writes inside phases, and its control flow reads nothing that a
// phase writes.
#pragma once

#include <atomic>
#include <exception>

#include "cpu/arena.h"
#include "cpu/backend.h"

namespace fl::cpu {

struct TeamShape {
  int size() const { return crews * slices; }
  int crews = 1, slices = 1;
  bool insists = false;  // On threads even where they do not pay, for tests.
};

// A ticket orders phases across a call: the job in the high bits, its phase in the low 36.
struct alignas(kOwnLines) Ticket {
  std::atomic<uint64_t> value = 0;
};

struct Progress {
  Ticket claimed, done;  // Apart, so that watching one does not slow down writing the other.
};

enum class Course { kOpen, kCancelled, kCommitted };

struct Team {
  // Returns whether the course is the one asked for. The first to ask decides.
  bool settle(Course wanted) {
    Course seen = Course::kOpen;
    return course.compare_exchange_strong(seen, wanted) || seen == wanted;
  }

  TeamShape shape;
  Poll poll;
  Progress* crews = nullptr;
  Progress* slices = nullptr;
  std::atomic<Course> course = Course::kOpen;
  std::exception_ptr error;
};

class Worker {
 public:
  Worker(Team& team, int thread, bool alone)
      : team_(team),
        polls_(thread == 0 && team.poll),
        alone_(alone),
        home_crew_(thread / team.shape.slices),
        home_slice_(thread % team.shape.slices) {}

  // Runs program(crew) for every crew, and returns when all have finished.
  template <class Program>
  void each_crew(Program program) {
    const uint64_t job = ++jobs_;
    const int crews = team_.shape.crews;
    for (int turn = 0; turn < crews; ++turn) {
      crew_ = home_crew_ + turn - (home_crew_ + turn < crews ? 0 : crews);
      phase_ = job << 36;
      if (alone_ || crews == 1) {
        program(crew_);
        continue;
      }
      Progress& crew = team_.crews[crew_];
      if (turn > 0 && !covering_ && finishes_soon(crew.done, job)) continue;
      const bool mine = claim(crew, job);
      if (turn > 0) covering_ = mine;
      if (!mine && (turn > 0 || team_.shape.slices == 1)) continue;
      program(crew_);
      advance(crew.done, job);
    }
    if (!alone_ && crews > 1)
      for (int crew = 0; crew < crews; ++crew) await(team_.crews[crew].done, job);
  }

  // Inside a program: runs work(slice) for every slice of the crew, and returns when all have
  // finished. `operations` is roughly what one slice does, and paces the polling.
  template <class Work>
  void phase(int64_t operations, Work work) {
    if (polls_ && (unpolled_ += operations + kPhaseOperations) > kOperationsPerPoll) poll();
    if (cancelled()) return;
    const int slices = team_.shape.slices;
    ++phase_;
    for (int turn = 0; turn < slices; ++turn) {
      if (alone_ || slices == 1) {
        work(phase_ % 2 ? turn : slices - 1 - turn);  // The last one is still in cache.
        count_work(turn);
        continue;
      }
      const int slice = home_slice_ + turn - (home_slice_ + turn < slices ? 0 : slices);
      Progress& progress = team_.slices[crew_ * slices + slice];
      if (turn > 0 && !covering_ && finishes_soon(progress.done, phase_)) continue;
      const bool mine = claim(progress, phase_);
      if (turn > 0) covering_ = mine;
      if (!mine) continue;
      work(slice);
      progress.done.value.store(phase_, std::memory_order_release);
      count_work(turn);
    }
    if (!alone_ && slices > 1)
      for (int slice = 0; slice < slices; ++slice)
        await(team_.slices[crew_ * slices + slice].done, phase_);
  }

  // One job of one phase: work(part, parts) for every part of the whole team.
  template <class Work>
  void each_part(Work work) {
    const TeamShape shape = team_.shape;
    each_crew([&](int crew) {
      phase(0, [&](int slice) { work(crew * shape.slices + slice, shape.size()); });
    });
  }

  // Once true, phases do nothing, and long loops should end.
  bool cancelled() const {
    return team_.course.load(std::memory_order_relaxed) == Course::kCancelled;
  }

  // If true, every later phase runs, and a signal's exception comes after the last.
  bool commit() { return team_.settle(Course::kCommitted); }

  // For judging whether threads paid: time lost in long waits, and whose work this thread did.
  int64_t stalled_ns = 0, own_work = 0, others_work = 0;

 private:
  static constexpr int64_t kPhaseOperations = 1 << 12, kOperationsPerPoll = 1 << 27;

  static bool reached(const Ticket& ticket, uint64_t value) {
    return ticket.value.load(std::memory_order_acquire) >= value;
  }
  static bool advance(Ticket& ticket, uint64_t value) {
    uint64_t seen = ticket.value.load(std::memory_order_relaxed);
    while (seen < value)
      if (ticket.value.compare_exchange_weak(seen, value, std::memory_order_acq_rel)) return true;
    return false;
  }
  static bool claim(Progress& progress, uint64_t value) { return advance(progress.claimed, value); }

  void await(const Ticket& ticket, uint64_t value) {
    if (!reached(ticket, value)) wait(ticket, value);
  }
  void count_work(int turn) { ++(turn == 0 && crew_ == home_crew_ ? own_work : others_work); }

  static bool finishes_soon(const Ticket& done, uint64_t value);
  void wait(const Ticket& ticket, uint64_t value);
  void poll();

  Team& team_;
  const bool polls_, alone_;
  const int home_crew_, home_slice_;
  int crew_ = 0;
  bool covering_ = false;  // Whether the last slice or crew tried was unclaimed.
  uint64_t jobs_ = 0, phase_ = 0;
  int64_t unpolled_ = 0, polled_ns_ = 0;
};

// max_threads(), or 1 while threads have been costing this caller more than they save.
int paying_threads();

// The cycles that an empty phase takes. It varies fivefold with where the cores are, and a virtual
// machine's cores move, so it is measured again whenever callers have announced enough work.
double meeting_cycles(double work_cycles);

void run_team(TeamShape shape, Arena& arena, Poll poll, void (*program)(void*, Worker&),
              void* context);

// Runs program(worker) on up to shape.size() threads, with denormals flushed. It must not throw.
template <class Program>
void run_team(TeamShape shape, Arena& arena, Poll poll, Program program) {
  const auto call = [](void* context, Worker& worker) {
    (*static_cast<Program*>(context))(worker);
  };
  run_team(shape, arena, poll, call, &program);
}

}  // namespace fl::cpu
