#include "strips.h"

#include "functions.h"
#include "tiles.h"

namespace nxgraph::NX_ISA {
namespace {

// Products are summed this many at a time. One sum along the whole depth has three times the rounding error.
constexpr Index kSpan = 8 * kChunk;

// Strip `index` of a packed matrix that has `length` elements for each output.
template <class T>
const T* strip_at(const void* strips, Index index, Index length) {
  return static_cast<const T*>(strips) + index * length * kStrip;
}

// Fetches a little of the next strip at every step, so that reading overlaps arithmetic.
struct Prefetcher {
  uintptr_t address;
  Index step;

  NX_INLINE void advance(int lines = 1) {
    NX_UNROLL for (int i = 0; i < lines; ++i)
        __builtin_prefetch(reinterpret_cast<const void*>(address + 64 * i));
    address += step;
  }
};

// One tile passes over the weights just once, and then it is faster to stay a little ahead in the same
// stream.
uintptr_t fetch_from(const Rows& x, const void* weights, const void* next) {
  constexpr Index kLead = 4096;
  return x.count <= kTileRows ? reinterpret_cast<uintptr_t>(weights) + kLead
                              : reinterpret_cast<uintptr_t>(next);
}

// Deals the next strip out over the tiles, in proportion to the time each takes.
class Lookahead {
 public:
  Lookahead(uintptr_t next, Index rows, Index steps, Index bytes_a_step)
      : address_(next), rows_(rows), steps_(steps), bytes_(bytes_a_step) {}

  Prefetcher share(Index rows, Index panels) {
    const Prefetcher ahead{address_, ceil_div(bytes_ * rows * panels, 2 * rows_)};
    address_ += ahead.step * steps_;
    return ahead;
  }

