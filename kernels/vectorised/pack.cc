// Lays a matrix out in strips, as kernels.h describes, while weights load.
#include "isa.h"
#include "tiles.h"

namespace nxgraph::NX_ISA {
namespace {

template <class T>
void pack_as(const Unpacked& from, T* to, Threads& threads) {
  constexpr Index kPiece = 128;  // of the depth: what is read and written at once stays in the first cache
  threads.for_each(ceil_div(from.outputs, kStrip), [from, to](Index strip) {
    for (Index begin = 0; begin < from.depth; begin += kPiece) {
      const Index end = min(begin + kPiece, from.depth);
      for (Index i = 0; i < kStrip; ++i) {
        const Index output = strip * kStrip + i;
        const T* row = static_cast<const T*>(from.data) + min(output, from.outputs - 1) * from.output_stride;
        T* column = to + strip * from.depth * kStrip + (from.bfloat16 ? BFloat16::slot(i) : i);
        for (Index k = begin; k < end; ++k) {
          column[k * kStrip] = output < from.outputs ? row[k * from.depth_stride] : 0;
        }
      }
    }
  });
}

}  // namespace

void pack(const Unpacked& from, void* to, Threads& threads) {
  if (from.element_bytes == 4) return pack_as(from, static_cast<uint32_t*>(to), threads);
  pack_as(from, static_cast<uint16_t*>(to), threads);
}

}  // namespace nxgraph::NX_ISA
