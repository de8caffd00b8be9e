#include "scheduler.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/masks.h"

namespace emulator {
namespace {

using fl::cuda::kThreads;
using fl::cuda::Packet;

// ucontext only starts a fiber: swapcontext would make a system call at every switch.
using Registers = void* [5];

[[noreturn, gnu::noinline]] void jump(Registers target) { __builtin_longjmp(target, 1); }

[[gnu::noipa]] void switch_to(Registers from, Registers to) {
  if (!__builtin_setjmp(from)) jump(to);
}

struct Fiber : Thread {
  static constexpr size_t kStackBytes = 128 << 10;  // Room for a sanitizer's report.

  ~Fiber() { munmap(stack, kStackBytes); }

  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  Registers registers;
};

std::vector<std::unique_ptr<Fiber>> fibers;  // Kept from launch to launch.
std::vector<Fiber*> ready;
std::vector<std::function<const char*()>> events;
Registers scheduler;
Fiber* current;
Grid* grid;
std::string failure;
uint64_t draws;

size_t below(size_t limit) { return (fl::scramble(draws++) >> 32) * limit >> 32; }

template <class T>
T take(std::vector<T>& items, size_t index) {
  std::swap(items[index], items.back());
  T item = std::move(items.back());
  items.pop_back();
  return item;
}

template <class T>
void shuffle(std::vector<T>& items) {
  for (size_t size = items.size(); size > 1; --size) std::swap(items[size - 1], items[below(size)]);
}

// Mostly the thread that woke last, so that some warps and blocks run far ahead of others. Null if
// nothing more can happen.
Fiber* choose_next() {
  const size_t luck = below(256);
  while (!events.empty() && (ready.empty() || luck >= 224)) {
    if (const char* message = take(events, below(events.size()))()) failure = message;
    if (!failure.empty()) return nullptr;
    if (!ready.empty()) break;
  }
  return ready.empty() ? nullptr : take(ready, luck ? ready.size() - 1 : below(ready.size()));
}

void yield() {
  Fiber* const self = current;
  current = choose_next();
  switch_to(self->registers, current ? current->registers : scheduler);
}

void fiber_main() {
  switch_to(current->registers, scheduler);
  for (;;) {
    grid->launch.kernel();
    if (!current->copies.empty()) fault("a thread exited with copies in flight");
    --current->block->running;
    yield();
  }
}

[[gnu::noipa]] void add_fiber() {
  current = fibers.emplace_back(std::make_unique<Fiber>()).get();
  const size_t stagger = fibers.size() * 5 % 64 * 64;  // Stacks in line would share cache sets.
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {.ss_sp = current->stack, .ss_size = Fiber::kStackBytes - stagger};
  makecontext(&context, fiber_main, 0);
  if (!__builtin_setjmp(scheduler)) setcontext(&context);
}

void run_blocks(const Launch& launch, int first, int count) {
  Grid shared{launch};
  grid = &shared;
  std::vector<Block> blocks(count);
  while (fibers.size() < blocks.size() * kThreads) add_fiber();
  for (int b = 0; b < count; ++b) {
    Block& block = blocks[b];
    block.index = first + b;
    block.cluster = &blocks[b - b % std::max(launch.cluster, 1)];
    // All ones is NaN in every floating-point type.
    block.shared.reset(new Packet[fl::ceil_div(launch.shared_bytes, sizeof(Packet))]);
    std::memset(block.shared.get(), 0xff, launch.shared_bytes);
    for (int index = 0; index < kThreads; ++index) {
      Fiber& fiber = *fibers[b * kThreads + index];
      fiber.block = &block;
      fiber.index = index;
      ready.push_back(&fiber);
    }
  }
  shuffle(ready);
  current = choose_next();
  switch_to(scheduler, current->registers);
  for (const Block& block : blocks)
    if (block.running && failure.empty())
      failure = "deadlock: " + std::to_string(block.running) + " threads of block " +
                std::to_string(block.index) + " wait for ever";
}

}  // namespace

void Waiters::wait() {
  threads.push_back(current);
  yield();
}

void Waiters::wake_all() {
  const size_t count = threads.size(), first = below(count);
  for (size_t i = first; i < first + count; ++i)
    ready.push_back(static_cast<Fiber*>(threads[i < count ? i : i - count]));
  threads.clear();
}

std::string run(const Launch& launch) {
  const int together = launch.cooperative ? launch.blocks : std::max(launch.cluster, 1);
  std::vector<int> order(launch.blocks / together);
  std::iota(order.begin(), order.end(), 0);
  shuffle(order);
  failure.clear();
  for (size_t i = 0; i < order.size() && failure.empty(); ++i)
    run_blocks(launch, order[i] * together, together);
  if (!failure.empty()) {  // Fibers that stopped half way cannot be used again.
    ready.clear();
    events.clear();
    fibers.clear();
  }
  return failure;
}

void seed_scheduler(uint64_t seed) { draws = fl::scramble(seed); }

Thread& this_thread() { return *current; }
Grid& this_grid() { return *grid; }

void fault(const std::string& message) {
  failure = message + ", in thread " + std::to_string(current->index) + " of block " +
            std::to_string(current->block->index);
  jump(scheduler);
}

void defer(std::function<const char*()> event) { events.push_back(std::move(event)); }

}  // namespace emulator
