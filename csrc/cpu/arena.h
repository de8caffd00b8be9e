// Working memory.
#pragma once

#include <memory>
#include <vector>

#include "core/base.h"

namespace fl::cpu {

inline constexpr int64_t kCacheLine = 64;

// Bytes between what different threads write at every step. Sharing no cache line is not enough,
// since each core's prefetcher reaches into the lines beyond its own.
inline constexpr int64_t kApart = 1024;

// Memory aligned to a cache line, and on huge pages if it is large.
class Block {
 public:
  Block() = default;
  explicit Block(int64_t bytes);
  char* data() const { return data_.get(); }
  int64_t size() const { return data_ ? data_.get_deleter().size : 0; }

 private:
  struct Release {
    void operator()(char* data) const;
    int64_t size;
  };
  std::unique_ptr<char, Release> data_;
};

// Asks for huge pages under a caller's array that is about to be written for the first time.
void prefer_huge_pages(void* data, int64_t bytes);

// The product of sizes, or a MemoryError if no machine could hold that much.
int64_t checked_product(int64_t a, int64_t b);

// The scratch of one call, uninitialised. Each thread keeps one block from call to call, so that a
// repeated call neither allocates nor takes page faults.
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
    wanted_ += bytes;
    if (bytes >= block_.size() - used_) return overflow(bytes);
    used_ += bytes;
    return block_.data() + (used_ - bytes);
  }
  char* overflow(int64_t bytes);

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
