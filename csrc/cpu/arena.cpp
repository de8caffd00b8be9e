#include "cpu/arena.h"

#include <utility>

#include "core/error.h"

namespace fl::cpu {
namespace {

constexpr int64_t kMostKept = kHugePage;

// What this thread's recent calls needed.
struct History {
  void record(int64_t bytes) {
    constexpr int kPatience = 16;
    small_calls = bytes < most / 2 ? small_calls + 1 : 0;
    if (bytes <= most && small_calls < kPatience) return;
    most = bytes;
    small_calls = 0;
  }

  Block kept;
  int64_t keep = 0;  // The size that `kept` should have.
  int64_t most = 0;  // Of the calls that needed more than can be kept.
  int small_calls = 0;
};

thread_local History history;

}  // namespace

void refuse_size() { fail(Fault::kMemory, "the call needs more working memory than can exist"); }

// The block is moved out for the call, since a signal handler may start another on this thread.
Arena::Arena() {
  History& mine = history;
  kept_ = std::move(mine.kept);
  if (const int64_t size = std::exchange(mine.keep, 0); size > kept_.size()) {
    kept_ = {};
    kept_ = Block::for_cache(size);
  }
  next_ = kept_.data();
  left_ = kept_.size();
}

Arena::~Arena() {
  History& mine = history;
  if (taken_ >= kMostKept) {
    mine.record(taken_);
    mine.keep = kMostKept;
  } else if (taken_ >= kept_.size()) {
    mine.keep = taken_ + kCacheLine;
  }
  mine.kept = std::move(kept_);
}

// One block of the same size serves forward and backward alike, so it is always found waiting.
char* Arena::take_beyond(int64_t bytes) {
  const int64_t most = history.most;
  if (large_.data() || taken_ < kMostKept || bytes > most)
    return overflow_.emplace_back(bytes).data();
  large_ = Block(most + kCacheLine);
  next_ = large_.data() + bytes;
  left_ = large_.size() - bytes;
  return large_.data();
}

}  // namespace fl::cpu
