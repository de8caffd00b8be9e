// The two time loops, for every tiling and format.
#pragma once

#include <utility>

#include "cuda/lanes.h"
#include "cuda/persistent/handover.h"
#include "cuda/persistent/tile.h"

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
  using Lane = ForwardLane<T>;
  constexpr Tiling kTiling = kTilings[kTilingIndex];
  constexpr int kUnits = kTiling.units;
  const Handover<kTiling, Pass::kForward> team(p.teams);
  const Assignment mine(p.layer, p.teams, team);
  const Tile<kFormat, kTiling, Pass::kForward> tile(p.teams.weights, mine.weight_block);
  const Lane lane(p.layer, mine.place);

  float c = 0, h = 0, scale = 0;
  Gates<float> biases{};
  typename Lane::Fetched next{};
  if (mine.live) {
    c = lane.begin_c();
    h = lane.begin_h();
    scale = lane.recurrent_scale();
    biases = lane.biases();
    next = lane.fetch(lane.time_of(0));
  }

  // Between posting h and gathering it, a thread has time for its stores and its next loads.
  Packet* const sums = team.sums(0);
  team.post(0, as_factor<kFormat>(lane.operand(h, scale)));
  for (int step = 0; step < p.layer.steps; ++step) {
    const bool more = step + 1 < p.layer.steps;
    const auto [product, mark] = next;
    if (mine.live && more) next = lane.fetch(lane.time_of(step + 1));

    tile.multiply(team.gather(step), team.team, [&](int split, int pair, int quad, Quad partial) {
      store(team.quad(sums, split, pair, quad), partial);
    });
    sync_block();

    const int t = lane.time_of(step);
    typename Lane::CellStep cell{};
    typename Lane::OutputStep output{};
    if (mine.live) {
      const auto total = [&](int gate) { return team.total(sums, gate * kUnits + team.unit); };
      const Gates<float> recurrent{total(0), total(1), total(2), total(3)};
      cell = lane.advance_c(t, mark, product + biases + recurrent, c);
      output = lane.advance_h(t, mark, cell.fresh, scale, h);
    }
    if (more) team.post(step + 1, as_factor<kFormat>(lane.operand(h, scale)));
    if (mine.live) {
      lane.write(t, cell);
      lane.write(t, mark, output);
    }
  }

  if (mine.live) {
    lane.end_c(c);
    lane.end_h(h);
  }
  team.leave();
}

template <Format kFormat, int kTilingIndex>
FL_RESIDENT_KERNEL void persistent_backward(FL_PARAMETER(Persistent<BackwardLayer>) p) {
  using T = ElementOf<kFormat>;
  using Lane = BackwardLane<T>;
  constexpr Tiling kTiling = kTilings[kTilingIndex];
  constexpr int kUnits = kTiling.units;
  const Handover<kTiling, Pass::kBackward> team(p.teams);
  const Assignment mine(p.layer, p.teams, team);
  const Tile<kFormat, kTiling, Pass::kBackward> tile(p.teams.weights, mine.weight_block);
  const Lane lane(p.layer, mine.place);

  typename Lane::OutputCarry output{};
  typename Lane::CellCarry cell{};
  typename Lane::Fetched fetched{};
  Mark mark{};
  T dy{};
  float scale = 0;
  const auto fetch = [&](int step) {
    const int t = lane.time_of(step);
    mark = lane.mark(t);
    dy = lane.fetch_dy(t);
    fetched = lane.fetch(t);
  };
  if (mine.live) {
    output = lane.begin_h();
    cell = lane.begin_c();
    scale = lane.recurrent_scale();
    fetch(p.layer.steps - 1);
  }

  for (int done = 0; done < p.layer.steps; ++done) {
    // Two copies, since a warp may have its sums while another warp still multiplies.
    Packet* const operand = team.operand(done % 2);
    if (mine.live) {
      const int step = p.layer.steps - 1 - done, t = lane.time_of(step);
      const Gates<float> dz =
          lane.retreat_c(t, mark, fetched, lane.retreat_h(t, mark, dy, output), cell);
      T* const gates = team.template element<T>(operand, team.unit);
      gates[0] = as_factor<kFormat>(narrow<T>(dz.i));
      gates[kUnits] = as_factor<kFormat>(narrow<T>(dz.f));
      gates[2 * kUnits] = as_factor<kFormat>(narrow<T>(dz.g));
      gates[3 * kUnits] = as_factor<kFormat>(narrow<T>(dz.o));
      if (step > 0) fetch(step - 1);
    }
    sync_block();

    tile.multiply(operand, team.team, [&](int split, int pair, int quad, Quad partial) {
      team.scatter(done, split, pair, quad, partial);
    });
    const Packet* const sums = team.collect(done);
    if (mine.live) output.dh += masked(team.total(sums, team.unit), scale);
  }

  if (mine.live) {
    lane.end_h(output);
    lane.end_c(cell);
  }
  team.leave();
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
