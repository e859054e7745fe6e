// The call of the elementwise kernel in a chain.
#include "../elementwise.h"

#include "chain.h"
#include "scratch.h"

namespace nxgraph {

void call_elementwise(Arguments& next, Threads& threads) {
  const Index count = next.integer(), num_inputs = next.integer();
  const Scratch<Instruction> instructions(count);
  const Scratch<Strided> inputs(num_inputs);
  const Scratch<Index> offsets(num_inputs);
  Elementwise call{instructions, count, inputs, {next.integer(), next.integer(), next.integer()}, nullptr};
  for (Index i = 0; i < count; ++i) {
    instructions[i] = {Opcode(next.integer()), int32_t(next.integer()), int32_t(next.integer()),
                       int32_t(next.integer())};
  }
  for (Index i = 0; i < num_inputs; ++i) {
    offsets[i] = next.integer();
    for (Index& stride : inputs[i].strides) stride = next.integer();
  }
  for (Index i = 0; i < num_inputs; ++i)
    inputs[i].data = static_cast<const float*>(next.buffer()) + offsets[i];
  call.out = next.buffer();
  kernels().elementwise(call, threads);
}

}  // namespace nxgraph
