#include "cpu/embedding.h"

#include <utility>

#include "core/indices.h"
#include "cpu/backend.h"
#include "cpu/plan.h"
#include "cpu/words.h"

namespace fl::cpu {
namespace {

// to = scale * from, plus what `to` holds if `accumulate` is set.
template <class T>
void scale_row(const Kernels<T>& kernels, Strided<T> to, T scale, Strided<T> from, int64_t count,
               bool accumulate) {
  if (to.stride == 1 && from.stride == 1)
    return kernels.add(to.data, scale, from.data, accumulate ? to.data : nullptr, count);
  // Through the same kernel, so that strides do not change the rounding.
  constexpr int64_t kPiece = 256;
  T term[kPiece], sum[kPiece];
  for (int64_t at = 0; at < count; at += kPiece) {
    const int64_t size = std::min(kPiece, count - at);
    kernels.add(sum, scale, from.from(at).contiguous(term, size),
                accumulate ? to.from(at).contiguous(sum, size) : nullptr, size);
    to.from(at).write(sum, size);
  }
}

Timeline checked_timeline(const Tokens& tokens) {
  const Timeline timeline{tokens.ids.shape[0], tokens.ids.shape[1]};
  check_ids(timeline, Indices(tokens.ids), tokens.table.shape[0]);
  return timeline;
}

template <class T>
void gather(const Embedding& call) {
  const Tokens& tokens = call.tokens;
  const Timeline timeline = checked_timeline(tokens);
  if (call.x.count() == 0) return;
  const WordMask mask(tokens.rate, tokens.seed.get(), tokens.scope);
  const Kernels<T>& kernels = cpu::kernels<T>();
  const Table<T> table{tokens.table.at<T>(), tokens.table.strides[0], tokens.table.shape[1],
                       T(tokens.rate.scale)};
  const auto write = [&](const TokenRun<T>& run) {
    if (tokens.table.inner_stride() == 1 && call.x.inner_stride() == 1)
      return kernels.gather(run, mask, table);
    for (int64_t n = 0; n < run.count; ++n) {
      const Strided<T> to(run.to[n], call.x.inner_stride());
      mask.drops(run.streams[n], run.steps[n], run.words[n])
          ? to.zero(table.features)
          : scale_row(kernels, to, table.scale, row_of<T>(tokens.table, run.words[n]),
                      table.features, false);
    }
  };

  // Tokens go in the caller's order.
  Arena arena;
  const int64_t count = tokens.ids.count();
  in_parts(count, count * table.features * int64_t{sizeof(T)}, arena, [&](Range part) {
    const Indices ids(tokens.ids);
    const Sequence<T> x(call.x);
    const bool batch_first = call.batch_first;
    const int64_t inner = batch_first ? timeline.steps : timeline.batch;
    int64_t major = part.begin / inner, minor = part.begin % inner;
    TokenRun<T> run;
    for (int64_t next = part.begin; next < part.end; next += kTokenRun) {
      run.count = std::min<int64_t>(kTokenRun, part.end - next);
      for (int64_t n = 0; n < run.count; ++n) {
        const int64_t t = run.steps[n] = batch_first ? minor : major;
        const int64_t row = run.streams[n] = batch_first ? major : minor;
        run.words[n] = ids(t, row);
        run.to[n] = x(t, row).data;
        if (++minor == inner) minor = 0, ++major;
      }
      write(run);
    }
  });
}

template <class T>
void update(const RowUpdate& call) {
  const View &rows = call.update.rows, &values = call.update.values;
  const int64_t count = *call.update.count.at<int64_t>(), features = values.shape[1];
  if (count < 0 || count > rows.shape[0])
    fail(Fault::kValue, "count must be between 0 and ", rows.shape[0], ", got ", count);
  for (int64_t n = 0, previous = -1; n < count; previous = *rows.at<int64_t>(n++)) {
    const int64_t row = *rows.at<int64_t>(n);
    if (row < 0 || row >= call.table.shape[0])
      fail(Fault::kIndex, "rows must name one of the table's ", call.table.shape[0], " rows, got ",
           row);
    if (row <= previous) fail(Fault::kValue, "rows must ascend, got ", row, " after ", previous);
  }
  Arena arena;
  in_parts(count, count * features * int64_t{sizeof(T)}, arena, [&](Range part) {
    for (int64_t n = part.begin; n < part.end; ++n)
      scale_row(kernels<T>(), row_of<T>(call.table, *rows.at<int64_t>(n)), T(call.scale),
                row_of<T>(values, n), features, true);
  });
}

}  // namespace

template <class T>
void sum_by_word(const Tokens& tokens, const Timeline& timeline, uint64_t step_offset,
                 const Sequence<T>& dx, const SparseRows& dtable, Arena& arena) {
  struct Use {
    T* dx;
    int64_t next;  // The word's next use, or -1.
  };
  struct Word {
    int64_t id, first, last;
  };
  const int64_t most_words = std::min(tokens.ids.count(), tokens.table.shape[0]);
  Use* uses = arena.take<Use>(tokens.ids.count());
  Word* distinct = arena.take<Word>(most_words);
  WordIndex index(arena, most_words);
  index.clear();

  const Words words(tokens, timeline, step_offset);
  int64_t use_count = 0, count = 0;
  for (int64_t t = 0; t < timeline.steps && timeline.batch > 0; ++t)
    for (int64_t row = 0; row < timeline.batch; ++row) {
      const int64_t id = timeline.active(t, row) ? words(t, row) : Words::kDropped;
      if (id == Words::kDropped || id == tokens.padding) continue;
      const int64_t number = index.number(id, count), use = use_count++;
      uses[use] = {dx(t, row).data, -1};
      if (number == count) {
        distinct[count++] = {id, use, use};
      } else {
        uses[std::exchange(distinct[number].last, use)].next = use;
      }
    }
  std::sort(distinct, distinct + count, [](const Word& a, const Word& b) { return a.id < b.id; });

  const int64_t features = tokens.table.shape[1];
  in_parts(count, use_count * features * int64_t{sizeof(T)}, arena, [&](Range part) {
    for (int64_t n = part.begin; n < part.end; ++n) {
      *dtable.rows.at<int64_t>(n) = distinct[n].id;
      for (int64_t use = distinct[n].first; use >= 0; use = uses[use].next)
        scale_row(kernels<T>(), row_of<T>(dtable.values, n), T(tokens.rate.scale),
                  {uses[use].dx, dx.stride}, features, use != distinct[n].first);
    }
  });
  *dtable.count.at<int64_t>() = count;
}

template void sum_by_word(const Tokens&, const Timeline&, uint64_t, const Sequence<float>&,
                          const SparseRows&, Arena&);
template void sum_by_word(const Tokens&, const Timeline&, uint64_t, const Sequence<double>&,
                          const SparseRows&, Arena&);

void embed(const Embedding& call) {
  const View& table = call.tokens.table;
  with_scalar(table.dtype, table.device, "table", [&]<class T>(T) { gather<T>(call); });
}

void embed_backward(const Embedding& call, const SparseRows& dtable) {
  const View& table = call.tokens.table;
  with_scalar(table.dtype, table.device, "table", [&]<class T>(T) {
    Arena arena;
    sum_by_word(call.tokens, checked_timeline(call.tokens), 0, Sequence<T>(call.x), dtable, arena);
  });
}

void add_rows(const RowUpdate& call) {
  with_scalar(call.table.dtype, call.table.device, "table", [&]<class T>(T) { update<T>(call); });
}

}  // namespace fl::cpu