 private:
  uintptr_t address_;
  Index rows_, steps_, bytes_;
};

template <class Format, int Rows, int Panels>
__attribute__((noinline)) void float_tile(const float* x, Index depth,
                                          const typename Format::Element* weights, Prefetcher ahead,
                                          float* out) {
  for (Index k = 0; k < depth;) {
    Sums<Rows, Panels> sums;
    for (const Index stop = min(k + kSpan, depth); k < stop; x += (Rows - 1) * kChunk) {
      _Pragma("GCC unroll 1") for (const Index end = min(k + kChunk, stop); k < end; ++k, ++x) {
        ahead.advance(kStrip * sizeof *weights / 64);
        sums.add(x, kChunk, [&](int v) { return Format::read(weights + k * kStrip, v); });
      }
    }
    sums.add_to(out, kStrip);
  }
}

template <class Format>
void multiply_floats(const Rows& x, Strip strip, Strip next, float* out) {
  using Element = typename Format::Element;
  const Element* weights = strip_at<Element>(strip.matrix->strips, strip.index, x.depth);
  Lookahead lookahead(fetch_from(x, weights, strip_at<Element>(next.matrix->strips, next.index, x.depth)),
                      x.count, x.depth, kStrip * sizeof(Element));
  for_each_tile(x.count, [&](auto rows, auto panels, Index row, Index panel) {
    float_tile<Format, rows, panels>(x.floats + row * round_up(x.depth, kChunk), x.depth,
                                     weights + panel * kPanel, lookahead.share(rows, panels),
                                     out + row * kStrip + panel * kPanel);
  });
}

template <int Rows, int Panels>
__attribute__((noinline)) void int8_tile(const QuantisedGroup* x, Index groups, const int8_t* weights,
                                         const uint16_t* scales, Prefetcher ahead, Prefetcher scales_ahead,
                                         float* out) {
  constexpr int kVecs = Panels * kPanelVecs;
  for (Index group = 0; group < groups; ++group, ++x, weights += kGroup * kStrip, scales += kStrip) {
    scales_ahead.advance();
    Ints sums[Rows][kVecs] = {};
    _Pragma("GCC unroll 1") for (Index k = 0; k < kGroup; k += 2) {
      ahead.advance();
      Ints pairs[kVecs];
      NX_UNROLL for (int v = 0; v < kVecs; ++v) pairs[v] = load_pairs(weights + k * kStrip + v * 2 * kLanes);
      NX_UNROLL for (int row = 0; row < Rows; ++row) {
        const Ints input = load<int32_t>(x[row * groups].values + k) + Ints{};
        NX_UNROLL for (int v = 0; v < kVecs; ++v) sums[row][v] += dot_pairs(input, pairs[v]);
      }
    }
    NX_UNROLL for (int v = 0; v < kVecs; ++v) {
      const Vec scale = BFloat16::read(scales, v);
      NX_UNROLL for (int row = 0; row < Rows; ++row) {
        float* total = out + row * kStrip + v * kLanes;
        store(total, fma(to_float(sums[row][v]), scale * x[row * groups].scale, load(total)));
      }
    }
  }
}

void multiply_int8(const Rows& x, Strip strip, Strip next, float* out) {
  const Index groups = ceil_div(x.depth, kGroup), depth = groups * kGroup;
  const int8_t* weights = strip_at<int8_t>(strip.matrix->strips, strip.index, depth);
  const uint16_t* scales = strip_at<uint16_t>(strip.matrix->scales, strip.index, groups);
  Lookahead ahead(fetch_from(x, weights, strip_at<int8_t>(next.matrix->strips, next.index, depth)), x.count,
                  depth / 2, 2 * kStrip);
  Lookahead scales_ahead(
      reinterpret_cast<uintptr_t>(strip_at<uint16_t>(next.matrix->scales, next.index, groups)), x.count,
      groups, 2 * kStrip);
  for_each_tile(x.count, [&](auto rows, auto panels, Index row, Index panel) {
    int8_tile<rows, panels>(x.groups + row * groups, groups, weights + panel * 2 * kPanel,
                            scales + panel * kPanel, ahead.share(rows, panels),
                            scales_ahead.share(rows, panels), out + row * kStrip + panel * kPanel);
  });
}

}  // namespace

void quantise(const float* x, Index depth, QuantisedGroup* out) {
  using Shorts = int16_t __attribute__((vector_size(2 * kLanes)));
  for (Index begin = 0; begin < depth; begin += kGroup, ++out) {
    Vec values[kGroup / kLanes], top = splat(1e-30f);
    Ints is_nan{};
    NX_UNROLL for (int v = 0; v < kGroup / kLanes; ++v) {
      values[v] = load_first(x + begin + v * kLanes, depth - begin - v * kLanes);
      top = max(abs(values[v]), top);
      is_nan |= values[v] != values[v];
    }
    out->scale = any(is_nan) ? __builtin_nanf("") : max_lanes(top) / 32767;
    const Vec inverse = splat(1 / out->scale);
    NX_UNROLL for (int v = 0; v < kGroup / kLanes; ++v) {
      const Shorts rounded = __builtin_convertvector(Ints(fma(values[v], inverse, splat(kRounder))), Shorts);
      std::memcpy(out->values + v * kLanes, &rounded, sizeof rounded);
    }
  }
}

void interleave(const float* x, Index depth, Index row, Index count, float* rows) {
  const Index first = row / kTileRows * kTileRows, tile_rows = min<Index>(kTileRows, count - first);
  float* to = rows + first * round_up(depth, kChunk) + (row - first) * kChunk;
  for (Index k = 0; k < depth; k += kLanes) {
    store(to + k / kChunk * tile_rows * kChunk + k % kChunk, load_first(x + k, depth - k));
  }
}

void multiply(const Rows& rows, Strip strip, Strip next, float* out) {
  std::memset(out, 0, rows.count * kStrip * sizeof(float));
  switch (strip.matrix->type) {
    case Type::kFloat32:
      return multiply_floats<Float32>(rows, strip, next, out);
    case Type::kBFloat16:
      return multiply_floats<BFloat16>(rows, strip, next, out);
    case Type::kFloat16:
      return multiply_floats<Float16>(rows, strip, next, out);
    case Type::kInt8:
      return multiply_int8(rows, strip, next, out);
  }
}

}  // namespace nxgraph::NX_ISA
