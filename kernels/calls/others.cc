// The custom calls for norms, sampling, the all-reduce and allocation.
#include "../all_reduce.h"
#include "calls.h"

namespace nxgraph {
namespace {

ffi::Error norm(F32 x, F32 weight, F32 bias, ffi::Result<F32> out, Index kind, float eps, float offset,
                Index type, Index replicas) {
  const Index width = x.dimensions().back();
  Threads threads(replicas);
  kernels().norm({NormKind(kind), optional<float>(weight), optional<float>(bias), eps, offset, Type(type)},
                 x.typed_data(), x.element_count() / width, width, out->typed_data(), threads);
  return ffi::Error::Success();
}

ffi::Error choose(U8 mask, F32 logits, F32 penalties, F32 params, F32 noise, ffi::Result<S32> out,
                  ffi::RemainingRets margins, Index replicas) {
  Threads threads(replicas);
  kernels().choose({mask.typed_data(), logits.typed_data(), penalties.typed_data(), optional<float>(params),
                    noise.typed_data(), out->typed_data(),
                    margins.empty() ? nullptr : (*margins.get<F32>(0))->typed_data(), logits.dimensions()[0],
                    logits.dimensions()[1], noise.dimensions().back()},
                   threads);
  return ffi::Error::Success();
}

ffi::Error sum_replicas(ffi::RunId run, F32 x, S32 rank, ffi::Result<F32> out, Index replicas) {
  const bool met = all_reduce({run.run_id, *rank.typed_data(), replicas, x.typed_data(), out->typed_data(),
                               Index(x.element_count())});
  return met ? ffi::Error::Success() : ffi::Error::Internal("a replica never reached an all-reduce");
}

// Leaves its result untouched, so that none of its pages is resident until it is used.
ffi::Error empty(ffi::Result<Any> result) {
  use_huge_pages(*result);
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_norm, norm, ffi::Ffi::Bind()
    .Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>()
    .Attr<Index>("norm").Attr<float>("eps").Attr<float>("offset").Attr<Index>("type")
    .Attr<Index>("replicas"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_choose, choose, ffi::Ffi::Bind()
    .Arg<U8>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Ret<S32>().RemainingRets().Attr<Index>("replicas"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_all_reduce, sum_replicas, ffi::Ffi::Bind()
    .Ctx<ffi::RunId>().Arg<F32>().Arg<S32>().Ret<F32>().Attr<Index>("replicas"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_empty, empty, ffi::Ffi::Bind().Ret<Any>());
// clang-format on

#pragma GCC visibility pop

}  // namespace nxgraph
