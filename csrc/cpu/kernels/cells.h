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

template <class T>
FL_INLINE Gates<Bundle<T, 1>> load_gates(const T* tape, int64_t block) {
  const auto gate = [&](int which)
                        FL_LAMBDA { return load_blocks<1, kTapeVectors>(tape, block, which); };
  return {gate(0), gate(1), gate(2), gate(3)};
}

template <class T, int kCount>
FL_INLINE void store_gates(T* tape, int64_t block, const Gates<Bundle<T, kCount>>& gates) {
  store_blocks<kTapeVectors>(tape, block, gates.i, 0);
  store_blocks<kTapeVectors>(tape, block, gates.f, 1);
  store_blocks<kTapeVectors>(tape, block, gates.g, 2);
  store_blocks<kTapeVectors>(tape, block, gates.o, 3);
}

// From gate columns, kCount vectors of units. With kTail, the last of them is partial.
template <int kCount, bool kTail, class T>
FL_INLINE Gates<Bundle<T, kCount>> load_columns(const T* row, int64_t block, int64_t units) {
  const auto gate = [&](int which) FL_LAMBDA {
    return Bundle<T, kCount>::of([&](int n) FL_LAMBDA {
      const T* panel = row + (block + n) * kGates * kLanes<T>;
      const int64_t tail = units - (block + n) * kLanes<T>;
      return kTail && n == kCount - 1 ? load_first(panel + which * tail, tail)
                                      : load(panel + which * kLanes<T>);
    });
  };
  return {gate(0), gate(1), gate(2), gate(3)};
}

template <int kCount, bool kTail, class T>
FL_INLINE void advance(const CellRow<T>& row, int64_t block, int64_t units, Variant variant = {},
                       const T* peepholes = nullptr) {
  using Equations = Cell<VectorMath<T, kCount>>;
  typename Equations::Peepholes weights;
  if (peepholes) {
    const auto gates = load_columns<kCount, kTail>(peepholes, block, units);
    weights = {gates.i, gates.f, gates.o};
  }
  const auto c_before = load_blocks<kCount>(row.c_before, block);
  const auto step = Equations::forward(load_columns<kCount, kTail>(row.z, block, units), c_before,
                                       variant, peepholes ? &weights : nullptr);
  store_blocks(row.c, block, step.c);
  store_blocks(row.h, block, step.h);
  if (row.y)
    unroll<kCount>([&](int n) FL_LAMBDA {
      const int64_t unit = (block + n) * kLanes<T>;
      kTail&& n == kCount - 1 ? store_first(row.y + unit, step.h.v[n], units - unit)
                              : store(row.y + unit, step.h.v[n]);
    });
  if (row.tape) {
    store_gates(row.tape, block, step.gates);
    store_blocks<kTapeVectors>(row.tape, block, c_before, kGates);
  }
}

template <class T>
void cells(const CellRow<T>* rows, int64_t count, int64_t units, Variant variant,
           const T* peepholes) {
  const int64_t whole = units / kLanes<T>;
  const bool tail = units % kLanes<T> != 0;
  if (peepholes || variant.clip != 0 || variant.coupled) {
    for (int64_t r = 0; r < count; ++r) {
      for (int64_t block = 0; block < whole; ++block)
        advance<1, false>(rows[r], block, units, variant, peepholes);
      if (tail) advance<1, true>(rows[r], whole, units, variant, peepholes);
    }
    return;
  }
  static_assert(kInFlight <= 2);
  for (int64_t r = 0; r < count; ++r) {
    const CellRow<T> row = rows[r];
    int64_t block = 0;
    for (; block + kInFlight <= whole; block += kInFlight)
      advance<kInFlight, false>(row, block, units);
    if (kInFlight > 1 && block < whole) {
      tail ? advance<2, true>(row, block, units) : advance<1, false>(row, block, units);
    } else if (tail) {
      advance<1, true>(row, block, units);
    }
  }
}

template <class T>
void cell_gradients(const CellGradientRow<T>* rows, int64_t count, int64_t units) {
  using Equations = Cell<VectorMath<T, 1>>;
  const int64_t blocks = ceil_div(units, kLanes<T>);
  for (int64_t r = 0; r < count; ++r) {
    const CellGradientRow<T> row = rows[r];
    for (int64_t block = 0; block < blocks; ++block) {
      const auto gates = load_gates(row.tape, block);
      const auto c_before = load_blocks<1, kTapeVectors>(row.tape, block, kGates);
      const auto gradient = Equations::backward(gates, c_before, load_blocks<1>(row.dh, block),
                                                load_blocks<1>(row.dc, block));
      if (row.h) store_blocks(row.h, block, Equations::output(gates, c_before));
      store_blocks(row.dc, block, gradient.c);
      // In a partial vector, each gate overwrites the idle lanes of the one before.
      const int64_t pitch = smaller(kLanes<T>, units - block * kLanes<T>);
      T* dz = row.dz + block * kGates * kLanes<T>;
      store(dz, gradient.gates.i.v[0]);
      store(dz + pitch, gradient.gates.f.v[0]);
      store(dz + 2 * pitch, gradient.gates.g.v[0]);
      store(dz + 3 * pitch, gradient.gates.o.v[0]);
    }
  }
}

}  // namespace
}  // namespace fl::cpu
