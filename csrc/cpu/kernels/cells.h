// The cell equations over rows of units, forward and backward.
#pragma once

#include "cpu/kernels.h"
#include "cpu/kernels/activations.h"

namespace fl::cpu {
namespace {

template <class T>
using Equations = Cell<VectorMath<T>>;

// The gates of one vector of units, `pitch` apart.
template <class T>
FL_INLINE Gates<Vector<T>> load_gates(const T* from, int64_t pitch) {
  const auto gate = [&](int which) FL_LAMBDA { return load_up_to(from + which * pitch, pitch); };
  return {gate(0), gate(1), gate(2), gate(3)};
}

// Where `pitch` is less than a vector, each gate overwrites the idle lanes of the one before.
template <class T>
FL_INLINE void store_gates(T* to, int64_t pitch, const Gates<Vector<T>>& gates) {
  store(to, gates.i);
  store(to + pitch, gates.f);
  store(to + 2 * pitch, gates.g);
  store(to + 3 * pitch, gates.o);
}

// visit(row, unit, lanes) for each vector of units, with `lanes` a constant for whole vectors.
template <class T, class Row, class Visit>
FL_INLINE void for_each_vector(const Row* rows, int64_t count, int64_t units, Visit visit) {
  for (int64_t r = 0; r < count; ++r) {
    const Row row = rows[r];
    int64_t unit = 0;
    for (; unit + kLanes<T> <= units; unit += kLanes<T>) visit(row, unit, kLanes<T>);
    if (unit < units) visit(row, unit, (units - unit) & (kLanes<T> - 1));
  }
}

template <class T>
FL_INLINE void record(T* tape, int64_t unit, const Gates<Vector<T>>& gates, Vector<T> c_before,
                      bool outgrows_cache) {
  tape += kTapeVectors * unit;
  const Vector<T> kept[kTapeVectors] = {gates.i, gates.f, gates.g, gates.o, c_before};
  if (outgrows_cache) {
    unroll<kTapeVectors>([&](int n) FL_LAMBDA { store_past_cache(tape + n * kLanes<T>, kept[n]); });
  } else {
    unroll<kTapeVectors>([&](int n) FL_LAMBDA { store(tape + n * kLanes<T>, kept[n]); });
  }
}

// Everything up to the new c. The output gate waits in h.
template <class T>
FL_INLINE void update_cell(const CellRow<T>& row, int64_t unit, int64_t lanes, Variant variant,
                           const T* peepholes, bool tape_outgrows_cache) {
  typename Equations<T>::Peepholes weights;
  if (peepholes) {
    const auto gates = load_gates(peepholes + kGates * unit, lanes);
    weights = {gates.i, gates.f, gates.o};
  }
  const Vector<T> c_before = load(row.c_before + unit);
  const auto step = Equations<T>::forward(load_gates(row.z + kGates * unit, lanes), c_before,
                                          variant, peepholes ? &weights : nullptr);
  store(row.c + unit, step.c);
  store(row.h + unit, step.gates.o);
  if (row.tape) record(row.tape, unit, step.gates, c_before, tape_outgrows_cache);
}

// In two passes, because one whole cell is a longer chain of dependent operations than the
// scheduler can see past to the next.
template <class T>
void cells(const CellRows<T>& job) {
  const auto pass = [rows = job.rows, count = job.count, units = job.units](auto visit)
                        FL_LAMBDA { for_each_vector<T>(rows, count, units, visit); };
  const bool far = job.tape_outgrows_cache;
  if (job.variant.clip != 0 || job.variant.coupled || job.peepholes) {
    pass([&](const CellRow<T>& row, int64_t unit, int64_t lanes)
             FL_LAMBDA { update_cell(row, unit, lanes, job.variant, job.peepholes, far); });
  } else {
    pass([far](const CellRow<T>& row, int64_t unit, int64_t lanes)
             FL_LAMBDA { update_cell<T>(row, unit, lanes, {}, nullptr, far); });
  }
  pass([](const CellRow<T>& row, int64_t unit, int64_t lanes) FL_LAMBDA {
    const Vector<T> h = Equations<T>::emit(load(row.h + unit), load(row.c + unit));
    store(row.h + unit, h);
    if (row.y) store_up_to(row.y + unit, h, lanes);
  });
}

template <class T>
void cell_gradients(const CellGradientRow<T>* rows, int64_t count, int64_t units) {
  for_each_vector<T>(
      rows, count, units, [](const CellGradientRow<T>& row, int64_t unit, int64_t lanes) FL_LAMBDA {
        const T* tape = row.tape + kTapeVectors * unit;
        const auto gates = load_gates(tape, kLanes<T>);
        const Vector<T> c_before = load(tape + kGates * kLanes<T>);
        Vector<T> dh = load(row.dh + unit);
        unroll<2>([&](int n) FL_LAMBDA {
          if (row.dy[n]) dh += load_up_to(row.dy[n] + unit, lanes);
        });
        const auto gradient = Equations<T>::backward(gates, c_before, dh, load(row.dc + unit));
        if (row.h) store(row.h + unit, Equations<T>::output(gates, c_before));
        store(row.dc + unit, gradient.c);
        store_gates(row.dz + kGates * unit, lanes, gradient.gates);
      });
}

}  // namespace
}  // namespace fl::cpu
