// Whether strided arrays share memory.
#pragma once

#include "core/view.h"

namespace fl {

// Exact for interleaved views, such as two halves of each row of one buffer. Layouts too tangled
// to settle quickly count as overlapping.
bool overlap(const View& a, const View& b);

// Whether two indices of `view` may name one element, as in a broadcast.
bool overlaps_itself(const View& view);

// Whether both name the same elements in the same order.
bool same_elements(const View& a, const View& b);

}  // namespace fl
