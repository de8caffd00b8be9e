// What the plan needs to know about the machine.
#pragma once

#include "core/base.h"

namespace fl::cpu {

struct Machine {
  int64_t l2_bytes;  // Of one core.
  int quota;         // The cores' worth of time that the container may use.
};

const Machine& machine();

}  // namespace fl::cpu
