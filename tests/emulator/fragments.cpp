#include "fragments.h"

#include <cute/atom/mma_traits_sm80.hpp>

namespace emulator {
namespace {

template <class Layout, int kMost>
void tabulate(int (&table)[32][kMost]) {
  for (int lane = 0; lane < 32; ++lane)
    for (int value = 0; value < cute::size<1>(Layout{}); ++value)
      table[lane][value] = Layout{}(lane, value);
}

template <class Instruction>
Fragments fragments_of() {
  using Traits = cute::MMA_Traits<Instruction>;
  Fragments fragments{cute::size<2>(typename Traits::Shape_MNK{})};
  tabulate<typename Traits::ALayout>(fragments.a);
  tabulate<typename Traits::BLayout>(fragments.b);
  tabulate<typename Traits::CLayout>(fragments.c);
  return fragments;
}

}  // namespace

const Fragments kFloat16Fragments = fragments_of<cute::SM80_16x8x16_F32F16F16F32_TN>();
const Fragments kBFloat16Fragments = fragments_of<cute::SM80_16x8x16_F32BF16BF16F32_TN>();
const Fragments kTf32Fragments = fragments_of<cute::SM80_16x8x8_F32TF32TF32F32_TN>();

}  // namespace emulator
