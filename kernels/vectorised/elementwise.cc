// Runs a short program on every entry of an array, one piece of a row at a time.
#include "../elementwise.h"

#include "functions.h"
#include "isa.h"

namespace nxgraph::NX_ISA {
namespace {

constexpr Index kPiece = 256, kPiecesInTask = 16;

NX_INLINE Vec any_exp(Vec x) {
  const Ints is_large = x > 88.f;  // `exp` cannot scale by the last power of two.
  const Vec y = exp(is_large ? x - 1 : x);
  return x > 89.f ? splat(kInfinity) : is_large ? y * 2.71828183f : y;
}

// With x = m * 2^e and m near 1, log(m) is the series of 2 atanh((m - 1) / (m + 1)).
NX_INLINE Vec log(Vec x) {
  const Ints twos = Ints(Words(x) - 0x3f3504f3) >> 23;
  const Vec m = Vec(Words(x) - (Words(twos) << 23)), s = (m - 1) / (m + 1), e = to_float(twos);
  const Vec rest = s * s * s * polynomial(s * s, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f);
  const Vec y = fma(e, splat(0.693359375f), 2 * s + fma(e, splat(-2.12194440e-4f), rest));
  return x == 0 ? splat(-kInfinity) : x == kInfinity ? x : x > 0 ? y : splat(__builtin_nanf(""));
}

NX_INLINE Vec sqrt(Vec x) {
  NX_UNROLL for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
  return x;
}

void read(const Strided& input, const Index* at, Index width, float* to) {
  const Index stride = input.strides[2];
  const float* from = input.data + at[0] * input.strides[0] + at[1] * input.strides[1] + at[2] * stride;
  if (stride > 1) {
    for (Index i = 0; i < round_up(width, kLanes); ++i) to[i] = i < width ? from[i * stride] : 0;
  } else {
    for (Index i = 0; i < width; i += kLanes)
      store(to + i, stride ? load_first(from + i, width - i) : splat(*from));
  }
}

// Instruction n leaves its results in piece n of `values`. A comparison gives a mask.
void run(const Elementwise& call, const Index* at, Index width, float* values) {
  for (Index n = 0; n < call.count; ++n) {
    const Instruction& own = call.instructions[n];
    float* to = values + n * kPiece;
    const auto each = [&](const auto& function) NX_INLINE_LAMBDA {
      for (Index i = 0; i < width; i += kLanes) store(to + i, Vec(function(i)));
    };
    const auto a = [&](Index i) NX_INLINE_LAMBDA { return load(values + own.a * kPiece + i); };
    const auto b = [&](Index i) NX_INLINE_LAMBDA { return load(values + own.b * kPiece + i); };
    const auto c = [&](Index i) NX_INLINE_LAMBDA { return load(values + own.c * kPiece + i); };
#define NX_CASE(opcode, result)                                              \
  case Opcode::opcode:                                                       \
    each([&](Index i [[maybe_unused]]) NX_INLINE_LAMBDA { return result; }); \
    break;
    switch (own.opcode) {
      case Opcode::kInput:
        read(call.inputs[own.a], at, width, to);
        break;
        NX_CASE(kConstant, Ints{} + own.a)
        NX_CASE(kRound, round_to(Type(own.b), a(i)))
        NX_CASE(kActivate, activate(Activation(own.b), a(i)))
        NX_CASE(kAdd, a(i) + b(i))
        NX_CASE(kSubtract, a(i) - b(i))
        NX_CASE(kMultiply, a(i) * b(i))
        NX_CASE(kDivide, a(i) / b(i))
        NX_CASE(kMaximum, a(i) != a(i) ? a(i) : max(a(i), b(i)))
        NX_CASE(kMinimum, a(i) != a(i) ? a(i) : min(a(i), b(i)))
        NX_CASE(kNegate, -a(i))
        NX_CASE(kAbs, abs(a(i)))
        NX_CASE(kExp, any_exp(a(i)))
        NX_CASE(kLog, log(a(i)))
        NX_CASE(kSqrt, sqrt(a(i)))
        NX_CASE(kRsqrt, 1 / sqrt(a(i)))
        NX_CASE(kTanh, tanh(a(i)))
        NX_CASE(kLogistic, sigmoid(a(i)))
        NX_CASE(kEqual, a(i) == b(i))
        NX_CASE(kNotEqual, a(i) != b(i))
        NX_CASE(kLess, a(i) < b(i))
        NX_CASE(kLessEqual, a(i) <= b(i))
        NX_CASE(kGreater, a(i) > b(i))
        NX_CASE(kGreaterEqual, a(i) >= b(i))
        NX_CASE(kSelect, Ints(a(i)) != 0 ? b(i) : c(i))
    }
#undef NX_CASE
  }
}

}  // namespace

void elementwise(const Elementwise& call, Threads& threads) {
  const Index rows = call.shape[0] * call.shape[1], columns = call.shape[2];
  const Index in_row = ceil_div(columns, kPiece), pieces = rows * in_row;
  threads.for_each(ceil_div(pieces, kPiecesInTask), rows * columns, [&](Index task) {
    const Scratch<float> values(call.count * kPiece);
    const float* result = values + (call.count - 1) * kPiece;
    for (Index n = task * kPiecesInTask; n < min(pieces, (task + 1) * kPiecesInTask); ++n) {
      const Index row = n / in_row, at[] = {row / call.shape[1], row % call.shape[1], n % in_row * kPiece};
      const Index width = min(kPiece, columns - at[2]);
      run(call, at, width, values);
      std::memcpy(call.out + row * columns + at[2], result, width * sizeof(float));
    }
  });
}

}  // namespace nxgraph::NX_ISA
