// Chooses the build of the kernels that this process runs.
#include <cstdlib>
#include <string_view>
#include <vector>

#include "threads.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

#define NX_DECLARE(isa)                 \
  namespace isa {                       \
  extern const Kernels kKernels;        \
  void linear(const Linear&, Threads&); \
  }

namespace nxgraph {

NX_DECLARE(baseline)
NX_DECLARE(avx2)
NX_DECLARE(avx2_vnni)
NX_DECLARE(avx512)
NX_DECLARE(avx512_vnni)
NX_DECLARE(avx512_bf16)
NX_DECLARE(neon_dot)
NX_DECLARE(neon_bf16)

namespace {

// A build with the linear kernel of an extension.
[[maybe_unused]] Kernels extended(Kernels build, const char* isa, decltype(Kernels::linear) linear) {
  build.isa = isa;
  build.linear = linear;
  return build;
}

#if defined(__x86_64__)

void add_usable(std::vector<Kernels>& builds) {
  // Every CPU with AVX2 has F16C, and every one with BW and DQ has AVX-512's F and VL.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return;
  builds.push_back(avx2::kKernels);
  unsigned eax = 0, ebx, ecx, edx;  // Not every compiler has a name for AVX-VNNI.
  __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx);
#if defined(NX_HAS_avx2_vnni)
  if (eax & 1 << 4) builds.push_back(extended(avx2::kKernels, "avx2_vnni", avx2_vnni::linear));
#endif
  if (!__builtin_cpu_supports("avx512bw") || !__builtin_cpu_supports("avx512dq")) return;
  builds.push_back(avx512::kKernels);
  if (!__builtin_cpu_supports("avx512vnni")) return;
#if defined(NX_HAS_avx512_vnni)
  builds.push_back(extended(avx512::kKernels, "avx512_vnni", avx512_vnni::linear));
#endif
#if defined(NX_HAS_avx512_bf16)
  if (eax & 1 << 5) builds.push_back(extended(avx512::kKernels, "avx512_bf16", avx512_bf16::linear));
#endif
}

#else

void add_usable([[maybe_unused]] std::vector<Kernels>& builds) {
#if defined(__APPLE__)
  const auto has = [](const char* name) {
    int value = 0;
    size_t size = sizeof value;
    return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value;
  };
  const bool dot = has("hw.optional.arm.FEAT_DotProd"), bf16 = has("hw.optional.arm.FEAT_BF16");
#elif defined(__linux__)
  const bool dot = getauxval(AT_HWCAP) & 1 << 20, bf16 = getauxval(AT_HWCAP2) & 1 << 14;
#else
  const bool dot = false, bf16 = false;
#endif
#if defined(NX_HAS_neon_dot)
  if (dot) builds.push_back(extended(baseline::kKernels, "neon_dot", neon_dot::linear));
#endif
#if defined(NX_HAS_neon_bf16)
  if (dot && bf16) builds.push_back(extended(baseline::kKernels, "neon_bf16", neon_bf16::linear));
#endif
}

#endif

// The builds that this CPU runs, with the best last.
std::vector<Kernels> usable() {
  std::vector<Kernels> builds{baseline::kKernels};
  add_usable(builds);
  return builds;
}

}  // namespace

const Kernels& kernels() {
  static const Kernels chosen = [] {
    const char* setting = std::getenv("NXGRAPH_ISA");
    for (const Kernels& build : usable()) {
      if (setting && std::string_view(setting) == build.isa) return build;
    }
    return usable().back();
  }();
  return chosen;
}

#pragma GCC visibility push(default)
extern "C" const char* nxgraph_isa() { return kernels().isa; }
extern "C" const char* nxgraph_usable_isa(size_t n) {
  return n < usable().size() ? usable()[n].isa : nullptr;
}
extern "C" const char* nxgraph_sources_hash() { return NX_SOURCES_HASH; }
extern "C" void nxgraph_set_threads(int count) { thread_count = count; }
#pragma GCC visibility pop

}  // namespace nxgraph
