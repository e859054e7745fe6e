// Functions of whole rows, which several kernels use.
#pragma once

#include "simd.h"

namespace nxgraph::NX_ISA {

// A step is padded with copies of its last token. This counts the rows that are left without such copies.
template <class T>
Index without_repeats(const T* rows, Index width, Index count) {
  const auto repeats = [&](Index n) {
    return std::memcmp(rows + n * width, rows + (n - 1) * width, width * sizeof(T)) == 0;
  };
  while (count > 1 && (!rows || repeats(count - 1))) --count;
  return count;
}

// Fills the rows from `distinct` to `count` with the one before them.
template <class T>
void repeat_last(T* rows, Index width, Index distinct, Index count) {
  for (Index n = distinct; n < count; ++n) {
    std::memcpy(rows + n * width, rows + (distinct - 1) * width, width * sizeof(T));
  }
}

inline void round_row(Type type, float* row, Index width) {
  for (Index i = 0; type != Type::kFloat32 && i < width; i += kLanes) {
    store_first(row + i, round_to(type, load_first(row + i, width - i)), width - i);
  }
}

inline float mean(const float* x, Index width) {
  Vec sum{};
  for (Index i = 0; i < width; i += kLanes) sum += load_first(x + i, width - i);
  return sum_lanes(sum) / width;
}

inline float mean_square(const float* x, Index width, float centre) {
  Vec sum{};
  for (Index i = 0; i < width; i += kLanes) {
    const Vec distance = load_first(x + i, width - i, centre) - centre;
    sum = fma(distance, distance, sum);
  }
  return sum_lanes(sum) / width;
}

// RMSNorm or LayerNorm.
inline void norm_row(const Norm& norm, const float* x, Index width, float* out) {
  const float centre = norm.kind == NormKind::kLayer ? mean(x, width) : 0;
  const float scale = 1 / __builtin_sqrtf(mean_square(x, width, centre) + norm.eps);
  const float *weight = norm.weight, *bias = norm.bias, offset = norm.offset;
  for (Index i = 0; i < width; ++i) {
    out[i] = (x[i] - centre) * scale * (weight ? weight[i] + offset : 1) + (bias ? bias[i] : 0);
  }
  round_row(norm.type, out, width);
}

}  // namespace nxgraph::NX_ISA
