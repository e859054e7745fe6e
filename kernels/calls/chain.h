// A chain is many kernel calls in one custom call, as XLA takes some microseconds to make each of its own.
// nxgraph/backends/cpu/chains.py writes the calls as a list of integers.
#pragma once

#include <sys/mman.h>

#include <cstring>

#include "threads.h"

namespace nxgraph {

// An operand or a result. An optional operand that is absent has no elements, and is null.
struct Buffer {
  void* data;
  const int32_t* shape;
  Index rank, size;

  Index last() const { return shape[rank - 1]; }
  template <class T>
  operator T*() const {
    return size ? static_cast<T*>(data) : nullptr;
  }
};

// Reads one call after another: its numbers, then its operands, then its results.
class Arguments {
 public:
  Arguments(const int32_t* next, void* const* bases) : next_(next), bases_(bases) {}

  Index integer() { return *next_++; }

  float real() {
    float value;
    std::memcpy(&value, next_++, sizeof value);
    return value;
  }

  Buffer buffer() {
    char* base = static_cast<char*>(bases_[integer()]);
    const Index offset = integer() * kAlignment, rank = integer();
    Buffer buffer{base + offset, next_, rank, 1};
    for (Index axis = 0; axis < rank; ++axis) buffer.size *= integer();
    return buffer;
  }

 private:
  static constexpr Index kAlignment = 64;
  const int32_t* next_;
  void* const* bases_;
};

void call_linear(Arguments& next, Threads& threads);
void call_embedding(Arguments& next, Threads& threads);
void call_norm(Arguments& next, Threads& threads);
void call_attention(Arguments& next, Threads& threads);
void call_route(Arguments& next, Threads& threads);
void call_convolution(Arguments& next, Threads& threads);
void call_linear_attention(Arguments& next, Threads& threads);
void call_elementwise(Arguments& next, Threads& threads);

// For a pool. Attention reads a few kilobytes here and there, which is a fifth faster in huge pages.
inline void use_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#if defined(MADV_HUGEPAGE)
  constexpr Index kHugePage = 1 << 21;
  const auto start = reinterpret_cast<Index>(data);
  const Index begin = round_up(start, kHugePage), end = (start + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace nxgraph
