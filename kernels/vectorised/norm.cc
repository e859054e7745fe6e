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

void norm_row(const Norm& norm, const float* x, Index width, float* out) {
  const float centre = norm.kind == NormKind::kLayer ? mean(x, width) : 0;
  const float scale = 1 / __builtin_sqrtf(mean_square(x, width, centre) + norm.eps);
  const float *weight = norm.weight, *bias = norm.bias, offset = norm.offset;
  for (Index i = 0; i < width; ++i) {
    out[i] = (x[i] - centre) * scale * (weight ? weight[i] + offset : 1) + (bias ? bias[i] : 0);
  }
}

void norm(const Norm& norm, const float* x, Index rows, Index width, float* out, Threads& threads) {
  threads.for_each(rows, rows * width,
                   [&](Index row) { norm_row(norm, x + row * width, width, out + row * width); });
}

}  // namespace nxgraph::NX_ISA
