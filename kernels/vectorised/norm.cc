// RMSNorm and LayerNorm over the last axis.
#include "isa.h"

namespace nxgraph::NX_ISA {
namespace {

float mean(const float* x, Index width) {
  Vec sum{};
  for (Index i = 0; i < width; i += kLanes) sum += load_first(x + i, width - i);
  return sum_lanes(sum) / width;
}

float mean_square(const float* x, Index width, float centre) {
  Vec sum{};
  for (Index i = 0; i < width; i += kLanes) {
    const Vec distance = load_first(x + i, width - i, centre) - centre;
    sum = fma(distance, distance, sum);
  }
  return sum_lanes(sum) / width;
}

}  // namespace

void norm(const Norm& norm, const float* x, Index rows, Index width, float* out, Threads& threads) {
  const Scratch<float> vectors(2 * width);
  float *gain = vectors, *bias = gain + width;
  std::memset(gain, 0, 2 * width * sizeof(float));
  if (norm.weight.data) widen(norm.weight, 0, width, gain);
  if (norm.bias.data) widen(norm.bias, 0, width, bias);
  const float offset = norm.weight.data ? norm.offset : 1;

  threads.for_each(rows, rows * width, [&](Index row) {
    const float* from = x + row * width;
    float* to = out + row * width;
    const float centre = norm.kind == NormKind::kLayer ? mean(from, width) : 0;
    const float scale = 1 / __builtin_sqrtf(mean_square(from, width, centre) + norm.eps);
    for (Index i = 0; i < width; ++i) to[i] = (from[i] - centre) * scale * (gain[i] + offset) + bias[i];
  });
}

}  // namespace nxgraph::NX_ISA
