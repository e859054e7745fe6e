// Rows of a packed matrix, so that a table that is also the head is stored once.
#include "isa.h"

namespace nxgraph::NX_ISA {
namespace {

float from_bfloat16(uint16_t bits) { return Vec(Words{bits} << 16)[0]; }

float from_float16(uint16_t bits) {
  const uint16_t lanes[kLanes] = {bits};
  return load_float16(lanes)[0];
}

// The `depth` elements of one output of a packed matrix, kPanel apart.
template <class T>
const T* packed_row(const void* panels, Index depth, Index output, bool bfloat16 = false) {
  const Index slot = bfloat16 ? bfloat16_slot(output % kPanel) : output % kPanel;
  return static_cast<const T*>(panels) + output / kPanel * depth * kPanel + slot;
}

void read_row(const Matrix& table, Index depth, Index id, float* out) {
  if (table.type == Type::kFloat32) {
    const float* row = packed_row<float>(table.panels, depth, id);
    for (Index k = 0; k < depth; ++k) out[k] = row[k * kPanel];
  } else if (table.type == Type::kInt8) {  // the values alone: their scales are a table of their own
    const auto* row = reinterpret_cast<const int8_t*>(packed_row<uint16_t>(table.panels, depth / 2, id));
    for (Index k = 0; k < depth; ++k) out[k] = row[k / 2 * 2 * kPanel + k % 2];
  } else {
    const bool bfloat16 = table.type == Type::kBFloat16;
    const uint16_t* row = packed_row<uint16_t>(table.panels, depth, id, bfloat16);
    for (Index k = 0; k < depth; ++k) {
      out[k] = bfloat16 ? from_bfloat16(row[k * kPanel]) : from_float16(row[k * kPanel]);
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
