// A float32 product that gives a third of its multiplications to the adders, for cores where those
// are pipes of their own. FL_TARGET names it.
//
// Winograd's identity for inner products (1968) makes two terms with one multiplication:
//
//   (a + b')(b + a') = ab + a'b' + (aa' + bb')
//   (a - b')(b - a') = ab + a'b' - (aa' + bb')
//
// The *excess* in brackets belongs to a row of A or to a column of B, so it is summed once, and
// each sum starts that far below zero. The two forms alternate, which cancels the excess of
// operands that have a mean. One plain term goes with each pair. That makes three terms of two
// additions and two multiply-adds, one for each of four pipes.
//
// Between operands of one magnitude, the partial sums are a little larger than a plain product's
// and a third fewer, so they round about as much. But a result that is far smaller than the excess,
// the *noise*, drowns in its rounding errors. Tiles look out for that, and leave such rows to the
// plain product. What they decide depends only on the row and on half a panel.
#include "cpu/kernels/product.h"

#include "cpu/kernels/winograd/tile.h"

namespace fl::cpu {
namespace {

// As many as stay in L2 while all the panels go by.
constexpr int64_t kMostBlockRows = 200;

struct Scratch {
  BalancedRow rows[kMostBlockRows];
  SpareRows spare;
};
static_assert(sizeof(Scratch) <= kWinogradScratch);

// Some rows of A over one block of k, balanced.
class RowBlock {
 public:
  RowBlock(const Product<float>& p, const Panels& panels, int64_t first_row, int64_t rows,
           int64_t block, const float* const* init)
      : p_(p),
        panels_(panels),
        first_row_(first_row),
        k_(block * pair_depth(p.depth, 0)),
        depth_(pair_depth(p.depth, k_)),
        init_(init),
        minus_excess_(panels.levels.sums + 2 * block * panels.levels.block_stride),
        stack_(rows, kMostPairRows),
        scratch_(*reinterpret_cast<Scratch*>(panels.scratch)) {
    balance_rows(scratch_.rows, rows, p.a + first_row, p.a_step, k_, depth_, scratch_.spare);
  }

  // By the panel at `column`. It prefetches `upcoming` meanwhile, or, if it `leads`, runs on into
  // it.
  void multiply(int64_t column, Upcoming upcoming, bool leads) const {
    if (leads) upcoming.bytes = 0;
    // Prefetches take time here, so tiles come with few, some and many for every three k.
    const int64_t slots = third_of(depth_) * (stack_.least_rows > kMostOnePassRows ? 2 : 1);
    const int64_t wanted = upcoming.bytes / 64, offered = slots * stack_.tiles;
    const int density = 8 * wanted <= 9 * offered ? 1 : wanted <= 4 * offered ? 3 : 6;
    const auto& tiles = density == 1   ? kPairTiles<1>.tiles
                        : density == 3 ? kPairTiles<3>.tiles
                                       : kPairTiles<6>.tiles;
    const int64_t fetches = slots * density;
    const float* const demands = minus_excess_ + panels_.levels.block_stride + column;
    PairTile tile{.b = weights(column) + k_ * kPanel,
                  .depth = depth_,
                  .scales = panels_.levels.scales + column,
                  .minus_excess = minus_excess_ + column,
                  .demands = {load_as<Demands>(demands), load_as<Demands>(demands + kHalf)},
                  .init = init_,
                  .c = p_.c,
                  .column = column,
                  .columns = smaller(kPanel, p_.columns - column),
                  .ahead = static_cast<const char*>(upcoming.data),
                  .ahead_step = smaller(64, ceil_div(upcoming.bytes, stack_.tiles * fetches + 1))};
    RowList plain[2];
    for (int64_t index = 0, row = 0; index < stack_.tiles; row += stack_.rows(index++)) {
      const int64_t rows = stack_.rows(index);
      const BalancedRow* const a = scratch_.rows + row;
      const auto run = (leads && index == 0 ? kPairTiles<kOwnWeights>.tiles : tiles)[rows - 1];
      Halves left =
          admits_any(tile, a, rows) ? run(tile, a, first_row_ + row) : (1u << 2 * rows) - 1;
      for (; left; left &= left - 1)
        list(plain[__builtin_ctz(left) % 2], first_row_ + row + __builtin_ctz(left) / 2);
      tile.ahead += fetches * tile.ahead_step;
    }
    for (int half = 0; half * kHalf < tile.columns; ++half)
      if (plain[half].count > 0) multiply_plainly(plain[half], column + half * kHalf);
  }

