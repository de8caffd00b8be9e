// Checks on the values of lengths, slots and ids, for arrays that the host can read.
#pragma once

#include "core/arguments.h"

namespace fl {

// The number of rows that a call's slots may name.
int64_t slot_limit(const Forward& call);

void check_lengths(const Timeline& timeline);
void check_slots(const Timeline& timeline, int64_t limit);

// Ids at steps that are not active may be anything.
void check_ids(const Timeline& timeline, Indices ids, int64_t vocabulary);

// The three above.
void check_indices(const Lstm& call, int64_t slot_limit = INT64_MAX);

}  // namespace fl
