// The two time loops, for every tiling and format.
#pragma once

#include <utility>

#include "cuda/persistent/handover.h"
#include "cuda/persistent/tile.h"
#include "cuda/unit.h"

namespace fl::cuda {

// The unit of the layer that a thread holds. Threads without one still multiply and hand over.
struct Assignment {
  template <class Seat>
  FL_DEVICE Assignment(const Layer& layer, const Teams& teams, const Seat& seat) {
    const int64_t team = teams.first + seat.index;
    const int direction = layer.directions == 2 ? team % 2 : 0;
    const int64_t row = (layer.directions == 2 ? team / 2 : team) * seat.team.rows + seat.row;
    const int unit = seat.rank * Seat::kUnits + seat.unit;
    live = seat.seated() && row < layer.batch && unit < layer.hidden;
    place = {direction, static_cast<int>(row), unit};
    weight_block = direction * seat.team.blocks + seat.rank;
  }

  bool live;
  Place place;
  int weight_block;
};

template <Format kFormat, int kTilingIndex>
FL_RESIDENT_KERNEL void persistent_forward(FL_PARAMETER(Persistent<ForwardLayer>) p) {
  using T = ElementOf<kFormat>;
  using Unit = ForwardUnit<T>;
  constexpr Tiling kTiling = kTilings[kTilingIndex];
  constexpr int kUnits = kTiling.units;
  const Handover<kTiling, Pass::kForward> handover(p.teams);
  const Assignment mine(p.layer, p.teams, handover);
  const Tile<kFormat, kTiling, Pass::kForward> tile(p.teams.weights, mine.weight_block);
  const Unit unit(p.layer, mine.place);

  float c = 0, h = 0, scale = 0;
  Gates<float> biases{};
  typename Unit::Fetched next{};
  if (mine.live) {
    c = unit.begin_c();
    h = unit.begin_h();
    scale = unit.recurrent_scale();
    biases = unit.biases();
    next = unit.fetch(unit.time_of(0));
  }

  // Between posting h and gathering it, a thread has time for its stores and its next loads.
  Packet* const sums = handover.sums(0);
  handover.post(0, as_factor<kFormat>(unit.operand(h, scale)));
  for (int step = 0; step < p.layer.steps; ++step) {
    const bool more = step + 1 < p.layer.steps;
    const auto [product, mark] = next;
    if (mine.live && more) next = unit.fetch(unit.time_of(step + 1));

    tile.multiply(handover.gather(step), handover.team,
                  [&](int split, int pair, int quad, Quad partial) {
                    store(handover.quad(sums, split, pair, quad), partial);
                  });
    sync_block();

    const int t = unit.time_of(step);
    typename Unit::CellStep cell{};
    typename Unit::OutputStep output{};
    if (mine.live) {
      const auto total = [&](int gate) {
        return handover.total(sums, gate * kUnits + handover.unit);
      };
      const Gates<float> recurrent{total(0), total(1), total(2), total(3)};
      cell = unit.advance_c(t, mark, product + biases + recurrent, c);
      output = unit.advance_h(t, mark, cell.fresh, scale, h);
    }
    if (more) handover.post(step + 1, as_factor<kFormat>(unit.operand(h, scale)));
    if (mine.live) {
      unit.write(t, cell);
      unit.write(t, mark, output);
    }
  }

  if (mine.live) {
    unit.end_c(c);
    unit.end_h(h);
  }
  handover.leave();
}

template <Format kFormat, int kTilingIndex>
FL_RESIDENT_KERNEL void persistent_backward(FL_PARAMETER(Persistent<BackwardLayer>) p) {
  using T = ElementOf<kFormat>;
  using Unit = BackwardUnit<T>;
  constexpr Tiling kTiling = kTilings[kTilingIndex];
  constexpr int kUnits = kTiling.units;
  const Handover<kTiling, Pass::kBackward> handover(p.teams);
  const Assignment mine(p.layer, p.teams, handover);
  const Tile<kFormat, kTiling, Pass::kBackward> tile(p.teams.weights, mine.weight_block);
  const Unit unit(p.layer, mine.place);

  typename Unit::OutputCarry output{};
  typename Unit::CellCarry cell{};
  typename Unit::Fetched fetched{};
  Mark mark{};
  T dy{};
  float scale = 0;
  const auto fetch = [&](int step) {
    const int t = unit.time_of(step);
    mark = unit.mark(t);
    dy = unit.fetch_dy(t);
    fetched = unit.fetch(t);
  };
  if (mine.live) {
    output = unit.begin_h();
    cell = unit.begin_c();
    scale = unit.recurrent_scale();
    fetch(p.layer.steps - 1);
  }

  for (int done = 0; done < p.layer.steps; ++done) {
    // Two copies, since a warp may have its sums while another warp still multiplies.
    Packet* const operand = handover.operand(done % 2);
    if (mine.live) {
      const int step = p.layer.steps - 1 - done, t = unit.time_of(step);
      const Gates<float> dz =
          unit.retreat_c(t, mark, fetched, unit.retreat_h(t, mark, dy, output), cell);
      T* const gates = handover.template element<T>(operand, handover.unit);
      gates[0] = as_factor<kFormat>(narrow<T>(dz.i));
      gates[kUnits] = as_factor<kFormat>(narrow<T>(dz.f));
      gates[2 * kUnits] = as_factor<kFormat>(narrow<T>(dz.g));
      gates[3 * kUnits] = as_factor<kFormat>(narrow<T>(dz.o));
      if (step > 0) fetch(step - 1);
    }
    sync_block();

    tile.multiply(operand, handover.team, [&](int split, int pair, int quad, Quad partial) {
      handover.scatter(done, split, pair, quad, partial);
    });
    const Packet* const sums = handover.collect(done);
    if (mine.live) output.dh += masked(handover.total(sums, handover.unit), scale);
  }

  if (mine.live) {
    unit.end_h(output);
    unit.end_c(cell);
  }
  handover.leave();
}

template <Format kFormat, int kTilingIndex>
PersistentKernels kernels_of() {
  if constexpr (kTilings[kTilingIndex].element_bytes == size_of(kFormat)) {
    return {persistent_forward<kFormat, kTilingIndex>, persistent_backward<kFormat, kTilingIndex>};
  } else {
    return {};
  }
}

template <Format kFormat, int... kIndices>
PersistentKernels kernels_at(int tiling, std::integer_sequence<int, kIndices...>) {
  const PersistentKernels table[] = {kernels_of<kFormat, kIndices>()...};
  return table[tiling];
}

template <Format kFormat>
PersistentKernels persistent_kernels(int tiling) {
  return kernels_at<kFormat>(tiling, std::make_integer_sequence<int, kTilingCount>());
}

}  // namespace fl::cuda
