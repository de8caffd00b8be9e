// The counter-based generator behind every dropout mask.
//
// A 64-bit key names one row of draws; a cheap 32-bit hash of the key and a unit's index, which
// vectorises, gives each draw. Nothing is stored, so backward and other devices get the same bits.
//
//   purpose          place    stream       counter           unit
//   kBetweenLayers   layer    row or slot  step_offset + t   column of that layer's output
//   kInput           cell     row or slot  0                 column of the input, static included
//   kRecurrent       cell     row or slot  0                 column of h
//   kZoneoutH, C     cell     row or slot  step_offset + t   column of h, of c
//   kWord            scope    see WordMask                   0
//
// `cell` is layer * directions + direction.
#pragma once

#include "core/base.h"

namespace fl {

enum class Purpose { kBetweenLayers, kInput, kRecurrent, kZoneoutH, kZoneoutC, kWord };

// Which occurrences of a word share a draw.
enum class Scope { kSequence, kBatch, kToken };

// A number, or the address of one on the call's device, so that a replayed graph can draw afresh.
struct Seed {
  FL_INLINE uint64_t get() const { return address ? *address : value; }
  uint64_t value = 0;
  const uint64_t* address = nullptr;
};

inline constexpr int kDrawBits = 24;

// A probability, as the draws below which a unit is dropped, and the scale of the survivors.
struct Rate {
  Rate() = default;
  explicit Rate(double p)
      : p(p),
        scale(p < 1 ? 1 / (1 - p) : 0),
        threshold(static_cast<int32_t>(p * (1 << kDrawBits) + 0.5)) {}
  FL_INLINE explicit operator bool() const { return p > 0; }

  double p = 0;
  double scale = 1;
  int32_t threshold = 0;
};

// SplitMix64's step and finaliser (Steele, Lea and Flood, 2014).
FL_INLINE uint64_t scramble(uint64_t x) {
  x += 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

// The part of a key that a loop over rows and steps can compute once.
FL_INLINE uint64_t mask_family(uint64_t seed, Purpose purpose, int64_t place) {
  return scramble(scramble(seed) ^
                  (static_cast<uint64_t>(place) * 8 + static_cast<uint64_t>(purpose)));
}

FL_INLINE uint64_t mask_key(uint64_t family, int64_t stream, uint64_t counter) {
  return scramble(scramble(family ^ static_cast<uint64_t>(stream)) ^ counter);
}

// A uniform draw below 2^kDrawBits. `Units` is uint32_t or a vector of them. The multipliers are
// from Wellons' search for low-bias 32-bit hashes.
template <class Units>
FL_INLINE Units draw(uint64_t key, Units unit) {
  Units x = unit * 0x9e3779b9u + static_cast<uint32_t>(key);
  x = (x ^ (x >> 16)) * 0x21f0aaadu ^ static_cast<uint32_t>(key >> 32);
  x = (x ^ (x >> 15)) * 0x735a2d97u;
  return x >> (32 - kDrawBits);
}

FL_INLINE bool is_dropped(const Rate& rate, uint64_t key, int64_t unit) {
  return static_cast<int32_t>(draw(key, static_cast<uint32_t>(unit))) < rate.threshold;
}

// Word-type dropout under one seed.
class WordMask {
 public:
  FL_INLINE WordMask(const Rate& rate, uint64_t seed, Scope scope)
      : rate_(rate),
        scope_(scope),
        family_(mask_family(seed, Purpose::kWord, static_cast<int>(scope))) {}

  FL_INLINE bool drops(int64_t stream, uint64_t step, int64_t word) const {
    if (!rate_) return false;
    const uint64_t key = mask_key(family_, scope_ == Scope::kBatch ? 0 : stream,
                                  scope_ == Scope::kToken ? step : static_cast<uint64_t>(word));
    return is_dropped(rate_, key, 0);
  }

 private:
  Rate rate_;
  Scope scope_;
  uint64_t family_;
};

}  // namespace fl
