// Chooses the build of the kernels that this process runs.
#include <cstdlib>
#include <string_view>
#include <vector>

#include "threads.h"

namespace nxgraph {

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

#pragma GCC visibility push(default)
extern "C" const char* nxgraph_isa() { return kernels().isa; }
extern "C" const char* nxgraph_sources_hash() { return NX_SOURCES_HASH; }
extern "C" void nxgraph_set_threads(int count) { thread_count = count; }
#pragma GCC visibility pop

}  // namespace nxgraph
