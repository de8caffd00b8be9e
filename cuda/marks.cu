#include "core/error.h"
#include "core/indices.h"
#include "cuda/mark_rows.h"
#include "cuda/matrix.h"

namespace fl::cuda {
namespace {

FL_KERNEL void mark_kernel(FL_PARAMETER(Marking) marking) { mark_rows(marking); }

// Host copies of a call's Indices and Flags.
class Mirror {
 public:
  explicit Mirror(Context& context) : context_(context) {}

  void fetch(Indices& indices, int64_t rows, int64_t columns = 1) {
    if (!indices) return;
    const DType dtype = indices.wide ? DType::kInt64 : DType::kInt32;
    indices.data = fetch(indices.data, indices.strides, rows, columns, dtype);
  }

  void fetch(Flags& flags, int64_t rows, int64_t columns) {
    if (flags) flags.data = fetch(flags.data, flags.strides, rows, columns, DType::kBool);
  }

 private:
  const unsigned char* fetch(const void* data, int64_t (&strides)[2], int64_t rows, int64_t columns,
                             DType dtype) {
    const Matrix dense = Matrix::allocate(context_, rows, columns, dtype);
    copy(context_, {const_cast<void*>(data), strides[0], strides[1]}, dense.array(), rows, columns,
         dtype);
    strides[0] = columns;
    strides[1] = 1;
    copies_.push_back(
        context_.download<unsigned char>(dense.data, rows * columns * size_of(dtype)));
    return copies_.back().data();
  }

  Context& context_;
  std::vector<std::vector<unsigned char>> copies_;
};

}  // namespace

Marking::Marking(Context& context, const Timeline& timeline, const Tokens& tokens,
                 int64_t slot_limit)
    : timeline(timeline),
      ids(tokens.ids),
      vocabulary(tokens.table.shape[0]),
      slot_limit(slot_limit) {
  if (timeline.lengths || timeline.slots || timeline.mask || timeline.reset || ids)
    marks = {context.allocate<Mark>(std::max<int64_t>(timeline.steps, 1) * timeline.batch),
             timeline.batch};
}

void write_marks(Context& context, const Marking& marking) {
  if (marking)
    context.launch(mark_kernel, context.covering(marking.timeline.batch * kWarpSize), marking);
}

bool checks_indices(Context& context) {
  return context.caller().checks_indices() && !context.capturing();
}

void refuse_bad_rows(Context& context, const Marking& marking) {
  const std::vector<Mark> first = context.download<Mark>(marking.marks.data, marking.marks.batch);
  if (std::none_of(first.begin(), first.end(), [](Mark mark) { return mark.bad(); })) return;

  Timeline timeline = marking.timeline;
  Indices ids = marking.ids;
  Mirror mirror(context);
  mirror.fetch(timeline.lengths, timeline.batch);
  mirror.fetch(timeline.slots, timeline.batch);
  mirror.fetch(timeline.mask, timeline.steps, timeline.batch);
  mirror.fetch(ids, timeline.steps, timeline.batch);
  check_lengths(timeline);
  check_slots(timeline, marking.slot_limit);
  if (ids) check_ids(timeline, ids, marking.vocabulary);
  fail(Fault::kRuntime, "another stream changed lengths, slots or ids during the call");
}

}  // namespace fl::cuda
