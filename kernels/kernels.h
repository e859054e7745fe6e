// What the XLA handlers ask of the kernels. The sources in vectorised/ are compiled once for each
// instruction set, and each build fills in one `Kernels` table.
#pragma once

#include <cstdint>

#define NX_INLINE inline __attribute__((always_inline))

namespace nxgraph {

using Index = int64_t;

// A packed matrix is [outputs / kStrip, depth, kStrip], so that a thread reads it as one stream.
// int8 is packed as 16-bit elements, each a pair of neighbours along the depth.
constexpr Index kStrip = 32;
constexpr Index kGroup = 32;  // int8 weights that share a scale

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

enum class Type { kFloat32, kBFloat16, kFloat16, kInt8 };

// nxgraph/backends/cpu/lowerings.py passes these two by number.
enum class NormKind { kNone, kRms, kLayer };
enum class Activation { kNone, kRelu, kSilu, kGelu, kGeluTanh, kQuickGelu };

struct Norm {
  NormKind kind;
  const float *weight, *bias;  // or null
  float eps, offset;
};

// Elements have 2 or 4 bytes, and strides count elements.
struct Unpacked {
  const void* data;
  Index element_bytes, outputs, depth, output_stride, depth_stride;
  bool bfloat16;
};

struct Matrix {
  const void* strips;
  const uint16_t* scales;  // int8 only: a packed bfloat16 matrix [outputs, groups]
  Type type;
  Index outputs;
};

struct Projection {
  Matrix matrix;
  const float* bias;  // or null
  float* out;
};

// out = activation(norm(x) @ matrix.T + bias) + residual, for each of several matrices of one type.
// When gated, the second projection multiplies the activated first, and has no output of its own.
struct Linear {
  const float* x;
  Index rows, depth;
  Norm norm;
  const Projection* projections;
  Index count;
  Activation activation;
  bool gated;
  const float* residual;  // or null
  const int32_t* chosen;  // each row's expert, or null
  Index experts;
  Index fan_out;  // consecutive rows that share one row of x
};

// As in nxgraph/nn/sampler.py.
struct Sampling {
  const uint8_t* mask;
  const float *logits, *penalties;
  const float *params, *noise;  // or null, for greedy
  int32_t* out;
  Index rows, vocabulary, block_size;
};

struct Attention;
class Threads;

struct Kernels {
  const char* isa;
  void (*pack)(const Unpacked&, void* to, Threads&);
  void (*linear)(const Linear&, Threads&);
  void (*embedding)(const Matrix&, Index depth, const int32_t* ids, Index rows, float* out);
  void (*norm)(const Norm&, const float* x, Index rows, Index width, float* out, Threads&);
  void (*attention)(const Attention&, Threads&);
  void (*choose)(const Sampling&, Threads&);
};

// The best build that this CPU runs, unless NXGRAPH_ISA names a lesser one.
const Kernels& kernels();

namespace baseline {
extern const Kernels kKernels;
}
namespace avx2 {
extern const Kernels kKernels;
}
namespace avx512 {
extern const Kernels kKernels;
}

}  // namespace nxgraph
