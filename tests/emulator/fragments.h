// Which element of its matrix each register of an mma holds, according to CuTe.
#pragma once

namespace emulator {

// By lane and by number within the lane. Indices are column-major into a [16, depth], b [8, depth]
// and c [16, 8].
struct Fragments {
  int depth;
  int a[32][8], b[32][4], c[32][4];
};

extern const Fragments kFloat16Fragments, kBFloat16Fragments, kTf32Fragments;

}  // namespace emulator
