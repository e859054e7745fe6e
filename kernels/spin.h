// Waiting without sleeping.
#pragma once

#include <thread>

namespace nxgraph {

// Spins for a few microseconds, then offers the core to whoever else needs it.
template <class Condition>
bool spin_for(const Condition& condition) {
  for (int i = 0; i < 256; ++i) {
    if (condition()) return true;
#if defined(__x86_64__)
    __builtin_ia32_pause();
#else
    asm volatile("yield");
#endif
  }
  std::this_thread::yield();
  return false;
}

}  // namespace nxgraph
