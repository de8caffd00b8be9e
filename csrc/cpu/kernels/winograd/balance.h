// Brings the rows of A and the columns of B to one magnitude, and notes their excess.
#pragma once

#include "cpu/kernels/pack.h"

namespace fl::cpu {
namespace {

// The root mean square of a balanced row or column. It is that of typical weights, so that a plain
// product of the same panels overflows and underflows about where it would have.
constexpr float kBalance = 0x1p-5f;

// Gradients fade much further than activations grow, so squares are taken this much higher up.
constexpr float kLift = 0x1p32f;

// The largest expected size of a pre-activation. Beyond it, gates that saturate would vouch for a
// noise that is too much for their neighbours.
constexpr float kMostPreActivation = 8;

// The zeros of a sparser row or column keep a plain sum clear of most rounding errors.
FL_INLINE constexpr int32_t least_nonzeros(int64_t depth) {
  return static_cast<int32_t>(depth / 8);
}

constexpr float kInfinity = __builtin_inff();
constexpr int kPanel = kPanelVectors * kLanes<float>, kHalf = kPanel / 2;

// A block of k is cut in thirds of an even length. The last also takes what is left over.
FL_INLINE constexpr int64_t third_of(int64_t depth) { return depth / 6 * 2; }

FL_INLINE float balanced_norm(int64_t depth) {
  return kBalance * square_root(splat(static_cast<float>(depth)))[0];
}

// Half the typical size of the excess as it is summed: a random walk, and a drift to its total.
FL_INLINE Floats noise_of(Floats total, Floats squares) {
  return 0.5f * square_root(squares + 0.25f * total * total);
}

// One row of A over one block of k.
struct alignas(64) BalancedRow {
  float thirds[3][round_up(third_of(kPairBlock) + 5, kLanes<float>)];
  float scale;  // Back to its own magnitude. Infinite or NaN if it could not be balanced.
  float minus_excess, noise;
};

// What half a panel asks of a row, over one block of k.
struct Demands {
  float noise;       // Of its worst column.
  float most_scale;  // Negative if no row will do.
};

FL_INLINE void measure_row(BalancedRow& row, const float* from, int64_t depth, float inverse_norm) {
  Floats squares[2] = {};
  int64_t nonzeros = 0;
  const auto add = [&](int n, Floats x) FL_LAMBDA {
    squares[n] += (x * kLift) * (x * kLift);
    nonzeros += count_nonzero(x);
  };
  int64_t k = 0;
  for (; k + 2 * kLanes<float> <= depth; k += 2 * kLanes<float>)
    unroll<2>([&](int n) FL_LAMBDA { add(n, load(from + k + n * kLanes<float>)); });
  for (; k < depth; k += kLanes<float>) add(0, load_up_to(from + k, depth - k));
  const float norm = square_root(sum_of_lanes(squares[0] + squares[1]))[0] * (1 / kLift);
  const bool unfit = nonzeros > 0 && (norm == 0 || nonzeros < least_nonzeros(depth));
  row.scale = unfit ? kInfinity : norm * inverse_norm;
}

FL_INLINE void balance_row(BalancedRow& row, const float* from, int64_t depth) {
  const int64_t third = third_of(depth), rest = depth - 2 * third;
  const bool zero = row.scale == 0;
  const Floats factor = splat(zero ? 0 : 1 / row.scale);
  Floats sums = {}, squares = {};
  const auto add = [&](int64_t k, int64_t paired, int64_t plain) FL_LAMBDA {
    const Floats x = load_up_to(from + k, paired) * factor;
    const Floats y = load_up_to(from + third + k, paired) * factor;
    store(row.thirds[0] + k, x);
    store(row.thirds[1] + k, y);
    store(row.thirds[2] + k, load_up_to(from + 2 * third + k, plain) * factor);
    sums += x * y;
    squares += (x * y) * (x * y);
  };
  int64_t k = 0;
  for (; k + kLanes<float> <= third; k += kLanes<float>) add(k, kLanes<float>, kLanes<float>);
  for (; k < rest; k += kLanes<float>) add(k, third - smaller(k, third), rest - k);
  const Floats total = sum_of_lanes(lane_numbers<int32_t>() % 2 ? -sums : sums);
  row.minus_excess = -total[0];
  row.noise = zero ? -kInfinity : noise_of(total, sum_of_lanes(squares))[0];
}

// Room for a vector of rows of A, where they have to be transposed.
using SpareRows = float[kLanes<float>][round_up(kPairBlock, kLanes<float>)];

// In two passes, because one row is a longer chain than the scheduler can see past to the next.
inline void balance_rows(BalancedRow* rows, int64_t count, const float* const* a, int64_t a_step,
                         int64_t k, int64_t depth, SpareRows& spare) {
  const float inverse_norm = 1 / balanced_norm(depth);
  for (int64_t first = 0; first < count; first += kLanes<float>) {
    const int64_t some = smaller(kLanes<float>, count - first);
    if (a_step != 1)
      for (int64_t done = 0; done < depth; done += kLanes<float>)
        pack_transposed(spare[0] + done, sizeof spare[0] / sizeof(float),
                        a[first] + (k + done) * a_step, a_step, some, depth - done);
    const auto from = [&](int64_t r)
                          FL_LAMBDA { return a_step == 1 ? a[first + r] + k : spare[r]; };
    for (int64_t r = 0; r < some; ++r) measure_row(rows[first + r], from(r), depth, inverse_norm);
    for (int64_t r = 0; r < some; ++r) balance_row(rows[first + r], from(r), depth);
  }
}

// Scales the columns by powers of two, which loses nothing.
class PanelBalancer {
 public:
  explicit PanelBalancer(const Balancing& job) : job_(job) {
    for (int64_t v = ceil_div(job.columns, kLanes<float>); v < kPanelVectors; ++v)
      for (int64_t k = 0; k < job.depth; ++k) store(at(k, v), Floats{});
    measure();
  }

