// Products with float weights. Each span is summed apart and then added to the result, as one sum along the
// whole depth has three times the rounding error.
#include "dots.h"
#include "products.h"

namespace nxgraph::NX_ISA {
namespace {

// From this many rows on, widening a span once is faster than widening it in every tile.
constexpr Index kRowsToWiden = NX_WIDEN;

template <class Format, int Rows, int Panels, Index Prefetched>
__attribute__((noinline)) void tile(const float* x, const Span& span, int panel, Prefetcher ahead,
                                    float* out) {
  Sums<Rows, Panels> sums;
  read_span<Format, Panels * kPanelVecs>(
      span, panel * kPanelVecs, [&] { ahead.advance<Prefetched>(); },
      [&](Index k, const auto& read) __attribute__((always_inline)) { sums.add(x + k, kSpan, read); });
  sums.add_to(out + panel * kPanel, kStrip);
}

// `ahead` is the span that the prefetching follows.
template <class Format, int Accumulators, bool Widened>
NX_INLINE void multiply_span(const float* x, Index count, const Span& span, const Span& stored, Index bytes,
                             float* out) {
  cover<Accumulators>(
      count, stored, bytes, [&](auto rows, auto panels, Index row, int panel, Prefetcher ahead) {
        constexpr Index kPrefetched = Widened ? kLine : Format::kBytes * panels / 2;
        tile<Format, rows, panels, kPrefetched>(x + row * kSpan, span, panel, ahead, out + row * kStrip);
      });
}

template <class Format>
void multiply(const void* rows, Index count, const uint8_t* strip, Index depth, float* out) {
  constexpr bool kUnpacks = std::is_same_v<Format, BFloat16Blocks>;
  const float* x = static_cast<const float*>(rows);
  Format::for_each_span(strip, depth, [&](const Span& span, Index bytes) {
    if (count < kRowsToWiden || std::is_same_v<Format, Float32Blocks>) {
      multiply_span<Format, kUnpacks ? kUnpackingAccumulators : kAccumulators, false>(x, count, span, span,
                                                                                      bytes, out);
    } else {
      alignas(kLine) float floats[kSpan * kStrip];
      widen_span<Format>(span, floats);
      const Span widened{reinterpret_cast<const uint8_t*>(floats), span.blocks};
      multiply_span<Float32Blocks, kAccumulators, true>(x, count, widened, span, bytes, out);
    }
    x += count * kSpan;
  });
}

void copy_span(const float* span, void* out) { std::memcpy(out, span, kSpan * sizeof(float)); }

#if defined(NX_BFLOAT16_DOT)

void narrow_span(const float* span, void* out) {
  for (Index k = 0; k < kSpan; ++k) static_cast<uint16_t*>(out)[k] = load<uint32_t>(span + k) >> 16;
}

template <int Rows, int Panels>
__attribute__((noinline)) void pair_tile(const uint16_t* x, Span span, int panel, Prefetcher ahead,
                                         float* out) {
  using Format = BFloat16Blocks;
  constexpr int kVecs = Panels * kPanelVecs;
  Sums<Rows, Panels> sums;
  const Bytes table = Format::table(span);
  for (Index block = 0; block < span.blocks; ++block, x += Format::kDepth) {
    ahead.advance<Format::kBytes * Panels / 2>();
    Format::read_pairs<kVecs>(
        span, table, panel * kPanelVecs, [&](int pair, const Words* weights) __attribute__((always_inline)) {
          NX_UNROLL for (int row = 0; row < Rows; ++row) {
            const Words inputs = load<uint32_t>(x + row * kSpan + 2 * pair) + Words{};
            NX_UNROLL for (int v = 0; v < kVecs; ++v) {
              sums.sums[row][v] = add_bfloat16_pairs(sums.sums[row][v], weights[v], inputs);
            }
          }
        });
  }
  sums.add_to(out + panel * kPanel, kStrip);
}

void multiply_pairs(const void* rows, Index count, const uint8_t* strip, Index depth, float* out) {
  const uint16_t* x = static_cast<const uint16_t*>(rows);
  BFloat16Blocks::for_each_span(strip, depth, [&](const Span& span, Index bytes) {
    cover<kUnpackingAccumulators>(
        count, span, bytes, [&](auto height, auto panels, Index row, int panel, Prefetcher ahead) {
          pair_tile<height, panels>(x + row * kSpan, span, panel, ahead, out + row * kStrip);
        });
    x += count * kSpan;
  });
}

#endif

}  // namespace

Product float_product(Storage storage, [[maybe_unused]] Type type) {
  constexpr Index kBytes = kSpan * sizeof(float);
  if (storage == Storage::kFloat32) return {kBytes, copy_span, multiply<Float32Blocks>};
  if (storage == Storage::kFloat16) return {kBytes, copy_span, multiply<Float16Blocks>};
#if defined(NX_BFLOAT16_DOT)
  if (type == Type::kBFloat16) return {kBytes / 2, narrow_span, multiply_pairs};
#endif
  return {kBytes, copy_span, multiply<BFloat16Blocks>};
}

}  // namespace nxgraph::NX_ISA
