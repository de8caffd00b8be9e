// The schedule in which each crew takes a run of layers, one window behind the crew that feeds it.
#pragma once

#include "cpu/plan.h"

namespace fl::cpu {

enum class Flow { kUp, kDown };  // Through the layers.

// Calls prepare(crew, layer) once for each layer, while the first window is still on its way, and
// then advance(crew, layer, window) for each of its windows in turn.
template <class Prepare, class Advance>
void walk_wavefront(Worker& worker, const Plan& plan, const Lstm& call, Flow flow, Prepare prepare,
                    Advance advance) {
  const int crews = plan.layer_crews;
  const int64_t length = plan.window_steps, diagonals = ceil_div(call.steps, length) + crews - 1;
  for (int64_t diagonal = 0; diagonal < diagonals && !worker.cancelled(); ++diagonal)
    worker.each_crew([&](int crew) {
      const Range layers = share(call.weights.sizes.layers, crew, crews);
      const int64_t begin = (diagonal - (flow == Flow::kUp ? crew : crews - 1 - crew)) * length;
      for (int64_t turn = 0; turn < layers.size(); ++turn) {
        const int64_t layer = flow == Flow::kUp ? layers.begin + turn : layers.end - 1 - turn;
        if (diagonal == 0) prepare(crew, layer);
        if (begin >= 0 && begin < call.steps)
          advance(crew, layer, Range{begin, std::min(begin + length, call.steps)});
      }
    });
}

}  // namespace fl::cpu
