// The leaf kernels that are compiled once per instruction set, and their arguments.
//
// Everything above them is compiled once, for the baseline, and calls through these tables.
#pragma once

#include "core/cell.h"
#include "core/masks.h"

namespace fl::cpu {

// A packed matrix B[depth, columns] is a run of panels, each four vectors wide:
//
//            vector 0   vector 1   vector 2   vector 3
//   k = 0   [ i0..i15 ][ f0..f15 ][ g0..g15 ][ o0..o15 ]     (16 lanes)
//   k = 1   [ i0..i15 ][ f0..f15 ][ g0..g15 ][ o0..o15 ]
//   ...
//
// For gate weights a panel holds all four gates of one vector of units, as drawn. Where the last
// panel has fewer units its gates close up, so that 18 units fill five vectors and not eight:
//
//           [ i16 i17 f16 f17 g16 g17 o16 o17 0 ... ]
//
// Gate buffers have the same order of columns, and room for whole panels. Formats for dot-product
// instructions keep `group` consecutive k together in each lane. Zeros fill the last vector and the
// last group.
inline constexpr int kPanelVectors = kGates;
inline constexpr int kMaxLanes = 16;
inline constexpr int kMostVectors = 3 * kPanelVectors;  // In one tile.

// Rows of a matrix that is contiguous along them. An absent one has null rows.
template <class T>
struct Matrix {
  FL_INLINE T* operator[](int64_t row) const { return data + row * pitch; }
  T* data = nullptr;
  int64_t pitch = 0;
};

// How a packed weight is stored. kInt8 is offset by 128 and has one scale per column. kBalanced is
// float32 with a scale per column too, as Winograd's product needs it.
enum class Format { kFull, kBFloat16, kFloat16, kInt8, kBalanced };
inline constexpr int kFormats = 5;

template <class T>
FL_INLINE constexpr int64_t bytes_per_weight(Format format) {
  if (format == Format::kFull || format == Format::kBalanced) return sizeof(T);
  return format == Format::kInt8 ? 1 : 2;
}

// The size of the block of k that starts at `k`. All but the last are equal, so that each has the
// time to prefetch the next.
FL_INLINE constexpr int64_t even_block(int64_t depth, int64_t k, int64_t most, int64_t granule) {
  if (depth <= most) return depth;
  const int64_t even = round_up(ceil_div(depth, ceil_div(depth, most)), granule);
  return even < depth - k ? even : depth - k;
}

// Two blocks of a panel, 256 KB, stay in L2.
inline constexpr int64_t kDepthBlock = 512;
FL_INLINE constexpr int64_t block_depth(int64_t depth, int64_t k) {
  return even_block(depth, k, kDepthBlock, 64);
}

// Winograd's sums round a tenth more than plain ones of their length, so they are kept shorter.
inline constexpr int64_t kPairBlock = 258;
FL_INLINE constexpr int64_t pair_depth(int64_t depth, int64_t k) {
  return even_block(depth, k, kPairBlock, 6);
}

// Its tiles have up to this many rows. With fewer than seven they wait for their loads.
inline constexpr int kMostPairRows = 11;
FL_INLINE constexpr bool fills_pair_tiles(int64_t rows) {
  return rows > 0 && rows >= 7 * ceil_div(rows, kMostPairRows);
}

// What kInt8 and kBalanced keep for each column.
struct Levels {
  const float* scales;
  const float* sums;  // For each block of k: kInt8's row of sums, or kBalanced's two rows.
  int64_t block_stride;
};

// A product with this few rows waits for its weights or its own sums, not for a free pipe.
inline constexpr int kMostStreamingRows = 2;

struct Panels {
  const char* data;
  int64_t stride;  // Bytes from one panel to the next.
  int64_t depth;
  Levels levels = {};
  char* scratch = nullptr;  // Of the thread that multiplies, for the formats that convert A.
};

// B read in place from a weight matrix, one row per column of B. One of its strides is 1; for the
// 16-bit formats, k_stride.
struct WeightRows {
  const void* data;
  int64_t stride, k_stride;  // Elements from one row to the next, and along a row.
  int64_t gate_stride;       // Rows from one gate to the next; 0 if the columns are not gates.
  int64_t count;             // Rows per gate.
};

// Memory that the caller is about to use. A product fetches it in place of its own next panel.
struct Upcoming {
  const void* data = nullptr;
  int64_t bytes = 0;
};

// c[r][0, columns) = init[r][0, columns) + sum over k of a[r][k * a_step] * B[first_k + k]
//
// A row of `init` may be the same row of `c`; otherwise nothing written overlaps.
template <class T>
struct Product {
  int64_t rows, columns, depth;
  const T* const* a;
  const T* const* init;  // Null for zeros.
  T* const* c;
  int64_t a_step = 1;  // Other than 1 only for adjacent rows of A, and panels that are not narrow.
  int64_t first_k = 0;
  bool descending = false;  // Visit the panels last to first.
  Upcoming upcoming = {};
  int64_t swept_bytes = 0;   // Of weights that the thread reads before it reads these again.
  int64_t first_column = 0;  // Of `init` and `c`. Other than 0 only for such panels too.
};

// The scratch of kBalanced, which takes the plain product if it gets none.
inline constexpr int64_t kWinogradScratch = 256 << 10;

// The scratch of the narrow formats, for each row.
FL_INLINE constexpr int64_t product_scratch(int64_t depth) {
  return 2 * depth + (depth / kDepthBlock + 1) * 384;
}

// Turns one panel from kFull into kBalanced.
struct Balancing {
  static constexpr int64_t level_rows(int64_t depth) { return 1 + 2 * ceil_div(depth, kPairBlock); }

