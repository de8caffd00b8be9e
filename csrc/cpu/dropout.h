// The masks of one cell, applied to rows.
#pragma once

#include "core/arguments.h"
#include "cpu/kernels.h"
#include "cpu/range.h"

namespace fl::cpu {

// Row pointers are at `columns.begin`. `out` may be an input.
template <class T>
class CellMasks {
 public:
  CellMasks(const Kernels<T>& kernels, const Lstm& call, const Timeline& timeline, int64_t layer,
            int64_t direction)
      : kernels_(kernels),
        dropout_(call.dropout),
        timeline_(timeline),
        between_layers_(layer > 0 && dropout_.between_layers) {
    if (!on_input() && !dropout_.recurrent && !dropout_.zoneout) return;
    const int64_t cell = call.weights.sizes.cell(layer, direction);
    for (int purpose = 0; purpose < kPurposes; ++purpose)
      families_[purpose] =
          mask_family(dropout_.seed.get(), Purpose(purpose),
                      Purpose(purpose) == Purpose::kBetweenLayers ? layer - 1 : cell);
  }

  bool on_input() const { return dropout_.input || between_layers_; }

  // Masks the layer's input, or its gradient. Returns `in` itself if there is no mask.
  const T* input(T* out, const T* in, int64_t t, int64_t row, Range columns) const {
    if (between_layers_) {
      drop(out, in, nullptr, columns, dropout_.between_layers,
           key(Purpose::kBetweenLayers, row, dropout_.step_offset + t));
      in = out;
    }
    if (!dropout_.input) return in;
    drop(out, in, nullptr, columns, dropout_.input, key(Purpose::kInput, row, 0));
    return out;
  }

  // out = mask * in + addend, where `addend` may be null.
  void recurrent(T* out, const T* in, const T* addend, int64_t row, Range columns) const {
    drop(out, in, addend, columns, dropout_.recurrent, key(Purpose::kRecurrent, row, 0));
  }

  // out = fresh where a unit moves on, and `previous` where it stays.
  void zoneout(Purpose purpose, T* out, const T* fresh, const T* previous, int64_t t, int64_t row,
               Range columns) const {
    kernels_.mix(out, fresh, previous, columns.size(), moving_on(purpose, t, row, columns));
  }

  // The gradients of those two.
  void split(Purpose purpose, T* fresh, T* previous, const T* gradient, int64_t t, int64_t row,
             Range columns) const {
    kernels_.split(fresh, previous, gradient, columns.size(), moving_on(purpose, t, row, columns));
  }

 private:
  static constexpr int kPurposes = static_cast<int>(Purpose::kWord);

  uint64_t key(Purpose purpose, int64_t row, uint64_t counter) const {
    return mask_key(families_[static_cast<int>(purpose)], timeline_.stream(row), counter);
  }

  Mask<T> moving_on(Purpose purpose, int64_t t, int64_t row, Range columns) const {
    const Rate& rate = dropout_.zoneout;
    if (!dropout_.training) return {0, 0, 0, 1 - T(rate.p), 0, T(rate.p), 1};
    return {key(purpose, row, dropout_.step_offset + t), columns.begin, rate.threshold, 1, 0, 0, 1};
  }

  void drop(T* out, const T* in, const T* addend, Range columns, const Rate& rate,
            uint64_t key) const {
    kernels_.mix(out, in, addend, columns.size(),
                 {key, columns.begin, rate.threshold, T(rate.scale), 0, 1, 1});
  }

  const Kernels<T>& kernels_;
  const Dropout& dropout_;
  const Timeline& timeline_;
  bool between_layers_;
  uint64_t families_[kPurposes] = {};
};

}  // namespace fl::cpu
