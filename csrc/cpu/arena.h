// Working memory.
#pragma once

#include <utility>
#include <vector>

#include "cpu/block.h"

namespace fl::cpu {

// Bytes between what different threads write at every step. Sharing no cache line is not enough,
// since each core's prefetcher reaches into the lines beyond its own.
inline constexpr int64_t kApart = 8192;
inline constexpr int64_t kOwnLines = 1024;  // The same for small objects, which start no stream.

// The product of sizes, or a MemoryError if no machine could hold that much.
int64_t checked_product(int64_t a, int64_t b);

// The scratch of one call, uninitialised. Each thread keeps a small block from call to call, and
// takes one large recycled block when that runs out, so that a repeated call allocates nothing.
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
    if (kSanitized) return overflow_.emplace_back(bytes).data();
    taken_ += bytes;
    if (bytes >= left_) return take_beyond(bytes);
    left_ -= bytes;
    return std::exchange(next_, next_ + bytes);
  }
  char* take_beyond(int64_t bytes);

  Block kept_, large_;
  std::vector<Block> overflow_;  // Only while the sizes above are being learnt.
  char* next_;
  int64_t left_, taken_ = 0;
};

inline int64_t checked_product(int64_t a, int64_t b) {
  [[noreturn]] void refuse_size();
  int64_t product;
  if (__builtin_mul_overflow(a, b, &product) || product >> 56) refuse_size();
  return product;
}

}  // namespace fl::cpu