  float* panel;
  int64_t depth, columns;
  float* levels;  // Of the panel's first column.
  int64_t pitch;  // From one row of levels to the next.
  bool gates;     // Whether the products are pre-activations.
};

// Consecutive steps through a plain cell of at most kMostVectors of gates, whose pre-activations
// are init + x * input + h * recurrent.
template <class T>
struct Run {
  int64_t steps, units;
  Panels input, recurrent;  // At most kDepthBlock deep.
  bool tape_outgrows_cache;
};

// One sequence of a run, by step. All that is written but `y` has room for whole vectors.
template <class T>
struct RunRow {
  Matrix<const T> init, x;
  const T* h_before;
  T* c;
  Matrix<T> h, y, tape;  // Every step may have the same `h`. The others may be absent.
};

template <class T>
struct ProductKernel {
  void (*multiply)(const Product<T>&, const Panels&);
  int group;
  float speed;                                                       // Relative to kFull.
  void (*run)(const Run<T>&, const RunRow<T>* rows, int64_t count);  // Not for kBalanced.
  void (*balance)(const Balancing&) = nullptr;                       // For kBalanced.
};

// Copies source[k * k_stride + column * column_stride] into panels. A null source gives zeros.
template <class T>
struct Packing {
  T* panels;
  int64_t panel_stride;
  const T* source;
  int64_t k_stride, column_stride;
  int64_t depth, columns;
};

// A tape row holds this many vectors for each vector of units: the four gates and the previous c.
inline constexpr int kTapeVectors = kGates + 1;

// All but `y` have room for whole vectors.
template <class T>
struct CellRow {
  const T* z;  // Pre-activations.
  const T* c_before;
  T* c;  // May be c_before.
  T* h;
  T* y;     // A second copy of h, or null.
  T* tape;  // Null in all rows or none.
};

template <class T>
struct CellRows {
  const CellRow<T>* rows;
  int64_t count, units;
  Variant variant;
  const T* peepholes;  // Or null. As gate columns, with the candidate's unused.
  bool tape_outgrows_cache;
};

template <class T>
struct CellGradientRow {
  const T* tape;
  const T* dh;
  const T* dy[2];  // More terms of dh, without room for whole vectors. Either may be null.
  T* dc;           // Of this step's c on entry, of the previous c on return.
  T* dz;
  T* h;  // Receives the output before projection, or null.
};

// Per-unit weights drawn from the mask generator. With a threshold of 0 every unit is kept.
template <class T>
struct Mask {
  uint64_t key;
  int64_t first_unit;
  int32_t threshold;
  T a_kept, a_dropped, b_kept, b_dropped;
};

// Some tokens of an embedding, by field, so that their draws vectorise.
inline constexpr int kTokenRun = 64;
template <class T>
struct TokenRun {
  int64_t count;
  int64_t streams[kTokenRun], steps[kTokenRun], words[kTokenRun];
  T* to[kTokenRun];
};

template <class T>
struct Table {
  const T* data;
  int64_t stride, features;
  T scale;  // Of the words that are kept.
};

template <class T>
struct Kernels {
  FL_INLINE int64_t panel() const { return kPanelVectors * lanes; }
  FL_INLINE const ProductKernel<T>& product(Format format) const {
    return products[static_cast<int>(format)];
  }
  FL_INLINE bool has_winograd() const { return product(Format::kBalanced).multiply; }

  int64_t lanes;
  ProductKernel<T> products[kFormats];  // Only kFull for double; kBalanced on few targets.
  void (*products_in_place[kFormats])(const Product<T>&, const WeightRows&);  // Not for kInt8.
  // For kFull: one block of k, at most kMostStreamingRows, and a vector less than a panel. It sums
  // in an order of its own.
  void (*thin_product)(const Product<T>&, const Panels&);
  void (*pack)(const Packing<T>&);
  void (*pack_row)(T* panels, int64_t panel_stride, const T* row, int64_t columns);

  void (*cells)(const CellRows<T>&);
  void (*cell_gradients)(const CellGradientRow<T>* rows, int64_t count, int64_t units);

  // out = scale * a + b, and out = weight_a * a + weight_b * b. A null `b` is zeros, and `out` may
  // be either input.
  void (*add)(T* out, T scale, const T* a, const T* b, int64_t count);
  void (*mix)(T* out, const T* a, const T* b, int64_t count, const Mask<T>& mask);

  // The transpose of mix: a = weight_a * in, and b = weight_b * in. Either may be `in`.
  void (*split)(T* a, T* b, const T* in, int64_t count, const Mask<T>& mask);

  // Between contiguous rows.
  void (*gather)(const TokenRun<T>&, const WordMask&, const Table<T>&);
};

struct Target {
  Kernels<float> f32;
  Kernels<double> f64;
};

// Those of the instruction set in use.
template <class T>
const Kernels<T>& kernels();

}  // namespace fl::cpu
