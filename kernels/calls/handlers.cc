// The kernels as XLA custom calls. The lowerings in nxgraph/backends/cpu/ are the other side of this
// contract, and are responsible for shapes and types. An optional operand that is absent has no elements.
#include "all_reduce.h"
#include "chain.h"
#include "scratch.h"
#include "xla/ffi/api/ffi.h"

namespace nxgraph {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using U8 = ffi::Buffer<ffi::U8>;

template <class T, class Buffer>
const T* optional(const Buffer& buffer) {
  return buffer.element_count() ? static_cast<const T*>(buffer.untyped_data()) : nullptr;
}

// The chain's calls find their buffers among its other operands and its results.
ffi::Error chain(S32 calls, ffi::RemainingArgs operands, ffi::RemainingRets results, Index replicas) {
  constexpr void (*kCalls[])(Arguments&, Threads&) = {
      call_linear,      call_embedding,        call_norm,       call_attention, call_route,
      call_convolution, call_linear_attention, call_elementwise};
  const Scratch<void*> bases(operands.size() + results.size());
  for (size_t i = 0; i < operands.size(); ++i) bases[i] = operands.get<Any>(i)->untyped_data();
  for (size_t i = 0; i < results.size(); ++i)
    bases[operands.size() + i] = (*results.get<Any>(i))->untyped_data();
  Arguments next(calls.typed_data(), bases);
  Threads threads(replicas);
  for (Index count = next.integer(); count; --count) kCalls[next.integer()](next, threads);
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
  use_huge_pages(result->untyped_data(), result->size_bytes());
  return ffi::Error::Success();
}

}  // namespace

#pragma GCC visibility push(default)

// clang-format off
XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_chain, chain, ffi::Ffi::Bind()
    .Arg<S32>().RemainingArgs().RemainingRets().Attr<Index>("replicas"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_choose, choose, ffi::Ffi::Bind()
    .Arg<U8>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Ret<S32>().RemainingRets().Attr<Index>("replicas"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_all_reduce, sum_replicas, ffi::Ffi::Bind()
    .Ctx<ffi::RunId>().Arg<F32>().Arg<S32>().Ret<F32>().Attr<Index>("replicas"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_empty, empty, ffi::Ffi::Bind().Ret<Any>());
// clang-format on

#pragma GCC visibility pop

}  // namespace nxgraph
