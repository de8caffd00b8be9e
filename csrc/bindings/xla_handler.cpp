#include "bindings/xla_handler.h"

#include <string>
#include <vector>

#include "core/error.h"
#include "core/validate.h"

namespace fl::xla {
namespace {

DType dtype_of(Type type, const char* name) {
  if (type == Type::kF32) return DType::kFloat32;
  if (type == Type::kF64) return DType::kFloat64;
  if (type == Type::kS32) return DType::kInt32;
  if (type == Type::kS64) return DType::kInt64;
  if (type == Type::kPred) return DType::kBool;
  fail(Fault::kType, name, " has an unsupported dtype");
}

// Buffers one after another. A scalar stands for an absent array.
class Views {
 public:
  Views(const Buffers& buffers, bool writable) : buffers_(buffers), writable_(writable) {}

  bool done() const { return index_ == buffers_.count; }

  View next(const char* name) {
    const Buffer& buffer = *buffers_.items[index_++];
    if (buffer.rank == 0) return {};
    View view{.name = name,
              .data = buffer.data,
              .dtype = dtype_of(buffer.type, name),
              .writable = writable_};
    view.shape.rank = static_cast<int>(buffer.rank);
    for (int64_t axis = buffer.rank - 1, stride = 1; axis >= 0; stride *= buffer.shape[axis--]) {
      view.shape.sizes[axis] = buffer.shape[axis];
      view.strides[axis] = buffer.shape[axis] > 1 ? stride : 1;
    }
    return view;
  }

 private:
  const Buffers& buffers_;
  const bool writable_;
  int64_t index_ = 0;
};

template <class... T>
void read_attributes(const Attributes& attributes, T&... values) {
  int index = 0;
  ((values = *static_cast<const T*>(attributes.items[index++]->value)), ...);
}

struct NoAllocator : Allocator {
  View empty(const char* name, const Shape&, DType) override {
    fail(Fault::kValue, name, " is not among the results");
  }
};

void run(const CallFrame& frame, cpu::Poll poll) {
  Forward call;
  int directions, output;
  bool transposed;
  read_attributes(frame.attributes, call.batch_first, call.variant.clip, call.variant.coupled,
                  directions, output, call.reverse, transposed);
  call.output = Output(output);

  Views operands(frame.operands, false);
  call.x = operands.next("x");
  call.initial = {operands.next("state.h"), operands.next("state.c")};
  call.static_input = operands.next("static");
  call.lengths = operands.next("lengths");
  call.mask = operands.next("mask");
  call.reset = operands.next("reset");
  std::vector<CellWeights> cells;
  while (!operands.done()) {
    cells.push_back({operands.next("weight_ih"), operands.next("weight_hh"),
                     operands.next("bias_ih"), operands.next("bias_hh"), operands.next("weight_hr"),
                     operands.next("peepholes")});
    if (transposed)
      for (View* matrix : {&cells.back().w_ih, &cells.back().w_hh}) matrix->swap_leading_axes();
  }
  call.weights = validate(cells, directions);

  Views results(frame.results, true);
  call.y = results.next("out");
  call.final = {results.next("final_state.h"), results.next("final_state.c")};
  call.cells = results.next("cells");
  call.tape = results.next("tape");

  NoAllocator none;
  validate(call, static_cast<bool>(call.tape), cpu::tape_width, none);
  cpu::forward(call, nullptr, poll);
}

}  // namespace

void* forward(const CallFrame& frame, cpu::Poll poll) try {
  if (const Extension* asked = frame.header.extension; asked && asked->type == kMetadataExtension) {
    reinterpret_cast<const MetadataExtension*>(asked)->metadata->version = {
        {sizeof(Version), nullptr}, kMajor, kMinor};
  } else {
    run(frame, poll);
  }
  return nullptr;
} catch (const std::exception& error) {
  const std::string message = std::string("fused_lstm: ") + error.what();
  ErrorDescription description{{sizeof description, nullptr}, message.c_str(), kInvalidArgument};
  return frame.api->create_error(&description);
}

}  // namespace fl::xla
