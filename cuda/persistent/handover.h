// How the blocks of a team exchange a step's results. This is all that differs between the tiers.
//
// Forward, `post` takes each thread's h, and `gather` waits for the whole operand. Backward,
// `scatter` sends each quad of partial sums to the block that owns its units, and `collect` waits
// for those that this block owns.
//
// What other blocks write has two copies, used on alternate steps, and two are enough: a block
// sends step s + 2 only after it has heard step s + 1 from every other, which each sends only after
// it has read step s.
#pragma once

#include "cuda/device.h"
#include "cuda/persistent/persistent.h"

namespace fl::cuda {

// A thread's place in its team, and its block's shared memory.
template <Tiling kTiling, Pass kPass>
class Seat {
 public:
  static constexpr int kUnits = kTiling.units;

  FL_DEVICE explicit Seat(const Teams& teams)
      : team{kTiling.tier == Tier::kBlock ? 1 : teams.team.blocks, teams.team.rows},
        layout(kTiling, kPass, team),
        index(block_index() / team.blocks),
        rank(block_index() % team.blocks),
        row(static_cast<unsigned>(thread_index()) / kUnits),
        unit(static_cast<unsigned>(thread_index()) % kUnits) {
    // The operand's padding meets weights of zero, but must not be NaN.
    for (int i = Layout::kOperands + thread_index(); i < layout.sums_offset; i += kThreads)
      store(shared() + i, Packet{});
  }

  FL_DEVICE bool seated() const { return row < team.rows; }

  FL_DEVICE Packet* operand(int copy) const {
    return shared() + Layout::kOperands + copy * layout.operand;
  }

  // In this thread's row of an operand.
  template <class Element>
  FL_DEVICE Element* element(Packet* operand, int column) const {
    return reinterpret_cast<Element*>(operand + row * layout.operand_stride) + column;
  }

  FL_DEVICE Packet* sums(int copy) const {
    return shared() + layout.sums_offset + copy * layout.sums;
  }

  FL_DEVICE Packet* quad(Packet* sums, int part, int pair, int quad) const {
    return sums + (part * team.pairs() + pair) * layout.pair_stride + quad;
  }

  // The sum, for this thread's row of the batch, of one row of the product.
  FL_DEVICE float total(const Packet* sums, int product_row) const {
    const float* const first = reinterpret_cast<const float*>(sums + row / 2 * layout.pair_stride) +
                               2 * product_row + row % 2;
    const int stride = team.pairs() * layout.pair_stride * Layout::kPacketWords;
    float sum = first[0];
    FL_UNROLL(8)
    for (int part = 1; part < layout.parts; ++part) sum += first[part * stride];
    return sum;
  }

  const Team team;
  const Layout layout;
  const int index;  // Of the team, within the launch.
  const int rank;   // Of the block, within the team.
  const int row, unit;

 protected:
  static constexpr int kSplits = BlockProduct(kTiling, kPass).splits;

  static FL_DEVICE Packet* shared() { return reinterpret_cast<Packet*>(shared_memory()); }

  static FL_DEVICE Packet packet_of(Quad sums) {
    return {bits_of(sums[0]), bits_of(sums[1]), bits_of(sums[2]), bits_of(sums[3])};
  }
};

template <Tiling kTiling, Pass kPass, Tier kTier = kTiling.tier>
class Handover;

// One block: its own shared memory, and its own barrier.
template <Tiling kTiling, Pass kPass>
class Handover<kTiling, kPass, Tier::kBlock> : public Seat<kTiling, kPass> {
  using Base = Seat<kTiling, kPass>;

 public:
  FL_DEVICE explicit Handover(const Teams& teams) : Base(teams) { sync_block(); }

  template <class Element>
  FL_DEVICE void post(int, Element h) const {
    if (this->seated()) *this->template element<Element>(this->operand(0), this->unit) = h;
  }

  FL_DEVICE const Packet* gather(int) const {
    sync_block();
    return this->operand(0);
  }

  FL_DEVICE void scatter(int, int split, int pair, int quad, Quad sums) const {
    store(this->quad(this->sums(0), split, pair, quad), Base::packet_of(sums));
  }

  FL_DEVICE const Packet* collect(int) const {
    sync_block();
    return this->sums(0);
  }

  FL_DEVICE void leave() const {}
};

// A cluster: stores into the receiver's shared memory, counted at its mbarrier. A cluster-wide
// barrier would cost a round trip to L2.
template <Tiling kTiling, Pass kPass>
class Handover<kTiling, kPass, Tier::kCluster> : public Seat<kTiling, kPass> {
  using Base = Seat<kTiling, kPass>;
  static_assert(kTiling.units == kWarpSize, "a warp sends one row");
  static constexpr int kPackets = kTiling.units * kTiling.element_bytes / sizeof(Packet);

 public:
  using Base::kUnits;

  FL_DEVICE explicit Handover(const Teams& teams) : Base(teams) {
    if (thread_index() < 2) init_barrier(barrier(thread_index()));
    sync_cluster();  // No peer may send before the barriers are ready and the operands cleared.
  }

