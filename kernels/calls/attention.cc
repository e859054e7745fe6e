// The custom calls for attention.
#include "../attention.h"

#include "calls.h"

namespace nxgraph {
namespace {

ffi::Error attention(F32 q, F32 k, F32 v, F32 pool, S32 positions, S32 slots, S32 tables, S32 sequences,
                     F32 slopes, F32 cos, F32 sin, ffi::Result<F32> out, ffi::Result<F32> new_pool,
                     Index first_head, float scale, Index window, float softcap, Index interleaved,
                     Index replicas) {
  if (pool.typed_data() != new_pool->typed_data()) {
    return ffi::Error::InvalidArgument("the KV pool must be aliased with its result");
  }
  const Rotary rotary{cos.typed_data(), sin.typed_data(), cos.dimensions().back(), interleaved != 0};
  Threads threads(replicas);
  kernels().attention({q.typed_data(),
                       k.typed_data(),
                       v.typed_data(),
                       new_pool->typed_data(),
                       out->typed_data(),
                       positions.typed_data(),
                       slots.typed_data(),
                       tables.typed_data(),
                       optional<int32_t>(sequences),
                       optional<float>(slopes),
                       rotary,
                       q.dimensions()[0],
                       q.dimensions()[1],
                       k.dimensions()[1],
                       k.dimensions()[2],
                       v.dimensions()[2],
                       pool.dimensions()[0],
                       tables.dimensions()[0],
                       tables.dimensions()[1],
                       pool.dimensions()[1],
                       first_head,
                       window,
                       scale,
                       softcap},
                      threads);
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_attention, attention, ffi::Ffi::Bind()
    .Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>()
    .Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>().Ret<F32>()
    .Attr<Index>("first_head").Attr<float>("scale").Attr<Index>("window").Attr<float>("softcap")
    .Attr<Index>("interleaved").Attr<Index>("replicas"));
// clang-format on

#pragma GCC visibility pop

}  // namespace nxgraph
