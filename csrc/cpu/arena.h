// Working memory.
#pragma once

#include <vector>

#include "cpu/block.h"

namespace fl::cpu {

// Bytes between what different threads write at every step. Sharing no cache line is not enough,
// since each core's prefetcher reaches into the lines beyond its own.
inline constexpr int64_t kApart = 8192;
inline constexpr int64_t kOwnLines = 1024;  // The same for small objects, which start no stream.

// The product of sizes, or a MemoryError if no machine could hold that much.
int64_t checked_product(int64_t a, int64_t b);

// The scratch of one call, uninitialised. Each thread keeps one block for the smaller pieces from
// call to call, so that a short call allocates nothing.
class Arena {
 public:
  Arena();
  Arena(const Arena&) = delete;
  ~Arena();

  template <class T>
  T* take(int64_t rows, int64_t columns = 1) {
    const int64_t count = checked_product(rows, columns);
    return reinterpret_cast<T*>(take_bytes(checked_product(count, sizeof(T))));
  }

  void keep_apart() { take_bytes(kApart); }

  // `count` objects, each made by `make(index)`. They are never destroyed.
  template <class T, class Make>
  T* make(int64_t count, Make make) {
    static_assert(std::is_trivially_destructible_v<T>);
    constexpr int64_t kAlign = alignof(T);
    const auto address =
        reinterpret_cast<intptr_t>(take_bytes(checked_product(count, sizeof(T)) + kAlign));
    T* objects = reinterpret_cast<T*>(round_up(address, kAlign));
    for (int64_t index = 0; index < count; ++index) new (objects + index) T(make(index));
    return objects;
  }

 private:
  char* take_bytes(int64_t bytes) {
    bytes = round_up(bytes, kCacheLine);
    if (kSanitized || bytes >= kHugePage) return take_block(bytes);
    wanted_ += bytes;
    if (bytes >= block_.size() - used_) return take_block(bytes);
    used_ += bytes;
    return block_.data() + (used_ - bytes);
  }
  char* take_block(int64_t bytes);

  Block block_;
  int64_t used_ = 0, wanted_ = 0;
  std::vector<Block> overflow_;
};

inline int64_t checked_product(int64_t a, int64_t b) {
  [[noreturn]] void refuse_size();
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product) || product >> 56) refuse_size();
  return product;
}

}  // namespace fl::cpu
