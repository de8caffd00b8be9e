// The CPU back end. Arguments have passed validate(); index values are checked here.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "core/arguments.h"
#include "cpu/packed.h"

namespace fl::cpu {

// Called now and then on the calling thread during a long call. If it throws, the call ends with
// that exception and the state is left as it was.
using Poll = void (*)();

int64_t tape_width(const Sizes& sizes);

// `packed` stands in for call.weights.cells when it is not null.
void forward(const Forward& call, const Packed* packed, Poll poll);
void backward(const Backward& call, Poll poll);

// For weight arrays of 16 bits, in a call that is otherwise float32, `call.weights.dtype` included.
void forward_widening(const Forward& call, Poll poll);

void embed(const Embedding& call);
void embed_backward(const Embedding& call, const SparseRows& dtable);
void add_rows(const RowUpdate& call);

std::vector<std::string> instruction_sets();  // Those that this CPU runs, slowest first.
std::string instruction_set();
void use_instruction_set(const std::string& name);

int max_threads();

// For tests. Zero, or -1 for the flags, leaves a choice to the plan.
void force_plan(int threads, int unit_slices, int chunk_tokens, int pack, int wavefront,
                int winograd, int runs);

}  // namespace fl::cpu
