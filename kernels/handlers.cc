// The kernels as XLA custom calls. nxgraph/backends/cpu/lowerings.py is the other side of this contract,
// and is responsible for shapes and types. An optional operand that is absent has no elements.
#include <cstdlib>
#include <string_view>
#include <vector>

#include "all_reduce.h"
#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace nxgraph {
namespace {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using U8 = ffi::Buffer<ffi::U8>;

// The best build that this CPU runs, unless NXGRAPH_ISA names a lesser one.
const Kernels& kernels() {
  static const Kernels& chosen = []() -> const Kernels& {
    const char* setting = std::getenv("NXGRAPH_ISA");
    std::vector<const Kernels*> usable{&baseline::kKernels};
#if defined(__x86_64__)
    // Every CPU with AVX2 has F16C, and every one with these two has AVX-512's F and VL.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) usable.push_back(&avx2::kKernels);
    if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq")) {
      usable.push_back(&avx512::kKernels);
    }
#endif
    for (const Kernels* build : usable) {
      if (setting && std::string_view(setting) == build->isa) return *build;
    }
    return *usable.back();
  }();
  return chosen;
}

Type type_of(const Any& buffer) {
  switch (buffer.element_type()) {
    case ffi::BF16:
      return Type::kBFloat16;
    case ffi::F16:
      return Type::kFloat16;
    case ffi::S8:
      return Type::kInt8;
    default:
      return Type::kFloat32;
  }
}

template <class T, class Buffer>
const T* optional(const Buffer& buffer) {
  return buffer.element_count() ? static_cast<const T*>(buffer.untyped_data()) : nullptr;
}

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

ffi::Error norm(F32 x, F32 weight, F32 bias, ffi::Result<F32> out, Index kind, float eps, float offset,
                Index replicas) {
  const Index width = x.dimensions().back();
  Threads threads(replicas);
  kernels().norm({NormKind(kind), optional<float>(weight), optional<float>(bias), eps, offset},
                 x.typed_data(), x.element_count() / width, width, out->typed_data(), threads);
  return ffi::Error::Success();
}

ffi::Error attention(F32 q, F32 k, F32 v, F32 pool, S32 positions, S32 slots, S32 tables, S32 sequences,
                     F32 slopes, F32 cos, F32 sin, ffi::Result<F32> out, ffi::Result<F32> new_pool,
                     float scale, Index window, float softcap, Index interleaved, Index replicas) {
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
                       window,
                       scale,
                       softcap},
                      threads);
  return ffi::Error::Success();
}

ffi::Error choose(U8 mask, F32 logits, F32 penalties, F32 params, F32 noise, ffi::Result<S32> out,
                  Index replicas) {
  Threads threads(replicas);
  kernels().choose({mask.typed_data(), logits.typed_data(), penalties.typed_data(), optional<float>(params),
                    noise.typed_data(), out->typed_data(), logits.dimensions()[0], logits.dimensions()[1],
                    noise.dimensions().back()},
                   threads);
  return ffi::Error::Success();
}

ffi::Error sum_replicas(ffi::RunId run, F32 x, S32 rank, ffi::Result<F32> out, Index replicas) {
  const bool met = all_reduce({run.run_id, *rank.typed_data(), replicas, x.typed_data(), out->typed_data(),
                               Index(x.element_count())});
  return met ? ffi::Error::Success() : ffi::Error::Internal("a replica never reached an all-reduce");
}

// Leaves its result untouched, so that none of its pages is resident until it is used.
ffi::Error empty(ffi::Result<Any>) { return ffi::Error::Success(); }

}  // namespace

#pragma GCC visibility push(default)

extern "C" const char* nxgraph_isa() { return kernels().isa; }
extern "C" const char* nxgraph_sources_hash() { return NX_SOURCES_HASH; }
extern "C" void nxgraph_set_threads(int count) { thread_count = count; }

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

XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_norm, norm, ffi::Ffi::Bind()
    .Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>()
    .Attr<Index>("norm").Attr<float>("eps").Attr<float>("offset").Attr<Index>("replicas"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_attention, attention, ffi::Ffi::Bind()
    .Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<S32>().Arg<S32>().Arg<S32>().Arg<S32>()
    .Arg<F32>().Arg<F32>().Arg<F32>().Ret<F32>().Ret<F32>()
    .Attr<float>("scale").Attr<Index>("window").Attr<float>("softcap").Attr<Index>("interleaved")
    .Attr<Index>("replicas"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_choose, choose, ffi::Ffi::Bind()
    .Arg<U8>().Arg<F32>().Arg<F32>().Arg<F32>().Arg<F32>().Ret<S32>().Attr<Index>("replicas"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_all_reduce, sum_replicas, ffi::Ffi::Bind()
    .Ctx<ffi::RunId>().Arg<F32>().Arg<S32>().Ret<F32>().Attr<Index>("replicas"));

XLA_FFI_DEFINE_HANDLER_SYMBOL(nxgraph_empty, empty, ffi::Ffi::Bind().Ret<Any>());
// clang-format on

#pragma GCC visibility pop

}  // namespace nxgraph
