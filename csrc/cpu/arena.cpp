#include "cpu/arena.h"

#include <algorithm>

#include "core/error.h"

namespace fl::cpu {
namespace {

constexpr int64_t kMostKept = 8 << 20;

thread_local Block kept;
thread_local int64_t wanted_size = 0;

}  // namespace

void refuse_size() { fail(Fault::kMemory, "the call needs more working memory than can exist"); }

// The block is moved out for the call, since a signal handler may start another on this thread.
Arena::Arena() : block_(std::move(kept)) {
  if (const int64_t size = wanted_size; size > block_.size()) {
    wanted_size = 0;
    block_ = {};
    block_ = Block::for_cache(size);
  }
}

Arena::~Arena() {
  if (!overflow_.empty()) wanted_size = std::min(wanted_ + kCacheLine, kMostKept);
  kept = std::move(block_);
}

char* Arena::take_block(int64_t bytes) { return overflow_.emplace_back(bytes).data(); }

}  // namespace fl::cpu
