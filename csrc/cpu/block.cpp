#include "cpu/block.h"

#include <pthread.h>
#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>
#include <mutex>

#include "core/error.h"

namespace fl::cpu {
namespace {

// Advice covers the whole huge pages inside the range.
[[maybe_unused]] void advise(void* data, int64_t bytes, int advice) {
  const auto address = reinterpret_cast<intptr_t>(data);
  const int64_t begin = round_up(address, kHugePage),
                end = (address + bytes) / kHugePage * kHugePage;
  if (end > begin) madvise(reinterpret_cast<void*>(begin), end - begin, advice);
}

struct Span {
  char* data;
  int64_t size;
};

constexpr int64_t kPage = 64 << 10;  // A multiple of every system's.

Span map(int64_t bytes) {
  bytes = round_up(bytes, kPage);
  const int64_t alignment = bytes >= kHugePage ? kHugePage : kPage;
  void* mapping =
      mmap(nullptr, bytes + alignment, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return {};
  const int64_t skipped = -reinterpret_cast<intptr_t>(mapping) & (alignment - 1);
  char* data = static_cast<char*>(mapping) + skipped;
  if (skipped) munmap(mapping, skipped);
  munmap(data + bytes, alignment - skipped);
  prefer_huge_pages(data, bytes);
  return {data, bytes};
}

class Pool {
 public:
  Span take(int64_t bytes) {
    const std::lock_guard lock(mutex);
    ++requests_;
    while (count_ > 0 && requests_ - waiting_[0].since > kPatience) drop_oldest();
    int best = -1;
    for (int n = 0; n < count_; ++n) {
      const int64_t size = waiting_[n].span.size;
      if (size >= bytes && size <= bytes + bytes / 4 + kPage &&
          (best < 0 || size <= waiting_[best].span.size))
        best = n;
    }
    const Span span = best >= 0 ? remove(best) : fresh(bytes);
    most_live_ = std::max(most_live_, live_ += span.size);
    return span;
  }

  void give(Span span) {
#ifdef MADV_FREE
    // Lets the system take the pages back if it runs short.
    if (span.size >= kLeastReclaimable) advise(span.data, span.size, MADV_FREE);
#endif
    const std::lock_guard lock(mutex);
    live_ -= span.size;
    if (span.size > kMostWaiting) return void(munmap(span.data, span.size));
    while (count_ == kSlots || waiting_bytes_ + span.size > kMostWaiting) drop_oldest();
    waiting_[count_++] = {span, requests_};
    waiting_bytes_ += span.size;
  }

  void clear() {
    const std::lock_guard lock(mutex);
    while (count_ > 0) drop_oldest();
    most_live_ = live_;
  }

  std::mutex mutex;

 private:
  static constexpr int kSlots = 64;
  static constexpr int64_t kPatience = 256;  // Requests that a block waits through.
  static constexpr int64_t kMostWaiting = int64_t{1} << 30, kLeastReclaimable = 32 << 20;

  Span fresh(int64_t bytes) {
    while (count_ > 0 && live_ + waiting_bytes_ + bytes > most_live_ + most_live_ / 8)
      drop_oldest();
    Span span = map(bytes);
    for (; !span.data && count_ > 0; span = map(bytes)) drop_oldest();
    return span;
  }

  Span remove(int index) {
    const Span span = waiting_[index].span;
    std::copy(waiting_ + index + 1, waiting_ + count_, waiting_ + index);
    --count_;
    waiting_bytes_ -= span.size;
    return span;
  }

  void drop_oldest() {
    const Span span = remove(0);
    munmap(span.data, span.size);
  }

  struct {
    Span span;
    int64_t since;
  } waiting_[kSlots] = {};
  int count_ = 0;
  int64_t requests_ = 0, waiting_bytes_ = 0, live_ = 0, most_live_ = 0;
};

Pool& pool = *new Pool;  // Never freed, since arrays may outlive static destructors.

[[maybe_unused]] const int kForkHandler = pthread_atfork(
    [] { pool.mutex.lock(); }, [] { pool.mutex.unlock(); }, [] { pool.mutex.unlock(); });

}  // namespace

Block::Block(int64_t bytes) {
  bytes = round_up(std::max<int64_t>(bytes, 1), kCacheLine);
  const Span span = kSanitized || bytes < kLeastRecycled
                        ? Span{static_cast<char*>(std::aligned_alloc(kCacheLine, bytes)), bytes}
                        : pool.take(bytes);
  if (!span.data) fail(Fault::kMemory, "could not allocate ", bytes, " bytes");
  data_ = {span.data, {span.size}};
}

void Block::Release::operator()(char* data) const {
  kSanitized || size < kLeastRecycled ? std::free(data) : pool.give({data, size});
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  advise(data, bytes, MADV_HUGEPAGE);
#endif
}

void release_memory() { pool.clear(); }

}  // namespace fl::cpu
