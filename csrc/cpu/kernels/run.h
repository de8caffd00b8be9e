// Many steps of one or two sequences through a cell so small that all its gates are one tile.
//
// Such a step is one chain of dependent operations, from h through the product and the cell to h.
// Here nothing else lies on that chain, and the input's product runs in its shadow.
#pragma once

#include "cpu/kernels/cells.h"
#include "cpu/kernels/product_thin.h"

namespace fl::cpu {
namespace {

// As many as it may take to get a line of y from another core.
constexpr int kStepsAhead = 6;

// The same for one row as for two, whose bits may not differ.
constexpr int chains(int vectors) { return 2 * vectors <= kMostVectors ? 2 : 1; }

template <class F, int V, int R, class T = typename F::Scalar>
void run_rows(const Run<T>& given, const RunRow<T>* rows) {
  constexpr int kPanels = ceil_div(V, kPanelVectors);
  const Run<T> run = given;
  const auto each_panel = [&](auto visit) FL_LAMBDA {
    unroll<R * kPanels>([&](int n) FL_LAMBDA {
      const int64_t unit = n / R * kLanes<T>;
      visit(n, n % R, unit, n / R < kPanels - 1 ? kLanes<T> : run.units - unit);
    });
  };
  Vector<T> c[R * kPanels], o[R * kPanels];
  const T *x[R], *h_before[R];
  unroll<R>([&](int r) FL_LAMBDA { h_before[r] = rows[r].h_before; });
  each_panel([&](int n, int r, int64_t unit, int64_t) FL_LAMBDA { c[n] = load(rows[r].c + unit); });

  for (int64_t step = 0; step < run.steps; ++step) {
    Vector<T> z[R][V];
    unroll<R>([&](int r) FL_LAMBDA {
      x[r] = rows[r].x[step];
      unroll<V>([&](int v) FL_LAMBDA { z[r][v] = load(rows[r].init[step] + v * kLanes<T>); });
    });
    if (run.input.depth > 0) add_product<F, chains(V)>(z, x, run.input);
    add_product<F, chains(V)>(z, h_before, run.recurrent);

    // The gates of the last panel have closed up, and come apart through memory.
    T gates[R][kPanels * kPanelVectors * kLanes<T>];
    unroll<R * kPanels * kPanelVectors>([&](int n) FL_LAMBDA {
      const int r = n % R, v = n / R;
      store(gates[r] + v * kLanes<T>, v < V ? z[r][v] : Vector<T>{});
    });
    each_panel([&](int n, int r, int64_t unit, int64_t lanes) FL_LAMBDA {
      const auto cell = Equations<T>::forward(load_gates(gates[r] + kGates * unit, lanes), c[n]);
      if (T* tape = rows[r].tape[step])
        record(tape, unit, cell.gates, c[n], run.tape_outgrows_cache);
      c[n] = cell.c;
      o[n] = cell.gates.o;
    });
    each_panel([&](int n, int r, int64_t unit, int64_t lanes) FL_LAMBDA {
      const Vector<T> h = Equations<T>::emit(o[n], c[n]);
      h_before[r] = rows[r].h[step];
      store(rows[r].h[step] + unit, h);
      if (!rows[r].y.data) return;
      store_up_to(rows[r].y[step] + unit, h, lanes);
      __builtin_prefetch(rows[r].y[step + kStepsAhead] + unit, 1);
    });
  }
  each_panel([&](int n, int r, int64_t unit, int64_t) FL_LAMBDA { store(rows[r].c + unit, c[n]); });
}

template <class F, class T = typename F::Scalar>
void run(const Run<T>& job, const RunRow<T>* rows, int64_t count) {
  unroll<kMostVectors>([&](auto less) FL_LAMBDA {
    constexpr int V = less + 1;
    if (ceil_div(kGates * job.units, kLanes<T>) != V) return;
    if constexpr (fits<F>(2, chains(V) * V))
      for (; count >= 2; count -= 2, rows += 2) run_rows<F, V, 2>(job, rows);
    for (; count > 0; --count) run_rows<F, V, 1>(job, rows++);
  });
}

}  // namespace
}  // namespace fl::cpu
