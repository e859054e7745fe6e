// Working memory that each thread keeps between calls. malloc hands large blocks back to the system,
// and faulting them in again made sampling four times slower.
#pragma once

#include "kernels.h"

namespace nxgraph {

void* push_scratch(Index bytes);
void pop_scratch();

// Uninitialised, and aligned to a cache line. It must live on the stack of the thread that made it.
template <class T>
class Scratch {
 public:
  NX_INLINE explicit Scratch(Index count) : data_(static_cast<T*>(push_scratch(count * sizeof(T)))) {}
  NX_INLINE ~Scratch() { pop_scratch(); }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  NX_INLINE operator T*() const { return data_; }

 private:
  T* data_;
};

}  // namespace nxgraph