 private:
  struct RowList {
    int64_t count = 0;
    const float *a[kMostBlockRows], *init[kMostBlockRows];
    float* c[kMostBlockRows];
  };

  static bool admits_any(const PairTile& tile, const BalancedRow* a, int64_t rows) {
    for (int64_t r = 0; r < rows; ++r)
      if (tile.admits(a[r], 0) || (tile.columns > kHalf && tile.admits(a[r], 1))) return true;
    return false;
  }

  const float* weights(int64_t column) const {
    const char* const panel = panels_.data + column / kPanel * panels_.stride;
    return reinterpret_cast<const float*>(panel) + column % kPanel;
  }

  void list(RowList& rows, int64_t row) const {
    rows.a[rows.count] = p_.a[row] + k_ * p_.a_step;
    rows.init[rows.count] = init_ ? init_[row] : nullptr;
    rows.c[rows.count++] = p_.c[row];
  }

  void multiply_plainly(const RowList& rows, int64_t column) const {
    Panels half = panels_;
    half.data = reinterpret_cast<const char*>(weights(column));
    product<Scaled>({.rows = rows.count,
                     .columns = smaller(kHalf, p_.columns - column),
                     .depth = depth_,
                     .a = rows.a,
                     .init = init_ ? rows.init : nullptr,
                     .c = rows.c,
                     .a_step = p_.a_step,
                     .first_k = k_,
                     .first_column = column},
                    half);
  }

  const Product<float>& p_;
  const Panels& panels_;
  int64_t first_row_, k_, depth_;
  const float* const* init_;
  const float* minus_excess_;
  Stack stack_;
  Scratch& scratch_;
};

// The order in which the blocks of all panels are visited, and what to prefetch during each.
class Route {
 public:
  Route(const Product<float>& p, const Panels& panels)
      : p_(p),
        panels_(panels),
        blocks_(ceil_div(p.depth, pair_depth(p.depth, 0))),
        count_(ceil_div(p.columns, kPanel)),
        swept_(larger(count_ * panels.stride, p.swept_bytes)) {}

  // From main memory, the next block arrives better, in the order of its addresses.
  bool leads() const {
    return p_.rows <= kMostLedTiles * kMostPairRows && swept_ > kLikelyInL2 &&
           swept_ <= kLikelyInL3;
  }

  int64_t blocks() const { return blocks_; }
  int64_t panels() const { return count_; }
  int64_t block(int64_t turn) const { return p_.descending ? blocks_ - 1 - turn : turn; }
  int64_t panel(int64_t turn) const { return p_.descending ? count_ - 1 - turn : turn; }

  Upcoming after(int64_t block_turn, int64_t panel_turn) const {
    constexpr int64_t kBytesPerK = kPanel * sizeof(float);
    if (swept_ <= kLikelyInL2) {
      if (!p_.upcoming.data) return {panels_.data, 0};
      const int64_t part = p_.upcoming.bytes / (blocks_ * count_);
      const auto* const start = static_cast<const char*>(p_.upcoming.data);
      return {start + (block_turn * count_ + panel_turn) * part, part};
    }
    if (++panel_turn == count_) panel_turn = 0, block_turn = (block_turn + 1) % blocks_;
    const int64_t k = block(block_turn) * pair_depth(p_.depth, 0);
    return {panels_.data + panel(panel_turn) * panels_.stride + k * kBytesPerK,
            pair_depth(p_.depth, k) * kBytesPerK};
  }

 private:
  static constexpr int64_t kLikelyInL2 = 768 << 10, kLikelyInL3 = 14 << 20;

  const Product<float>& p_;
  const Panels& panels_;
  int64_t blocks_, count_, swept_;
};

void winograd_product(const Product<float>& p, const Panels& panels) {
  if (!panels.scratch || p.depth != panels.depth) return product<Scaled>(p, panels);
  const Route route(p, panels);
  const Stack stack(p.rows, kMostBlockRows);
  for (int64_t index = 0, row = 0; row < p.rows; row += stack.rows(index++))
    for (int64_t turn = 0; turn < route.blocks(); ++turn) {
      const RowBlock block(p, panels, row, stack.rows(index), route.block(turn),
                           turn ? p.c : p.init);
      for (int64_t n = 0; n < route.panels(); ++n)
        block.multiply(route.panel(n) * kPanel, route.after(turn, n), route.leads());
    }
}

}  // namespace

extern constinit const ProductKernel<float> FL_TARGET{winograd_product, 1, 1, nullptr,
                                                      balance_panel};

}  // namespace fl::cpu
