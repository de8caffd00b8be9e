// How a call is divided among threads and caches.
#pragma once

#include "core/arguments.h"
#include "cpu/kernels.h"
#include "cpu/range.h"
#include "cpu/team.h"

namespace fl::cpu {

// A crew takes one direction, or both in turn, for one slice of the batch, and its threads each
// take a slice of the hidden units. It walks its rows in blocks and each block's steps in chunks.
//
// In a wavefront, crews take layers instead, each one window behind the crew that feeds it.
struct Plan {
  TeamShape team() const {
    return {layer_crews ? layer_crews : direction_crews * batch_slices, unit_slices, forced};
  }
  // Each thread has one slice for all its cells. In a wavefront, each layer has one.
  int64_t slices(const Sizes& sizes) const { return layer_crews ? sizes.layers : team().size(); }
  int64_t first_slice(int crew, int64_t layer) const {
    return layer_crews ? layer : crew * unit_slices;
  }
  int batch_slice(int crew) const {
    return layer_crews ? 0 : direction_crews == 2 ? crew / 2 : crew;
  }
  Range directions(int crew, int64_t count) const {
    return direction_crews == 2 ? Range{crew % 2, crew % 2 + 1} : Range{0, count};
  }
  // Whether just one product reads a matrix each time that a slice starts on it.
  bool projects_once() const { return !runs && one_block && chunk_steps >= window_steps; }
  bool recurs_once() const { return !runs && one_block && window_steps == 1; }
  // Whether what a slice writes of a step lies beside another's part, or goes straight to another.
  bool interleaves_rows() const {
    return batch_slices < team().size() || (batch_slices > 1 && block_rows <= 4);
  }
  int64_t chunk_tokens() const { return chunk_steps * block_rows; }

  int direction_crews = 1, batch_slices = 1, unit_slices = 1;
  int layer_crews = 0;  // Not 0 for a wavefront.
  int64_t block_rows = 1;
  int64_t chunk_steps = 1;     // Their inputs are projected in one product.
  int64_t window_steps = 1;    // Go through all layers before the next, which bounds the memory.
  int64_t swept_bytes = 0;     // In a single step: all the weights that one thread reads.
  bool one_block = false;      // For each slice of the batch.
  bool pack = true;            // Whether plain weights are worth packing.
  bool copies_packed = false;  // Whether each crew works from its own copy of packed weights.
  bool tape_outgrows_cache = false;
  // Whether the products of a chunk, and of a step, take Winograd's form where the matrix suits it.
  // Forward's bits depend on these, so they follow from the call alone.
  bool winograd_chunks = false, winograd_steps = false;
  // Whether each row takes a chunk's steps in one run, and up to what depth a run takes the input's
  // product too. These likewise follow from the call alone.
  bool runs = false;
  int64_t most_run_depth = 0;
  bool forced = false;
};

enum class Pass { kInference, kRecording, kBackward };

struct Job {
  template <class T>
  Job(Pass pass, const Kernels<T>& kernels, Format format = Format::kFull, bool packed = false)
      : pass(pass),
        lanes(kernels.lanes),
        scalar_bytes(sizeof(T)),
        weight_bytes(bytes_per_weight<T>(format)),
        speed(packed ? kernels.product(format).speed : 1),
        winograd(kernels.has_winograd() && format == Format::kFull),
        packed(packed) {}

  Pass pass;
  int64_t lanes;
  int64_t scalar_bytes, weight_bytes;
  double speed;   // Of multiply-adds, relative to kFull.
  bool winograd;  // Whether that product is on offer.
  bool packed;
  bool plain_steps = false;  // Whether runs can do all that the call asks.
};

Plan plan(const Lstm& call, const Job& job);

// Whether the call is long enough to repay packing plain weights.
bool repays_packing(const Lstm& call, Pass pass);

// Whether Winograd's product by a matrix of this size repays balancing each row of the other.
bool suits_winograd(int64_t depth, int64_t columns);

// The first row of each of the plan's batch slices, then the end: equal in steps, not in rows.
const int64_t* batch_edges(const Plan& plan, const Timeline& timeline, Arena& arena);

// The team for a pass that only moves this many bytes, in `count` pieces.
TeamShape plan_copy(int64_t count, int64_t bytes);

// Calls work(range) on parts of [0, count), on as many threads as `bytes` of traffic deserve.
template <class Work>
void in_parts(int64_t count, int64_t bytes, Arena& arena, Work work) {
  run_team(plan_copy(count, bytes), arena, nullptr, [&](Worker& worker) {
    worker.each_part([&](int part, int parts) { work(share(count, part, parts)); });
  });
}

}  // namespace fl::cpu
