#include "isa.h"

#define NX_QUOTE(name) #name
#define NX_NAME(name) NX_QUOTE(name)

namespace nxgraph::NX_ISA {

extern const Kernels kKernels = {NX_NAME(NX_ISA), measure, pack,      quantize,    linear,
                                 embedding,       norm,    attention, convolution, linear_attention,
                                 elementwise,     choose,  route};

}  // namespace nxgraph::NX_ISA
