// Products with quantised weights. The rows are rounded too, group by group, and multiplied as integers:
// to int16 for int8 weights, and to int8 for int4 weights.
#include "../functions.h"
#include "dots.h"
#include "products.h"

namespace nxgraph::NX_ISA {
namespace {

constexpr Index kSpanGroups = kSpan / kGroup;

template <class T>
struct Group {
  T values[kGroup];
  float scale;
  int32_t sum_times_zero;  // -8 times the sum of the values, as int4 weights are stored plus 8
};

template <class T>
void round_span(const float* x, void* groups) {
  typedef T Narrow __attribute__((vector_size(sizeof(T) * kLanes)));
  constexpr float kLargest = sizeof(T) == 1 ? 127 : 32767;
  for (Group<T>*out = static_cast<Group<T>*>(groups), *end = out + kSpanGroups; out < end;
       ++out, x += kGroup) {
    Ints top = Ints(splat(1e-30f)), sums{};  // Sizes have the order of their bits, with NaN on top.
    NX_UNROLL for (Index i = 0; i < kGroup; i += kLanes) top = max(Ints(abs(load(x + i))), top);
    const int32_t bits =
        fold<kLanes>(reinterpret_cast<const int32_t*>(&top), [](auto a, auto b) { return max(a, b); });
    out->scale = load<float>(&bits) / kLargest;
    const Vec inverse = splat(1 / out->scale);
    NX_UNROLL for (Index i = 0; i < kGroup; i += kLanes) {
      const Ints values = Ints(Words(fma(load(x + i), inverse, splat(kRounder))) << 16) >> 16;
      const Narrow narrow = __builtin_convertvector(values, Narrow);
      std::memcpy(out->values + i, &narrow, sizeof narrow);
      sums += values;
    }
    out->sum_times_zero = sizeof(T) == 1 ? -8 * sum_lanes(sums) : 0;
  }
}

// Each format multiplies one block by one group of each row, and calls done(row, v, the integer sums).
struct Int8Tile : Int8Blocks {
  using Input = Group<int16_t>;
  static constexpr int kSums = kAccumulators;

  template <int Rows, int Vecs, class Done>
  static NX_INLINE void multiply(const Input* x, const uint8_t* block, int first, const Done& done) {
    const int8_t* weights = reinterpret_cast<const int8_t*>(block) + first * 2 * kLanes;
    Ints sums[Rows][Vecs] = {};
    _Pragma(NX_I8U) for (Index k = 0; k < kGroup; k += 2) {
      Ints pairs[Vecs];
      NX_UNROLL for (int v = 0; v < Vecs; ++v) pairs[v] = load_pairs(weights + k * kStrip + v * 2 * kLanes);
      NX_UNROLL for (int row = 0; row < Rows; ++row) {
        const Ints inputs = load<int32_t>(x[row * kSpanGroups].values + k) + Ints{};
        NX_UNROLL for (int v = 0; v < Vecs; ++v) sums[row][v] = add_pairs(sums[row][v], inputs, pairs[v]);
      }
    }
    NX_UNROLL for (int v = 0; v < Vecs; ++v) {
      NX_UNROLL for (int row = 0; row < Rows; ++row) done(row, v, sums[row][v]);
    }
  }
};

struct Int4Tile : Int4Blocks {
  using Input = Group<int8_t>;
  static constexpr int kSums = kUnpackingAccumulators;

  template <int Rows, int Vecs, class Done>
  static NX_INLINE void multiply(const Input* x, const uint8_t* block, int first, const Done& done) {
    QuadSums sums[Rows][Vecs];
    _Pragma(NX_I4U) for (Index k = 0; k < kGroup / 2; k += 4) {
      NX_UNROLL for (int half = 0; half < 2; ++half) {
        Bytes values[Vecs];
        NX_UNROLL for (int v = 0; v < Vecs; ++v) {
          const Bytes both = load<Bytes>(block + k * kStrip + (first + v) * sizeof(Bytes));
          values[v] = half ? nibbles<1>(both) : nibbles<0>(both);
        }
        NX_UNROLL for (int row = 0; row < Rows; ++row) {
          const Ints inputs = load<int32_t>(x[row * kSpanGroups].values + half * 16 + k) + Ints{};
          NX_UNROLL for (int v = 0; v < Vecs; ++v) sums[row][v].add(values[v], inputs);
        }
      }
    }
    NX_UNROLL for (int v = 0; v < Vecs; ++v) {
      NX_UNROLL for (int row = 0; row < Rows; ++row) {
        done(row, v, sums[row][v].total() + x[row * kSpanGroups].sum_times_zero);
      }
    }
  }
};

template <class Format, int Rows, int Panels>
__attribute__((noinline)) void tile(const typename Format::Input* __restrict x, Span span, int panel,
                                    Prefetcher ahead, float* __restrict out) {
  const int first = panel * kPanelVecs;
  for (Index group = 0; group < span.blocks; ++group, ++x, span.data += Format::kBytes) {
    ahead.advance_by_step();
    Format::template multiply<Rows, Panels * kPanelVecs>(
        x, span.data, first, [&](int row, int v, Ints sums) __attribute__((always_inline)) {
          float* total = out + row * kStrip + (first + v) * kLanes;
          const Vec scale = Format::scales(span.data, first, v) * x[row * kSpanGroups].scale;
          store(total, fma(to_float(sums), scale, load(total)));
        });
  }
}

template <class Format>
void multiply(const void* rows, Index count, const uint8_t* strip, Index depth, float* out) {
  const auto* x = static_cast<const typename Format::Input*>(rows);
  Format::for_each_span(strip, depth, [&](const Span& span, Index bytes) {
    cover<Format::kSums>(
        count, span, bytes, [&](auto height, auto panels, Index row, int panel, Prefetcher ahead) {
          tile<Format, height, panels>(x + row * kSpanGroups, span, panel, ahead, out + row * kStrip);
        });
    x += count * kSpanGroups;
  });
}

}  // namespace

Product integer_product(Storage storage) {
  if (storage == Storage::kInt8)
    return {kSpanGroups * sizeof(Int8Tile::Input), round_span<int16_t>, multiply<Int8Tile>};
  return {kSpanGroups * sizeof(Int4Tile::Input), round_span<int8_t>, multiply<Int4Tile>};
}

}  // namespace nxgraph::NX_ISA
