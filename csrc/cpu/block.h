// Large blocks of memory, recycled.
//
// The system clears each fresh page at its first touch, which costs a training step a fifth of its
// time. So freed blocks wait for the next request of about their size. Waiting and live blocks
// together stay within 9/8 of the most that were live at once, and at most 1 GiB waits.
#pragma once

#include <memory>

#include "core/base.h"

namespace fl::cpu {

inline constexpr int64_t kCacheLine = 64, kHugePage = 2 << 20;
inline constexpr int64_t kLeastRecycled = 256 << 10;  // Below this, malloc does as well.

// AddressSanitizer sees the ends only of what comes from malloc, so under it every piece does.
#ifdef __SANITIZE_ADDRESS__
inline constexpr bool kSanitized = true;
#else
inline constexpr bool kSanitized = false;
#endif

// Uninitialised, aligned to a cache line, and on huge pages where it covers any.
class Block {
 public:
  Block() = default;
  explicit Block(int64_t bytes);

  // For data that should stay in L2. The contiguous physical addresses of a huge page spread
  // evenly over the cache, where small pages collide long before it is full.
  static Block for_cache(int64_t bytes) {
    return Block(bytes < kLeastRecycled ? bytes : round_up(bytes, kHugePage));
  }

  char* data() const { return data_.get(); }
  int64_t size() const { return data_ ? data_.get_deleter().size : 0; }

 private:
  struct Release {
    void operator()(char* data) const;
    int64_t size;
  };
  std::unique_ptr<char, Release> data_;
};

// Asks for huge pages under an array that may be about to be touched for the first time.
void prefer_huge_pages(void* data, int64_t bytes);

// Returns every waiting block to the system.
void release_memory();

}  // namespace fl::cpu
