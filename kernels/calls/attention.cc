// The custom call for attention.
#include "../attention.h"

#include "calls.h"

namespace nxgraph {
namespace {

// Without a `pool` operand, `new_pool` is working memory.
ffi::Error attention(F32 q, Any pool, F32 k, F32 v, F32 slopes, F32 cos, F32 sin, S32 first_head,
                     S32 positions, S32 slots, S32 tables, S32 sequences, ffi::Result<F32> out,
                     ffi::Result<Any> new_pool, Index stage, Index pool_type, Index compute, Index kv_heads,
                     Index key_size, Index value_size, Index window, Index causal, Index interleaved,
                     float scale, float softcap, Index replicas) {
  if (!pool.element_count()) {
    use_huge_pages(*new_pool);
  } else if (pool.untyped_data() != new_pool->untyped_data()) {
    return ffi::Error::InvalidArgument("the KV pool must be aliased with its result");
  }
  Attention call;
  call.stage = Stage(stage);
  call.q = q.typed_data();
  call.out = out->typed_data();
  call.k = optional<float>(k);
  call.v = optional<float>(v);
  call.slots = optional<int32_t>(slots);
  call.writes = slots.element_count();
  const auto shape = new_pool->dimensions();
  call.pool = {new_pool->untyped_data(), Type(pool_type), shape[0], shape[1], *first_head.typed_data()};
  call.positions = positions.typed_data();
  call.tables = tables.typed_data();
  call.sequences = optional<int32_t>(sequences);
  call.slopes = optional<float>(slopes);
  call.rotary = {cos.typed_data(), sin.typed_data(), cos.dimensions().back(), interleaved != 0};
  call.compute = Type(compute);
  call.tokens = q.dimensions()[0];
  call.heads = q.dimensions()[1];
  call.kv_heads = kv_heads;
  call.key_size = key_size;
  call.value_size = value_size;
  call.num_tables = tables.dimensions()[0];
  call.table_width = tables.dimensions()[1];
  call.window = window;
  call.causal = causal;
  call.scale = scale;
  call.softcap = softcap;
  Threads threads(replicas);
  kernels().attention(call, threads);
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_attention, attention, ffi::Ffi::Bind()
    .Arg<F32>().Arg<Any>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>()
    .Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>().Ret<F32>().Ret<Any>()
    .Attr<Index>("stage").Attr<Index>("pool_type").Attr<Index>("compute")
    .Attr<Index>("kv_heads").Attr<Index>("key_size").Attr<Index>("value_size").Attr<Index>("window")
    .Attr<Index>("causal").Attr<Index>("interleaved").Attr<float>("scale").Attr<float>("softcap")
    .Attr<Index>("replicas"));
// clang-format on

#pragma GCC visibility pop

}  // namespace nxgraph
