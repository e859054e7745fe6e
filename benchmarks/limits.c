// Prints the machine's read bandwidth in bytes a second, and its float32 FMA rate in operations a second.
// Each is the best of several passes, on all of OpenMP's threads.
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__AVX512F__)
enum { kVectorBytes = 64 };
#elif defined(__AVX__)
enum { kVectorBytes = 32 };
#else
enum { kVectorBytes = 16 };
#endif
typedef float Vec __attribute__((vector_size(kVectorBytes)));

enum { kPasses = 4, kChains = 12, kFmaSteps = 20000000 };
static const long kBytes = 1L << 30;  // far more than any cache holds
static volatile float sink, factor = 0.5f;

// Each thread reads its share as `streams` interleaved runs, as the best number differs among CPUs.
static inline __attribute__((always_inline)) void read_share(const Vec* data, int streams) {
  const long run = kBytes / sizeof(Vec) / omp_get_num_threads() / streams / 2 * 2;
  const Vec* share = data + omp_get_thread_num() * run * streams;
  Vec sums[16] = {0};
  for (long i = 0; i < run; i += 2) {
    _Pragma("GCC unroll 16") for (int n = 0; n < 2 * streams; ++n) sums[n] += share[n / 2 * run + i + n % 2];
  }
  _Pragma("GCC unroll 16") for (int n = 0; n < 2 * streams; ++n) sink = sums[n][0];
}

static double bandwidth(const Vec* data, int streams) {
  const double start = omp_get_wtime();
#pragma omp parallel
  {
    if (streams == 1) read_share(data, 1);
    if (streams == 2) read_share(data, 2);
    if (streams == 4) read_share(data, 4);
    if (streams == 8) read_share(data, 8);
  }
  return kBytes / (omp_get_wtime() - start);
}

// Enough independent chains to hide the latency, and few enough to stay in registers.
static double fma_rate(void) {
  const double start = omp_get_wtime();
#pragma omp parallel
  {
    const Vec a = factor + (Vec){0};
    Vec chains[kChains];
    _Pragma("GCC unroll 16") for (int n = 0; n < kChains; ++n) chains[n] = a + factor * n;
    for (long i = 0; i < kFmaSteps; ++i) {
      _Pragma("GCC unroll 16") for (int n = 0; n < kChains; ++n) chains[n] = chains[n] * a + a;
    }
    _Pragma("GCC unroll 16") for (int n = 0; n < kChains; ++n) sink = chains[n][0];
  }
  const double operations = 2.0 * kFmaSteps * kChains * (sizeof(Vec) / sizeof(float));
  return operations * omp_get_max_threads() / (omp_get_wtime() - start);
}

static double larger(double a, double b) { return a > b ? a : b; }

int main(void) {
  Vec* data = aligned_alloc(1 << 21, kBytes);
  if (!data) return 1;
  madvise(data, kBytes, MADV_HUGEPAGE);
  memset(data, 0x3c, kBytes);
  double bytes = 0, operations = 0;
  for (int pass = 0; pass < kPasses; ++pass) {
    for (int streams = 1; streams <= 8; streams *= 2) bytes = larger(bytes, bandwidth(data, streams));
    operations = larger(operations, fma_rate());
  }
  printf("%.0f %.0f\n", bytes, operations);
  return 0;
}
