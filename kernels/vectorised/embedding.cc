// Rows of a packed matrix, so that a table that is also the head is stored once.
#include "isa.h"
#include "tiles.h"

namespace nxgraph::NX_ISA {
namespace {

float from_bfloat16(uint16_t bits) { return Vec(Words{bits} << 16)[0]; }

float from_float16(uint16_t bits) {
  const uint16_t lanes[kLanes] = {bits};
  return load_float16(lanes)[0];
}

// The `depth` elements of one output of a packed matrix, kStrip apart.
template <class T>
const T* packed_row(const void* strips, Index depth, Index output, bool bfloat16 = false) {
  const Index slot = bfloat16 ? BFloat16::slot(output % kStrip) : output % kStrip;
  return static_cast<const T*>(strips) + output / kStrip * depth * kStrip + slot;
}

void read_row(const Matrix& table, Index depth, Index id, float* out) {
  if (table.type == Type::kFloat32) {
    const float* row = packed_row<float>(table.strips, depth, id);
    for (Index k = 0; k < depth; ++k) out[k] = row[k * kStrip];
  } else if (table.type == Type::kInt8) {  // the values alone: their scales are a table of their own
    const auto* row = reinterpret_cast<const int8_t*>(packed_row<uint16_t>(table.strips, depth / 2, id));
    for (Index k = 0; k < depth; ++k) out[k] = row[k / 2 * 2 * kStrip + k % 2];
  } else {
    const bool bfloat16 = table.type == Type::kBFloat16;
    const uint16_t* row = packed_row<uint16_t>(table.strips, depth, id, bfloat16);
    for (Index k = 0; k < depth; ++k) {
      out[k] = bfloat16 ? from_bfloat16(row[k * kStrip]) : from_float16(row[k * kStrip]);
    }
  }
}

}  // namespace

void embedding(const Matrix& table, Index depth, const int32_t* ids, Index rows, float* out) {
  for (Index row = 0; row < rows; ++row) {
    read_row(table, depth, clamp_index(ids[row], table.outputs), out + row * depth);
  }
}

}  // namespace nxgraph::NX_ISA
