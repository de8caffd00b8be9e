// The device side of marks.h, which the single-step kernel runs as its own first phase.
#pragma once

#include "cuda/device.h"
#include "cuda/marks.h"

namespace fl::cuda {

// The checks of core/indices.h, by one warp.
FL_DEVICE bool is_bad_row(const Marking& marking, int64_t row) {
  const Timeline& timeline = marking.timeline;
  const int64_t length = timeline.length(row);
  bool bad = length < 0 || length > timeline.steps;
  if (timeline.slots) {
    const int64_t slot = timeline.slots(row);
    bad |= slot < 0 || slot >= marking.slot_limit;
    for (int64_t other = lane_index(); other < timeline.batch; other += kWarpSize)
      bad |= other != row && timeline.slots(other) == slot;
  }
  if (marking.ids) {
    for (int64_t t = lane_index(); t < timeline.steps; t += kWarpSize) {
      const int64_t id = marking.ids(t, row);
      bad |= (id < 0 || id >= marking.vocabulary) && timeline.active(t, row);
    }
  }
  return any_lane(bad);
}

FL_DEVICE void mark_rows(const Marking& marking) {
  const Timeline& timeline = marking.timeline;
  each_by_warp(timeline.batch, [&](int64_t row) {
    const bool bad = is_bad_row(marking, row);
    FL_UNROLL(1)  // Unrolled, it spills on sm_90.
    for (int64_t t = lane_index(); t == 0 || t < timeline.steps; t += kWarpSize) {
      const int bits = bad ? Mark::kBad | Mark::kActive
                           : timeline.active(t, row) * Mark::kActive |
                                 timeline.resets(t, row) * Mark::kReset |
                                 timeline.resets(t + 1, row) * Mark::kResetNext;
      marking.marks.data[t * timeline.batch + row] = {static_cast<std::uint8_t>(bits)};
    }
  });
}

}  // namespace fl::cuda
