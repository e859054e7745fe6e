// Elementwise functions, to float32 accuracy. Each passes a NaN on.
#pragma once

#include "simd.h"

namespace nxgraph::NX_ISA {

// Adding this leaves the nearest integer in the low bits of the sum.
constexpr float kRounder = 0x1.8p23f;

template <class... Rest>
NX_INLINE Vec polynomial(Vec x, float constant, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(constant);
  } else {
    return fma(polynomial(x, rest...), x, splat(constant));
  }
}

// For x <= 0. Results too small for a normal float are exactly 0.
NX_INLINE Vec exp(Vec x) {
  const Vec rounded = fma(x, splat(1.44269504f), splat(kRounder));
  const Vec twos = rounded - kRounder;
  // ln 2 in two parts, the first short enough for its product to be exact.
  const Vec rest = fma(twos, splat(2.12194440e-4f), fma(twos, splat(-0.693359375f), x));
  const Vec series = polynomial(rest, 1, 1, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f);
  return x < -87.3f ? Vec{} : series * Vec((Words(rounded) + 127) << 23);
}

NX_INLINE Vec sigmoid(Vec x) {
  const Vec small = exp(-abs(x));
  return (x < 0 ? small : splat(1)) / (1 + small);
}

NX_INLINE Vec tanh(Vec x) {
  const Vec small = exp(-2 * abs(x));
  const Vec far = (1 - small) / (1 + small);
  // Near 0 that subtraction cancels, and a soft cap multiplies the error.
  const Vec near = x * polynomial(x * x, 1, -1 / 3.f, 2 / 15.f, -17 / 315.f, 62 / 2835.f, -1382 / 155925.f);
  return abs(x) < 0.3f ? near : x < 0 ? -far : far;
}

// Abramowitz and Stegun, formula 7.1.26: within 1e-7.
NX_INLINE Vec normal_cdf(Vec x) {
  const Vec t = 1 / fma(abs(x), splat(0.3275911f * 0.70710678f), splat(1));
  const Vec series = polynomial(t, 0.254829592f, -0.284496736f, 1.421413741f, -1.453152027f, 1.061405429f);
  const Vec tail = 0.5f * t * series * exp(-0.5f * x * x);
  return x < 0 ? tail : 1 - tail;
}

NX_INLINE Vec activate(Activation activation, Vec x) {
  switch (activation) {
    case Activation::kNone:
    case Activation::kClampedSwiglu:  // It takes two values.
      break;
    case Activation::kRelu:
      return x < 0 ? Vec{} : x;
    case Activation::kSilu:
      return x * sigmoid(x);
    case Activation::kGelu:
      return x * normal_cdf(x);
    case Activation::kGeluTanh:  // (1 + tanh(u)) / 2 is sigmoid(2u)
      return x * sigmoid(2 * 0.7978845608f * x * fma(x * x, splat(0.044715f), splat(1)));
    case Activation::kQuickGelu:
      return x * sigmoid(1.702f * x);
    case Activation::kRelu2:
      return x < 0 ? Vec{} : x * x;
    case Activation::kSigmoid:
      return sigmoid(x);
  }
  return x;
}

NX_INLINE Vec clamped_swiglu(Vec gate, Vec up, float limit, float alpha) {
  gate = gate > limit ? splat(limit) : gate;
  up = up > limit ? splat(limit) : up < -limit ? splat(-limit) : up;
  return gate * sigmoid(alpha * gate) * (up + 1);
}

}  // namespace nxgraph::NX_ISA