  // The warp turns its row into packets, and each lane sends one of them to some of the blocks.
  template <class Element>
  FL_DEVICE void post(int step, Element h) const {
    if (!this->seated()) return;
    Packet* const outbox = Base::shared() + Layout::kOutbox + this->row * kPackets;
    reinterpret_cast<Element*>(outbox)[this->unit] = h;
    sync_warp();
    const int mine = this->unit % kPackets;
    const auto packet = load<Packet>(outbox + mine);
    Packet* const target =
        this->template element<Packet>(this->operand(step % 2), this->rank * kPackets + mine);
    FL_UNROLL(1)
    for (int peer = this->unit / kPackets; peer < this->team.blocks; peer += kWarpSize / kPackets)
      send(peer, target, barrier(step), packet);
  }

  FL_DEVICE const Packet* gather(int step) const {
    receive(step, this->team.blocks * this->team.rows * kPackets);
    return this->operand(step % 2);
  }

  FL_DEVICE void scatter(int step, int split, int pair, int quad, Quad sums) const {
    constexpr unsigned kQuads = kUnits / 2;
    if (const int owner = quad / kQuads; owner < this->team.blocks)
      send(
          owner,
          this->quad(this->sums(step % 2), this->rank * Base::kSplits + split, pair, quad % kQuads),
          barrier(step), Base::packet_of(sums));
  }

  FL_DEVICE const Packet* collect(int step) const {
    receive(step, this->layout.parts * this->team.pairs() * this->layout.quads);
    return this->sums(step % 2);
  }

  // No block may exit while a store to or from it is in flight.
  FL_DEVICE void leave() const { sync_cluster(); }

 private:
  static FL_DEVICE uint64_t* barrier(int step) {
    return reinterpret_cast<uint64_t*>(Base::shared()) + step % 2;
  }

  // Bytes may land before they are expected: the phase cannot end until thread 0 has arrived.
  static FL_DEVICE void receive(int step, int packets) {
    if (thread_index() == 0) expect_bytes(barrier(step), packets * sizeof(Packet));
    wait_for_phase(barrier(step), step / 2 % 2);
    sync_warp();  // Lanes may leave the wait apart, and mma needs them together.
  }
};

// Blocks of a cooperative grid: a mailbox in global memory, and a count of those that have posted.
template <Tiling kTiling, Pass kPass>
class Handover<kTiling, kPass, Tier::kGrid> : public Seat<kTiling, kPass> {
  using Base = Seat<kTiling, kPass>;

 public:
  using Base::kUnits;
  static constexpr int kQuads = kUnits / 2;

  FL_DEVICE explicit Handover(const Teams& teams) : Base(teams), teams_(teams) { sync_block(); }

  template <class Element>
  FL_DEVICE void post(int step, Element h) const {
    if (this->seated())
      *this->template element<Element>(mailbox(step), this->rank * kUnits + this->unit) = h;
    arrive();
  }

  FL_DEVICE const Packet* gather(int step) const {
    wait(step);
    const int packets =
        ceil_div(this->team.blocks * kUnits * kTiling.element_bytes, sizeof(Packet));
    for (int row = warp_index(); row < this->team.rows; row += kWarps) {
      const int start = row * this->layout.operand_stride;
      for (int i = start + lane_index(); i < start + packets; i += kWarpSize)
        start_copy(this->operand(0) + i, mailbox(step) + i);
    }
    return landed(this->operand(0));
  }

  // The mailbox is [part, pair, quads of every block].
  FL_DEVICE void scatter(int step, int split, int pair, int quad, Quad sums) const {
    const int part = this->rank * Base::kSplits + split, quads = this->team.blocks * kQuads;
    if (quad < quads)
      store_global(mailbox(step) + ((part * this->team.pairs() + pair) * quads + quad),
                   Base::packet_of(sums));
  }

  FL_DEVICE const Packet* collect(int step) const {
    arrive();
    wait(step);
    const Packet* const mine = mailbox(step) + this->rank * kQuads;
    for (int i = thread_index(); i < this->layout.sums; i += kThreads)
      start_copy(this->sums(0) + i, mine + (i / kQuads * this->team.blocks * kQuads + i % kQuads));
    return landed(this->sums(0));
  }

  FL_DEVICE void leave() const {}

 private:
  FL_DEVICE Packet* mailbox(int step) const {
    return teams_.mailboxes + int64_t{2 * this->index + step % 2} * this->layout.mailbox;
  }

  FL_DEVICE uint32_t* counter() const {
    return reinterpret_cast<uint32_t*>(teams_.counters +
                                       (teams_.first + this->index) * kCounterStride);
  }

  // One thread speaks for its block: the barriers carry the others' stores and loads along.
  FL_DEVICE void arrive() const {
    sync_block();
    if (thread_index() == 0) increment(counter());
  }

  FL_DEVICE void wait(int step) const {
    if (thread_index() == 0) wait_for_count(counter(), (step + 1u) * this->team.blocks);
    sync_block();
  }

  static FL_DEVICE const Packet* landed(const Packet* target) {
    finish_copies();
    sync_block();
    return target;
  }

  const Teams& teams_;
};

}  // namespace fl::cuda
