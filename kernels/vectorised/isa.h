// The kernels of the instruction set being compiled.
#pragma once

#include "scratch.h"
#include "simd.h"
#include "threads.h"

namespace nxgraph::NX_ISA {

void measure(const Unpacked& from, Index* offsets, Threads& threads);
void pack(const Unpacked& from, const Index* offsets, const Matrix* exact, void* to, Threads& threads);
void quantize(const Matrix& from, const Unpacked& to, Threads& threads);
void linear(const Linear& call, Threads& threads);
void embedding(const Matrix& table, const int32_t* ids, Index rows, Type type, float* out, Threads& threads);
void norm(const Norm& norm, const float* x, Index rows, Index width, float* out, Threads& threads);
void attention(const Attention& call, Threads& threads);
void convolution(const Convolution& call, Threads& threads);
void linear_attention(const LinearAttention& call, Threads& threads);
void elementwise(const Elementwise& call, Threads& threads);
void choose(const Sampling& call, Threads& threads);
void route(const Routing& call, Threads& threads);

}  // namespace nxgraph::NX_ISA
