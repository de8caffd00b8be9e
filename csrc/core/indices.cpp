#include "core/indices.h"

#include <algorithm>
#include <vector>

#include "core/error.h"

namespace fl {

int64_t slot_limit(const Forward& call) {
  const View& h = call.initial ? call.initial.h : call.final.h;
  return h ? h.shape[1] : INT64_MAX;
}

void check_lengths(const Timeline& timeline) {
  if (!timeline.lengths) return;
  for (int64_t row = 0; row < timeline.batch; ++row) {
    const int64_t length = timeline.lengths(row);
    if (length < 0 || length > timeline.steps)
      fail(Fault::kValue, "lengths must be between 0 and the ", timeline.steps, " steps, got ",
           length, " in row ", row);
  }
}

void check_slots(const Timeline& timeline, int64_t limit) {
  if (!timeline.slots) return;
  thread_local std::vector<int64_t> sorted;  // Kept, so that a streaming call allocates nothing.
  sorted.clear();
  for (int64_t row = 0; row < timeline.batch; ++row) {
    const int64_t slot = timeline.slots(row);
    if (slot < 0) fail(Fault::kIndex, "slots must not be negative, got ", slot);
    if (slot >= limit)
      fail(Fault::kIndex, "slots must name one of the state's ", limit, " rows, got ", slot);
    sorted.push_back(slot);
  }
  std::sort(sorted.begin(), sorted.end());
  if (const auto twice = std::adjacent_find(sorted.begin(), sorted.end()); twice != sorted.end())
    fail(Fault::kValue, "slots must be distinct, got ", *twice, " twice");
}

void check_ids(const Timeline& timeline, Indices ids, int64_t vocabulary) {
  if (timeline.batch == 0) return;
  for (int64_t t = 0; t < timeline.steps; ++t)
    for (int64_t row = 0; row < timeline.batch; ++row) {
      const int64_t id = ids(t, row);
      if ((id < 0 || id >= vocabulary) && timeline.active(t, row))
        fail(Fault::kIndex, "ids must name one of the table's ", vocabulary, " rows, got ", id,
             " at step ", t, " of sequence ", row);
    }
}

void check_indices(const Lstm& call, int64_t slot_limit) {
  const Timeline timeline = call.timeline();
  check_lengths(timeline);
  check_slots(timeline, slot_limit);
  if (call.tokens) check_ids(timeline, Indices(call.tokens.ids), call.tokens.table.shape[0]);
}

}  // namespace fl
