// The custom calls that read packed matrices, and the functions that pack them while weights load.
#include <vector>

#include "calls.h"
#include "matrix.h"

namespace nxgraph {
namespace {

// A program's weights are one operand, a table of their addresses. A call's own begin at entry `at`.
class Weights {
 public:
  Weights(const Any& table, Index at) : next_(static_cast<const void* const*>(table.untyped_data()) + at) {}

  template <class T>
  const T* take() {
    return static_cast<const T*>(*next_++);
  }

 private:
  const void* const* next_;
};

// The weights are the norm's scale and bias, then each projection's matrix and bias.
ffi::Error linear(Any table, F32 x, F32 residual, S32 chosen, ffi::RemainingRets outs, Index at, Index norm,
                  float eps, float offset, Index type, Index result_type, Index activation, Index gated,
                  Index replicas) {
  Weights weights(table, at);
  const Norm first{NormKind(norm), weights.take<float>(), weights.take<float>(), eps, offset, Type(type)};
  std::vector<Projection> projections(outs.size() + gated);
  for (size_t i = 0; i < projections.size(); ++i) {
    float* out = (*outs.get<F32>(gated ? 0 : i))->typed_data();
    projections[i] = {weights.take<Matrix>(), weights.take<float>(), out, Type(result_type)};
  }
  const Index tokens = x.dimensions()[0], depth = x.dimensions().back();
  const Index inputs = x.element_count() / depth / tokens;
  const Index rows = chosen.element_count() ? chosen.element_count() / tokens : inputs;
  Threads threads(replicas);
  kernels().linear({x.typed_data(), Type(type), tokens, depth, inputs, rows, first, projections.data(),
                    Index(projections.size()), Activation(activation), gated != 0, optional<float>(residual),
                    optional<int32_t>(chosen)},
                   threads);
  return ffi::Error::Success();
}

ffi::Error embedding(Any table, S32 ids, ffi::Result<F32> out, Index at, Index type, Index replicas) {
  const Matrix* matrix = Weights(table, at).take<Matrix>();
  Threads threads(replicas);
  kernels().embedding(matrix->exact ? *matrix->exact : *matrix, ids.typed_data(), ids.element_count(),
                      Type(type), out->typed_data(), threads);
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

// With `alone`, these leave the other threads to the steps that may be running.
extern "C" void nxgraph_measure(const Unpacked* from, Index* offsets, bool alone) {
  Threads threads(alone ? thread_count : 1);
  kernels().measure(*from, offsets, threads);
}

extern "C" void nxgraph_pack(const Unpacked* from, const Index* offsets, const Matrix* exact, void* to,
                             bool alone) {
  Threads threads(alone ? thread_count : 1);
  kernels().pack(*from, offsets, exact, to, threads);
}

extern "C" void nxgraph_quantize(const Matrix* from, const Unpacked* to, bool alone) {
  Threads threads(alone ? thread_count : 1);
  kernels().quantize(*from, *to, threads);
}

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_linear, linear, ffi::Ffi::Bind()
    .Arg<Any>().Arg<F32>().Arg<F32>().Arg<S32>().RemainingRets().Attr<Index>("at")
    .Attr<Index>("norm").Attr<float>("eps").Attr<float>("offset").Attr<Index>("type")
    .Attr<Index>("result_type").Attr<Index>("activation").Attr<Index>("gated").Attr<Index>("replicas"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_embedding, embedding, ffi::Ffi::Bind()
    .Arg<Any>().Arg<S32>().Ret<F32>().Attr<Index>("at").Attr<Index>("type").Attr<Index>("replicas"));
// clang-format on

#pragma GCC visibility pop

}  // namespace nxgraph
