// The arguments of the elementwise kernel, which nxgraph/backends/cpu/elementwise.py writes.
#pragma once

#include "kernels.h"

namespace nxgraph {

// clang-format off
enum class Opcode : int32_t {
  kInput, kConstant, kRound, kActivate,
  kAdd, kSubtract, kMultiply, kDivide, kMaximum, kMinimum,
  kNegate, kAbs, kExp, kLog, kSqrt, kRsqrt, kTanh, kLogistic,
  kEqual, kNotEqual, kLess, kLessEqual, kGreater, kGreaterEqual, kSelect,
};
// clang-format on

// `a`, `b` and `c` number earlier instructions. But `a` is an input's number for kInput and a float's bits
// for kConstant, and `b` is a `Type` for kRound and an `Activation` for kActivate.
struct Instruction {
  Opcode opcode;
  int32_t a, b, c;
};

struct Strided {
  const float* data;
  Index strides[3];
};

struct Elementwise {
  const Instruction* instructions;  // The last one gives the result.
  Index count;
  const Strided* inputs;
  Index shape[3];
  float* out;
};

}  // namespace nxgraph
