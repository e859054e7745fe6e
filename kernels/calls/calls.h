// The kernels as XLA custom calls. The lowerings in nxgraph/backends/cpu/ are the other side of this
// contract, and are responsible for shapes and types. An optional operand that is absent has no elements.
#pragma once

#include <sys/mman.h>

#include "threads.h"
#include "xla/ffi/api/ffi.h"

namespace nxgraph {

namespace ffi = xla::ffi;
using Any = ffi::AnyBuffer;
using F32 = ffi::Buffer<ffi::F32>;
using S32 = ffi::Buffer<ffi::S32>;
using U8 = ffi::Buffer<ffi::U8>;

inline Type type_of(const Any& buffer) {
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

// For a pool. Attention reads a few kilobytes here and there, which is a fifth faster in huge pages.
inline void use_huge_pages([[maybe_unused]] const Any& buffer) {
#if defined(MADV_HUGEPAGE)
  constexpr Index kHugePage = 1 << 21;
  const auto start = reinterpret_cast<Index>(buffer.untyped_data());
  const Index begin = round_up(start, kHugePage), end = (start + buffer.size_bytes()) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace nxgraph
