// Lays a matrix out in panels, as kernels.h describes. Called through ctypes while weights load.
#include <algorithm>

#include "threads.h"

namespace nxgraph {
namespace {

template <class T>
void pack(const T* from, Index outputs, Index depth, Index output_stride, Index depth_stride, bool bfloat16,
          T* to) {
  constexpr Index kChunk = 128;  // of the depth: what is read and written at once stays in the first cache
  Threads threads(1);
  threads.for_each(round_up(outputs, kStrip) / kPanel, [=](Index panel) {
    for (Index begin = 0; begin < depth; begin += kChunk) {
      const Index end = std::min(begin + kChunk, depth);
      for (Index i = 0; i < kPanel; ++i) {
        const Index output = panel * kPanel + i;
        T* column = to + panel * depth * kPanel + (bfloat16 ? bfloat16_slot(i) : i);
        for (Index k = begin; k < end; ++k) {
          column[k * kPanel] = output < outputs ? from[output * output_stride + k * depth_stride] : 0;
        }
      }
    }
  });
}

}  // namespace

// Elements have 2 or 4 bytes, and strides count elements.
extern "C" NX_EXPORT void nxgraph_pack(const void* from, Index element_bytes, Index bfloat16, Index outputs,
                                       Index depth, Index output_stride, Index depth_stride, void* to) {
  if (element_bytes == 4) {
    pack(static_cast<const uint32_t*>(from), outputs, depth, output_stride, depth_stride, false,
         static_cast<uint32_t*>(to));
  } else {
    pack(static_cast<const uint16_t*>(from), outputs, depth, output_stride, depth_stride, bfloat16,
         static_cast<uint16_t*>(to));
  }
}

}  // namespace nxgraph
