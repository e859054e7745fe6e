// Reading weights back as float32: plain vectors, and the rows of a packed matrix.
#include "isa.h"

namespace nxgraph::NX_ISA {
namespace {

float from_bfloat16(uint16_t bits) { return __builtin_bit_cast(float, uint32_t{bits} << 16); }

float from_float16(uint16_t bits) {
  const uint16_t lanes[kLanes] = {bits};
  return load_float16(lanes)[0];
}

// The `length` elements of one output of a packed matrix, kPanel apart.
template <class T>
const T* packed_row(const void* panels, Index length, Index output, bool bfloat16 = false) {
  const Index slot = bfloat16 ? bfloat16_slot(output % kPanel) : output % kPanel;
  return static_cast<const T*>(panels) + output / kPanel * length * kPanel + slot;
}

void read_row(const Matrix& table, Index depth, Index id, float* out) {
  if (table.type == Type::kFloat32) {
    const float* row = packed_row<float>(table.panels, depth, id);
    for (Index k = 0; k < depth; ++k) out[k] = row[k * kPanel];
  } else if (table.type == Type::kInt8) {
    const Index groups = ceil_div(depth, kGroup);
    const auto* pairs = packed_row<int8_t[2]>(table.panels, groups * kGroup / 2, id);
    const uint16_t* scales = packed_row<uint16_t>(table.scales, groups, id, true);
    for (Index k = 0; k < depth; ++k) {
      out[k] = pairs[k / 2 * kPanel][k % 2] * from_bfloat16(scales[k / kGroup * kPanel]);
    }
  } else {
    const bool bfloat16 = table.type == Type::kBFloat16;
    const uint16_t* row = packed_row<uint16_t>(table.panels, depth, id, bfloat16);
    for (Index k = 0; k < depth; ++k) {
      out[k] = bfloat16 ? from_bfloat16(row[k * kPanel]) : from_float16(row[k * kPanel]);
    }
  }
}

}  // namespace

void widen(Floats from, Index begin, Index count, float* out) {
  if (from.type == Type::kFloat32) {
    std::memcpy(out, static_cast<const float*>(from.data) + begin, count * sizeof(float));
    return;
  }
  const uint16_t* bits = static_cast<const uint16_t*>(from.data) + begin;
  if (from.type == Type::kBFloat16) {
    for (Index i = 0; i < count; ++i) out[i] = from_bfloat16(bits[i]);
    return;
  }
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) store(out + i, load_float16(bits + i));
  for (; i < count; ++i) out[i] = from_float16(bits[i]);
}

void embedding(const Matrix& table, Index depth, const int32_t* ids, Index rows, float* out) {
  for (Index row = 0; row < rows; ++row) {
    read_row(table, depth, clamp_index(ids[row], table.outputs), out + row * depth);
  }
}

}  // namespace nxgraph::NX_ISA
