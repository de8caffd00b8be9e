// Estimates of a plan's time, in cycles. They only have to rank plans.
#pragma once

#include "cpu/plan.h"

namespace fl::cpu {

// What starting and ending a team costs.
inline double fork_cycles(double meeting) { return 500 + 7 * meeting; }

class CostModel {
 public:
  // `meeting` is the time that threads take to wait for each other once.
  CostModel(const Lstm& call, const Job& job, double meeting);

  double cycles(const Plan& plan) const;

  // Of one slice of one cell.
  double weight_bytes(const Plan& plan) const { return bytes_per_k(plan) * (input_ + recurrent_); }

  // The window at which filling a wavefront costs as much as starting all of its windows.
  int64_t wavefront_steps(const Plan& plan) const;

  int64_t panels() const { return panels_; }

 private:
  int64_t units(const Plan& plan) const;
  double vectors(const Plan& plan) const;
  double bytes_per_k(const Plan& plan) const;
  double cell_cycles(const Plan& plan, double features) const;
  double diagonal(const Plan& plan) const;

  const Sizes& sizes_;
  const Job& job_;
  double meeting_, steps_;
  int64_t batch_, panels_;
  double recurrent_, input_;  // Depths of the two products; the input's is the mean over layers.
};

}  // namespace fl::cpu
