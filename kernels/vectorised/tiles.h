// The register tile behind every product: a few rows times a strip or a panel, which is half of one. Each
// output has an accumulator of its own that follows the depth, so the shape of the tile never changes a
// result.
#pragma once

#include "matrix.h"
#include "simd.h"

namespace nxgraph::NX_ISA {

constexpr Index kPanel = kStrip / 2;
constexpr int kPanelVecs = kPanel / kLanes;
constexpr int kTileRows = kAccumulators / (kPanelVecs > 1 ? kPanelVecs : 2);

template <int N>
using Constant = std::integral_constant<int, N>;

// Covers `rows` rows and two panels with calls of tile(Constant<rows>, Constant<panels>, row, panel).
// A tile takes both panels at once if the registers hold their sums.
template <int Rows = kTileRows, class Tile>
NX_INLINE void for_each_tile(Index rows, const Tile& tile, Index row = 0) {
  for (; row + Rows <= rows; row += Rows) {
    if constexpr (2 * Rows * kPanelVecs <= kAccumulators) {
      tile(Constant<Rows>{}, Constant<2>{}, row, 0);
    } else {
      for (int panel = 0; panel < 2; ++panel) tile(Constant<Rows>{}, Constant<1>{}, row, panel);
    }
  }
  if constexpr (Rows > 1) for_each_tile<Rows - 1>(rows, tile, row);
}

struct Float32 {
  static NX_INLINE Vec read(const float* from, int v) { return load(from + v * kLanes); }
};

template <int Rows, int Panels>
struct Sums {
  static constexpr int kVecs = Panels * kPanelVecs;
  Vec sums[Rows][kVecs] = {};

  // sums[row][v] += x[row * stride] * read(v)
  template <class Read>
  NX_INLINE void add(const float* x, Index stride, const Read& read) {
    if constexpr (kVecs <= Rows) {
      Vec weights[kVecs];
      NX_UNROLL for (int v = 0; v < kVecs; ++v) weights[v] = read(v);
      NX_UNROLL for (int row = 0; row < Rows; ++row) {
        const Vec input = splat(x[row * stride]);
        NX_UNROLL for (int v = 0; v < kVecs; ++v) sums[row][v] = fma(input, weights[v], sums[row][v]);
      }
    } else {  // The other way round, because here the inputs need fewer registers than the weights.
      Vec inputs[Rows];
      NX_UNROLL for (int row = 0; row < Rows; ++row) inputs[row] = splat(x[row * stride]);
      NX_UNROLL for (int v = 0; v < kVecs; ++v) {
        const Vec weight = read(v);
        NX_UNROLL for (int row = 0; row < Rows; ++row) sums[row][v] = fma(inputs[row], weight, sums[row][v]);
      }
    }
  }

  NX_INLINE void add_to(float* out, Index stride) {
    NX_UNROLL for (int row = 0; row < Rows; ++row) {
      NX_UNROLL for (int v = 0; v < kVecs; ++v) sums[row][v] += load(out + row * stride + v * kLanes);
    }
    write(out, stride);
  }

  NX_INLINE void write(float* out, Index stride) const {
    NX_UNROLL for (int row = 0; row < Rows; ++row) {
      NX_UNROLL for (int v = 0; v < kVecs; ++v) store(out + row * stride + v * kLanes, sums[row][v]);
    }
  }
};

}  // namespace nxgraph::NX_ISA
