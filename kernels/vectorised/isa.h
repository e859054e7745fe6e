// The kernels of the instruction set being compiled.
#pragma once

#include "scratch.h"
#include "simd.h"
#include "threads.h"

namespace nxgraph::NX_ISA {

void pack(const Unpacked& from, void* to, Threads& threads);
void linear(const Linear& call, Threads& threads);
void embedding(const Matrix& table, Index depth, const int32_t* ids, Index rows, float* out);
void norm_row(const Norm& norm, const float* x, Index width, float* out);
void norm(const Norm& norm, const float* x, Index rows, Index width, float* out, Threads& threads);
void attention(const Attention& call, Threads& threads);
void choose(const Sampling& call, Threads& threads);

}  // namespace nxgraph::NX_ISA
