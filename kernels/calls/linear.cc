// The custom calls that read packed matrices.
#include "calls.h"

namespace nxgraph {
namespace {

Matrix matrix(const Any& strips, const Any& scales, Index outputs) {
  return {strips.untyped_data(), optional<uint16_t>(scales), type_of(strips), outputs};
}

// `weights` holds the strips, scales and bias of each projection in turn.
ffi::Error linear(F32 x, F32 norm_weight, F32 norm_bias, F32 residual, S32 chosen, ffi::RemainingArgs weights,
                  ffi::RemainingRets outs, Index norm, float eps, float offset, Index activation,
                  Index experts, Index replicas) {
  const bool gated = weights.size() > 3 * outs.size();
  std::vector<Projection> projections(weights.size() / 3);
  for (size_t i = 0; i < projections.size(); ++i) {
    auto out = *outs.get<F32>(gated ? 0 : i);
    const auto weight = [&](size_t part) { return *weights.get<Any>(3 * i + part); };
    projections[i] = {matrix(weight(0), weight(1), out->dimensions().back()), optional<float>(weight(2)),
                      out->typed_data()};
  }
  const Index depth = x.dimensions().back(), inputs = x.element_count() / depth;
  const Index rows = chosen.element_count() ? chosen.element_count() : inputs;
  Threads threads(replicas);
  kernels().linear(
      {x.typed_data(), rows, depth,
       Norm{NormKind(norm), optional<float>(norm_weight), optional<float>(norm_bias), eps, offset},
       projections.data(), Index(projections.size()), Activation(activation), gated,
       optional<float>(residual), optional<int32_t>(chosen), experts, rows / inputs},
      threads);
  return ffi::Error::Success();
}

ffi::Error embedding(Any strips, S32 ids, ffi::Result<F32> out, Index rows) {
  kernels().embedding({strips.untyped_data(), nullptr, type_of(strips), rows}, out->dimensions().back(),
                      ids.typed_data(), ids.element_count(), out->typed_data());
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

extern "C" void nxgraph_pack(const void* from, Index element_bytes, Index bfloat16, Index outputs,
                             Index depth, Index output_stride, Index depth_stride, void* to) {
  Threads threads(1);
  kernels().pack({from, element_bytes, outputs, depth, output_stride, depth_stride, bfloat16 != 0}, to,
                 threads);
}

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_linear, linear, ffi::Ffi::Bind()
    .Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<S32>().RemainingArgs().RemainingRets()
    .Attr<Index>("norm").Attr<float>("eps").Attr<float>("offset").Attr<Index>("activation")
    .Attr<Index>("experts").Attr<Index>("replicas"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_embedding, embedding, ffi::Ffi::Bind()
    .Arg<Any>().Arg<S32>().Ret<F32>().Attr<Index>("rows"));
// clang-format on

#pragma GCC visibility pop

}  // namespace nxgraph
