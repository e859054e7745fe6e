// The arguments of the kernels for recurrent layers. nxgraph/nn/recurrence/kinds.py defines their arithmetic.
#pragma once

#include "kernels.h"

namespace nxgraph {

// As `Runs` in nxgraph/nn/pages.py: for each token, the slots that its run reads and writes, and where that
// run ends. A source of 0 is a state of zeros, and an end of 0 marks padding.
struct Runs {
  const int32_t *sources, *destinations, *ends;
  Index tokens;
};

struct Convolution {
  Runs runs;
  float* pool;          // [slots, size - 1, channels]
  const float* x;       // [tokens, channels]
  const float* weight;  // [size, channels]
  const float* bias;    // or null
  float* out;
  Index channels, size;
  Activation activation;
  Type type;  // that the result is rounded to
};

struct LinearAttention {
  Runs runs;
  float* pool;         // [slots, heads, key_size, value_size]
  const float *q, *k;  // [tokens, key_heads, key_size]
  const float* v;      // [tokens, heads, value_size]
  const float* decay;  // [tokens, heads, decays], with 1 or key_size decays
  const float* beta;   // [tokens, heads]
  float* out;
  Index heads, key_heads, key_size, value_size, decays;
  bool delta, normalize;
  float scale, eps;
  Type type;  // that the result is rounded to
};

}  // namespace nxgraph
