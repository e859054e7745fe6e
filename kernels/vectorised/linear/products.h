// A block of rows times one strip of a packed matrix: the inner loops of `linear`.
#pragma once

#include "../formats.h"
#include "../tiles.h"
#include "tune.h"
namespace nxgraph::NX_ISA {

// The rows are first put in the form that suits the matrix, as [spans, rows, span_bytes].
struct Product {
  Index span_bytes;
  void (*prepare)(const float* span, void* out);
  // out[count, kStrip] += rows @ strip.T
  void (*multiply)(const void* rows, Index count, const uint8_t* strip, Index depth, float* out);
};

// `type` is that of the rows' values.
Product float_product(Storage storage, Type type);
Product integer_product(Storage storage);

// Fetches a little of the weights that come next at every block, so that reading overlaps arithmetic.
struct Prefetcher {
  uintptr_t address;
  Index step;

  template <Index Size>
  NX_INLINE void advance() {
    NX_UNROLL for (Index at = 0; at < Size; at += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + at), 0, NX_LOCALITY);
    }
    address += step;
  }

  // For large blocks, where a loop costs less than fetching lines twice.
  NX_INLINE void advance_by_step() {
    for (Index at = 0; at < step; at += kLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(address + at), 0, NX_LOCALITY);
    }
    address += step;
  }
};

// Calls visit(Constant<n>), for 1 <= n <= Most.
template <int Most, class Visit>
NX_INLINE void with_constant(Index n, const Visit& visit) {
  if (Most == 1 || n == Most) return visit(Constant<Most>{});
  if constexpr (Most > 1) with_constant<Most - 1>(n, visit);
}

// Covers `count` rows and a span of `bytes` with tiles of even heights and at most `Accumulators` sums. Calls
// tile(Constant<rows>, Constant<panels>, row, panel, prefetcher). The tiles share the prefetching.
template <int Accumulators, class Tile>
NX_INLINE void cover(Index count, const Span& span, Index bytes, const Tile& tile) {
  constexpr int kMostRows = Accumulators / (kPanelVecs > 1 ? kPanelVecs : 2);
  constexpr Index kLead = NX_LEAD;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(span.data) + kLead;
  if (2 * count * kPanelVecs > Accumulators) ahead += bytes;  // The first tile reads the whole span.
  const float share = float(bytes) / (2 * count * span.blocks);
  for (Index row = 0, tiles = ceil_div(count, kMostRows); tiles; --tiles) {
    const Index height = tiles == 1 ? count - row : (int(count - row) + int(tiles) - 1) / int(tiles);
    with_constant<kMostRows>(height, [&](auto rows) __attribute__((always_inline)) {
      constexpr int kPanels = 2 * rows * kPanelVecs <= Accumulators ? 2 : 1;
      const Index step = share * (rows * kPanels) + 0.99f;
      for (int panel = 0; panel < 2; panel += kPanels, ahead += step * span.blocks) {
        tile(rows, Constant<kPanels>{}, row, panel, Prefetcher{ahead, step});
      }
    });
    row += height;
  }
}

// The sums that a tile may hold if it also unpacks its weights in registers.
constexpr int kUnpackingAccumulators = kAccumulators > 8 ? kAccumulators * NX_UA / 6 : kAccumulators;

}  // namespace nxgraph::NX_ISA
