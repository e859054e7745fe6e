// A weight matrix as loading finds it, and as the kernels read it.
#pragma once

#include "kernels.h"

namespace nxgraph {

// A packed matrix is cut into strips of this many outputs, which a thread reads one after another.
constexpr Index kStrip = 32;
constexpr Index kGroup = 32;  // the inputs that share a scale, in int8 and int4
constexpr Index kSpan = 128;  // the inputs whose weights are used by all rows before the next are read

// nxgraph/native/matrices.py has these numbers too. vectorised/formats.h describes each one's strips.
enum class Storage : Index { kFloat32, kBFloat16, kFloat16, kInt8, kInt4 };

// An array of [experts, outputs, columns]. Strides count bytes.
struct Strided {
  void* data;
  Index expert_stride, output_stride, column_stride;
};

// The tensors of a matrix in nxgraph/quant/. Those that its format lacks are null.
struct Unpacked {
  Storage storage;
  Index experts, outputs, depth;
  Strided weight, scales;
  float *means, *deviations;  // [experts, depth]
};

// One strip of a packed matrix.
struct Strip {
  const uint8_t* data;
  Index plane, depth;
};

// The start of a packed matrix. Its pointers lead to the bytes that follow it.
struct alignas(64) Matrix {
  Storage storage;
  Index experts, outputs, depth;
  const Index* offsets;  // of each expert's strips, in bytes from here
  Index plane;           // the bytes from one plane to the next
  const float *means, *deviations;
  const Matrix* exact;  // the matrix that this one is a draft's copy of, or null

  NX_INLINE Index strips() const { return ceil_div(outputs, kStrip); }
  NX_INLINE Strip strip(Index expert, Index index) const {
    return {reinterpret_cast<const uint8_t*>(this) + offsets[expert * strips() + index], plane, depth};
  }
};

}  // namespace nxgraph
