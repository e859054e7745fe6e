// RMSNorm and LayerNorm over the last axis.
#include "isa.h"
#include "rows.h"

namespace nxgraph::NX_ISA {

void norm(const Norm& norm, const float* x, Index rows, Index width, float* out, Threads& threads) {
  threads.for_each(rows, rows * width,
                   [&](Index row) { norm_row(norm, x + row * width, width, out + row * width); });
}

}  // namespace nxgraph::NX_ISA
