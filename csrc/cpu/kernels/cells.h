// The cell equations over rows of units, forward and backward.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/activations.h"

namespace fl::cpu {
namespace {

// Four gates for each vector in flight, and their temporaries, fill about half of the registers.
constexpr int kInFlight = kRegisters >= 32 ? 2 : 1;

// Vector `block` of a row, and those after it. Rows with kPitch vectors per block are interleaved.
template <int kCount, int kPitch = 1, class T>
FL_INLINE Bundle<T, kCount> load_blocks(const T* row, int64_t block, int which = 0) {
  return Bundle<T, kCount>::of(
      [&](int n) FL_LAMBDA { return load(row + ((block + n) * kPitch + which) * kLanes<T>); });
}

template <int kPitch = 1, class T, int kCount>
FL_INLINE void store_blocks(T* row, int64_t block, Bundle<T, kCount> value, int which = 0) {
  unroll<kCount>([&](int n) FL_LAMBDA {
    store(row + ((block + n) * kPitch + which) * kLanes<T>, value.v[n]);
  });
}

template <int kCount, int kPitch, class T>
FL_INLINE Gates<Bundle<T, kCount>> load_gates(const T* row, int64_t block) {
  const auto gate = [&](int which)
                        FL_LAMBDA { return load_blocks<kCount, kPitch>(row, block, which); };
  return {gate(0), gate(1), gate(2), gate(3)};
}

template <int kPitch, class T, int kCount>
FL_INLINE void store_gates(T* row, int64_t block, const Gates<Bundle<T, kCount>>& gates) {
  store_blocks<kPitch>(row, block, gates.i, 0);
  store_blocks<kPitch>(row, block, gates.f, 1);
  store_blocks<kPitch>(row, block, gates.g, 2);
  store_blocks<kPitch>(row, block, gates.o, 3);
}

template <int kCount, class T>
FL_INLINE void advance(const CellRow<T>& row, int64_t block, int64_t units, Variant variant = {},
                       const T* peepholes = nullptr) {
  using Equations = Cell<VectorMath<T, kCount>>;
  typename Equations::Peepholes weights;
  if (peepholes) {
    const auto gates = load_gates<kCount, kGates>(peepholes, block);
    weights = {gates.i, gates.f, gates.o};
  }
  const auto c_before = load_blocks<kCount>(row.c_before, block);
  const auto step = Equations::forward(load_gates<kCount, kGates>(row.z, block), c_before, variant,
                                       peepholes ? &weights : nullptr);
  store_blocks(row.c, block, step.c);
  store_blocks(row.h, block, step.h);
  if (row.y)
    unroll<kCount>([&](int n) FL_LAMBDA {
      const int64_t unit = (block + n) * kLanes<T>;
      store_up_to(row.y + unit, step.h.v[n], units - unit);
    });
  if (row.tape) {
    store_gates<kTapeVectors>(row.tape, block, step.gates);
    store_blocks<kTapeVectors>(row.tape, block, c_before, kGates);
  }
}

template <class T>
void cells(const CellRow<T>* rows, int64_t count, int64_t units, Variant variant,
           const T* peepholes) {
  const int64_t blocks = ceil_div(units, kLanes<T>);
  if (peepholes || variant.clip != 0 || variant.coupled) {
    for (int64_t r = 0; r < count; ++r)
      for (int64_t block = 0; block < blocks; ++block)
        advance<1>(rows[r], block, units, variant, peepholes);
    return;
  }
  for (int64_t r = 0; r < count; ++r) {
    const CellRow<T> row = rows[r];
    int64_t block = 0;
    for (; block + kInFlight <= blocks; block += kInFlight) advance<kInFlight>(row, block, units);
    for (; block < blocks; ++block) advance<1>(row, block, units);
  }
}

template <class T>
void cell_gradients(const CellGradientRow<T>* rows, int64_t count, int64_t units) {
  using Equations = Cell<VectorMath<T, 1>>;
  const int64_t blocks = ceil_div(units, kLanes<T>);
  for (int64_t r = 0; r < count; ++r) {
    const CellGradientRow<T> row = rows[r];
    for (int64_t block = 0; block < blocks; ++block) {
      const auto gates = load_gates<1, kTapeVectors>(row.tape, block);
      const auto c_before = load_blocks<1, kTapeVectors>(row.tape, block, kGates);
      const auto gradient = Equations::backward(gates, c_before, load_blocks<1>(row.dh, block),
                                                load_blocks<1>(row.dc, block));
      if (row.h) store_blocks(row.h, block, Equations::output(gates, c_before));
      store_gates<kGates>(row.dz, block, gradient.gates);
      store_blocks(row.dc, block, gradient.c);
    }
    // Lanes past the last unit meet zero weights later, which would not cancel a stray NaN.
    if (const int64_t tail = units % kLanes<T>)
      for (int gate = 0; gate < kGates; ++gate) {
        T* dz = row.dz + ((blocks - 1) * kGates + gate) * kLanes<T>;
        store(dz, load_first(dz, tail));
      }
  }
}

}  // namespace
}  // namespace fl::cpu
