#include "cpu/cost.h"

#include <cmath>

#include "cpu/kernels.h"
#include "cpu/machine.h"

namespace fl::cpu {
namespace {

// Round figures for a recent server core.
constexpr double kMultiplyAdd = 0.5;      // Of one vector.
constexpr double kTallPairs = 0.78;       // The share of that in Winograd's product.
constexpr double kBalanceElement = 0.35;  // Of a row, for that product.
constexpr double kCell = 34;              // Of one vector of units.
constexpr double kStepLatency = 200;      // What a step takes beyond its throughput.
constexpr double kRunLatency = 40;        // And one row's step of a run.
constexpr double kLineFromL2 = 1.1, kLineFromL3 = 2.5, kLineFromMemory = 10, kPackLine = 4;
constexpr double kExposed = 0.15;     // Of arithmetic or traffic, whichever is less.
constexpr double kL3Bytes = 7 << 20;  // What one core can count on.
constexpr double kL1Bytes = 32 << 10;
constexpr double kPeerLinesInFlight = 32;
constexpr double kPhasesAroundSteps = 8;  // In backward.
constexpr double kRevisitSum = 7;  // One vector of a weight's gradient, to add a window to it.

constexpr double kCoresToSaturate = 8;  // The bandwidth beyond L2, which they share.

double real(int64_t n) { return static_cast<double>(n); }

// Meetings are measured between two threads, and take longer among more. One thread needs none.
double crowd(int threads) { return threads <= 2 ? threads - 1 : std::log2(threads); }

}  // namespace

CostModel::CostModel(const Lstm& call, const Job& job, double meeting)
    : sizes_(call.weights.sizes),
      job_(job),
      meeting_(meeting),
      steps_(real(call.steps)),
      batch_(call.batch),
      panels_(ceil_div(sizes_.hidden, job.lanes)),
      recurrent_(real(sizes_.output())),
      input_(real(sizes_.input + (sizes_.layers - 1) * sizes_.width()) / real(sizes_.layers)) {}

// What each window of a wavefront costs, however short.
double CostModel::diagonal(const Plan& plan) const {
  const double meetings = 500 + 5 * meeting_;
  if (job_.pass != Pass::kBackward) return meetings;
  const double layers = real(ceil_div(sizes_.layers, plan.layer_crews));
  return meetings + layers * vectors(plan) * (input_ + recurrent_) * kRevisitSum;
}

double CostModel::cycles(const Plan& plan) const {
  const double start = fork_cycles(meeting_) * crowd(plan.team().size());
  if (!plan.layer_crews)
    return start + real(sizes_.cells() / plan.direction_crews) * cell_cycles(plan, input_);
  const double windows = steps_ / real(plan.window_steps);
  // The slowest crew sets the pace. The lowest has the call's own input, of any width.
  const int64_t lowest = share(sizes_.layers, 0, plan.layer_crews).size();
  const double upper = cell_cycles(plan, real(sizes_.width()));
  const double work =
      std::max(cell_cycles(plan, real(sizes_.input)) + real(lowest - 1) * upper,
               real(ceil_div(sizes_.layers - lowest, plan.layer_crews - 1)) * upper);
  return start + (windows + plan.layer_crews - 1) * (diagonal(plan) + work / windows);
}

int64_t CostModel::wavefront_steps(const Plan& plan) const {
  const double fill = cell_cycles(plan, input_) / steps_ * real(sizes_.layers - 1);
  return std::llround(std::sqrt(steps_ * diagonal(plan) / fill));
}

// Of the largest slice, which is the last unless another has more whole vectors.
int64_t CostModel::units(const Plan& plan) const {
  const int slices = plan.unit_slices;
  if (slices == 1) return sizes_.hidden;
  const Range last = share(sizes_.hidden, slices - 1, slices, job_.lanes);
  return std::max(last.size(), round_up(ceil_div(last.begin, slices - 1), job_.lanes));
}

double CostModel::vectors(const Plan& plan) const {
  return real(ceil_div(kGates * units(plan), job_.lanes));
}

double CostModel::bytes_per_k(const Plan& plan) const {
  return vectors(plan) * real(job_.lanes * job_.weight_bytes);
}

// For one slice of one cell, whose input has `features`.
double CostModel::cell_cycles(const Plan& plan, double features) const {
  const double rows = real(ceil_div(batch_, plan.batch_slices));
  const double panels = real(ceil_div(units(plan), job_.lanes));
  const double lines_per_k = bytes_per_k(plan) / kCacheLine;
  const double crowding = std::max(1.0, plan.team().size() / kCoresToSaturate);
  const auto line_from = [crowding](double bytes) {
    if (bytes < kL1Bytes) return 0.0;
    const double in_l2 = std::min(1.0, 0.75 * real(machine().l2_bytes) / bytes);
    const double in_memory = std::max(0.0, 1 - kL3Bytes / bytes);
    return in_l2 * kLineFromL2 +
           crowding * ((1 - in_l2 - in_memory) * kLineFromL3 + in_memory * kLineFromMemory);
  };
  // A matrix is fetched once per window from wherever all of them fit, and then stays if it can.
  const double windows = plan.layer_crews ? steps_ / real(plan.window_steps) : 1;
  const double cells =
      real(ceil_div(sizes_.cells(), std::max(plan.layer_crews, plan.direction_crews)));
  const double first_line = line_from(weight_bytes(plan) * cells);
  const double later_line = line_from(bytes_per_k(plan) * recurrent_);

  double step = rows * panels * kCell + kStepLatency;
  if (plan.runs) step = rows * (panels * kCell + kRunLatency);
  const double peer_line = meeting_ / kPeerLinesInFlight;
  if (plan.unit_slices > 1) {
    const double shared = rows * recurrent_ * (job_.pass == Pass::kBackward ? kGates : 1);
    step += meeting_ * crowd(plan.unit_slices) * (sizes_.projection ? 2.8 : 1.4) +
            shared * real(job_.scalar_bytes) / kCacheLine * peer_line;
  }
  // Of one k of a product that `count` rows take together, where each line costs `line`.
  const auto product = [&](double count, double line, bool winograd) {
    double arithmetic = count * vectors(plan) * kMultiplyAdd / job_.speed;
    // It has no idle slots for prefetches, and each slice balances every row.
    if (winograd)
      arithmetic = arithmetic * (fills_pair_tiles(std::llround(count)) ? kTallPairs : 1) +
                   lines_per_k * std::max(0.0, line - kLineFromL2) + count * kBalanceElement;

    const double traffic = lines_per_k * line;
    return std::max(arithmetic, traffic) + kExposed * std::min(arithmetic, traffic);
  };
  const bool suits =
      suits_winograd(sizes_.output(), sizes_.hidden * (job_.pass == Pass::kBackward ? 1 : kGates));
  const bool by_chunk = suits && plan.winograd_chunks, by_step = suits && plan.winograd_steps;
  double cell = steps_ * step +
                features * windows * product(rows * steps_ / windows, first_line, by_chunk) +
                recurrent_ * (windows * product(rows, first_line, by_step) +
                              (steps_ - windows) * product(rows, later_line, by_step));
  const double lines = weight_bytes(plan) / kCacheLine;
  if (!job_.packed && plan.pack) cell += lines * kPackLine * (by_chunk ? 2 : 1);
  if (job_.pass == Pass::kBackward) {
    cell += (features + recurrent_) * product(rows * steps_, 0, by_chunk);
    if (plan.unit_slices > 1) cell += kPhasesAroundSteps * meeting_ * crowd(plan.unit_slices);
    // Each slice of the batch has its own weight gradient, to be summed.
    if (plan.batch_slices > 1) cell += lines * peer_line / 2;
  }
  return cell;
}

}  // namespace fl::cpu