  void run() const {
    each([&](int v) FL_LAMBDA { store(job_.levels + v * kLanes<float>, scales_[v]); });
    float* levels = job_.levels + job_.pitch;
    for (int64_t k = 0; k < job_.depth; k += pair_depth(job_.depth, k), levels += 2 * job_.pitch)
      balance_block(k, pair_depth(job_.depth, k), levels);
  }

 private:
  template <class Visit>
  static FL_INLINE void each(Visit visit) {
    unroll<kPanelVectors>(visit);
  }
  FL_INLINE float* at(int64_t k, int64_t v) const {
    return job_.panel + k * kPanel + v * kLanes<float>;
  }

  void measure() {
    Floats squares[kPanelVectors] = {};
    Ints nonzeros[kPanelVectors] = {};
    for (int64_t k = 0; k < job_.depth; ++k)
      each([&](int v) FL_LAMBDA {
        const Floats x = load(at(k, v));
        squares[v] += (x * kLift) * (x * kLift);
        nonzeros[v] = x != 0 ? nonzeros[v] + 1 : nonzeros[v];
      });
    each([&](int v) FL_LAMBDA {
      const Floats mean = squares[v] / static_cast<float>(job_.depth);
      const Ints in_range = (mean > 0x1p-100f) & (mean < 0x1p100f), used = nonzeros[v] > 0;
      const auto nearest_power = Floats(Ints(square_root(mean + mean)) & 0x7f800000);
      scales_[v] = in_range ? nearest_power / (kLift * kBalance) : used ? splat(1.0f) : Floats{};
      // A feature that can saturate the gates meets large gradients only where it is small itself.
      const Ints large = job_.gates ? Ints{} : scales_[v] * kBalance > kMostPreActivation;
      unfit_[v] = used & (~in_range | large | (nonzeros[v] < least_nonzeros(job_.depth)));
    });
  }

  void balance_block(int64_t first, int64_t depth, float* levels) const {
    const int64_t third = third_of(depth);
    Floats factors[kPanelVectors];
    each([&](int v) FL_LAMBDA { factors[v] = scales_[v] > 0 ? 1 / scales_[v] : Floats{}; });
    const auto balanced = [&](int64_t k, int v) FL_LAMBDA {
      const Floats x = load(at(first + k, v)) * factors[v];
      store(at(first + k, v), x);
      return x;
    };
    // A compensated sum: its error is the same at every step, and so would build up in the cells.
    Floats sums[kPanelVectors] = {}, lost[kPanelVectors] = {}, squares[kPanelVectors] = {};
    for (int64_t k = 0; k < third; k += 2)
      each([&](int v) FL_LAMBDA {
        const Floats even = balanced(k, v) * balanced(third + k, v);
        const Floats odd = balanced(k + 1, v) * balanced(third + k + 1, v);
        const Floats term = even - odd + lost[v], sum = sums[v] + term;
        lost[v] = term - (sum - sums[v]);
        sums[v] = sum;
        squares[v] += even * even + odd * odd;
      });
    for (int64_t k = 2 * third; k < depth; ++k) each([&](int v) FL_LAMBDA { balanced(k, v); });

    Floats noises[kPanelVectors];
    each([&](int v) FL_LAMBDA {
      store(levels + v * kLanes<float>, -sums[v]);
      noises[v] = scales_[v] > 0 ? noise_of(sums[v], squares[v]) : splat(-kInfinity);
    });
    const float spread = kBalance * balanced_norm(depth);  // Of the sums.
    unroll<2>([&](int half) FL_LAMBDA {
      const auto largest = [&](const Floats* of) FL_LAMBDA {
        return largest_lane(at_least(of[2 * half], of[2 * half + 1]))[0];
      };
      Demands demands{largest(noises), 0x1p100f};
      if (job_.gates && largest(scales_) > 0)
        demands.most_scale = kMostPreActivation / (spread * largest(scales_));
      if (any(unfit_[2 * half] | unfit_[2 * half + 1])) demands.most_scale = -1;
      __builtin_memcpy(levels + job_.pitch + half * kHalf, &demands, sizeof demands);
    });
  }

  const Balancing job_;
  Floats scales_[kPanelVectors];  // 0 for a column of zeros.
  Ints unfit_[kPanelVectors];
};

inline void balance_panel(const Balancing& job) { PanelBalancer(job).run(); }

}  // namespace
}  // namespace fl::cpu
