// A block of rows times one strip of a packed matrix: the inner loops of `linear`.
#pragma once

#include "simd.h"

namespace nxgraph::NX_ISA {

// For int8 weights the rows are rounded to int16, group by group, and multiplied as integers.
struct QuantisedGroup {
  int16_t values[kGroup];
  float scale;
};

void quantise(const float* x, Index depth, QuantisedGroup* out);

// For other weights each tile's rows lie as [depth / kChunk, rows, kChunk], so that one pointer reads them
// all.
constexpr Index kChunk = 16;

// Puts `x` in its place, as row `row` of the `count` that begin at `rows`.
void interleave(const float* x, Index depth, Index row, Index count, float* rows);

struct Rows {
  const float* floats;           // interleaved
  const QuantisedGroup* groups;  // [count, groups], for int8 weights
  Index count, depth;
};

struct Strip {
  const Matrix* matrix;
  Index index;
};

// out[rows.count, kStrip] = rows @ strip.T. Meanwhile `next` is fetched into the cache.
void multiply(const Rows& rows, Strip strip, Strip next, float* out);

}  // namespace nxgraph::NX_ISA
