#include "cpu/arena.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "core/error.h"

namespace fl::cpu {
namespace {

constexpr int64_t kHugePage = 2 << 20;
constexpr int64_t kMostKept = 128 << 20;

// From here up a block is mapped. One huge page is then worth its padding, since its contiguous
// physical addresses spread evenly over L2, where small pages collide long before it is full.
constexpr int64_t kLeastMapped = 256 << 10;

thread_local Block kept;
thread_local int64_t wanted_size = 0;

[[noreturn]] void refuse(int64_t bytes) {
  fail(Fault::kMemory, "could not allocate ", bytes, " bytes of working memory");
}

}  // namespace

void refuse_size() { fail(Fault::kMemory, "the call needs more working memory than can exist"); }

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<intptr_t>(data);
  const int64_t begin = round_up(address, kHugePage),
                end = (address + bytes) / kHugePage * kHugePage;
  if (end > begin) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

Block::Block(int64_t bytes) {
  bytes = round_up(std::max<int64_t>(bytes, 1), kCacheLine);
  if (bytes < kLeastMapped) {
    data_ = {static_cast<char*>(std::aligned_alloc(kCacheLine, bytes)), {bytes}};
    if (!data_) refuse(bytes);
    return;
  }
  bytes = round_up(bytes, kHugePage);
  void* mapping =
      mmap(nullptr, bytes + kHugePage, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) refuse(bytes);
  const int64_t skipped = -reinterpret_cast<intptr_t>(mapping) & (kHugePage - 1);
  char* data = static_cast<char*>(mapping) + skipped;
  if (skipped) munmap(mapping, skipped);
  munmap(data + bytes, kHugePage - skipped);
  prefer_huge_pages(data, bytes);
  data_ = {data, {bytes}};
}

void Block::Release::operator()(char* data) const {
  if (size < kLeastMapped) return std::free(data);
  munmap(data, size);
}

// The block is moved out for the call, since a signal handler may start another on this thread.
Arena::Arena() : block_(std::move(kept)) {
  if (const int64_t size = wanted_size; size > block_.size()) {
    wanted_size = 0;
    block_ = {};
    block_ = Block(size);
  }
}

Arena::~Arena() {
  if (!overflow_.empty()) wanted_size = std::min(wanted_ + kCacheLine, kMostKept);
  kept = std::move(block_);
}

char* Arena::overflow(int64_t bytes) { return overflow_.emplace_back(bytes).data(); }

}  // namespace fl::cpu
