// How each storage lays out a strip. A strip is a sequence of blocks, each with a few inputs of all its
// outputs. Inputs past the matrix's depth have weights of 0.
#pragma once

#include "bytes.h"
#include "matrix.h"

namespace nxgraph::NX_ISA {

constexpr Index kLine = 64;
constexpr int kStripVecs = kStrip / kLanes;

// With two planes, each holds half of every strip's outputs, so that a thread reads two streams at once.
// That is a fifth faster than one stream on Zen 3, and a fifth slower on Zen 5, which has AVX-512.
// The layouts below describe a whole block. Each of its arrays over kStrip is cut in half.
constexpr int kPlanes = kLanes == 16 ? 1 : 2;
constexpr int kPlaneVecs = kStripVecs / kPlanes;

// Consecutive blocks of a strip.
struct Span {
  const uint8_t* data;
  Index plane, blocks;
  uint32_t plain = 0;              // bfloat16 only: a bit for each block that keeps its 16 bits
  const uint8_t* table = nullptr;  // bfloat16 only: the high byte of each code

  // Vector `v` of the first block's array at `offset`, in which an output has `Size` bytes.
  template <Index Size>
  NX_INLINE const uint8_t* at(size_t offset, int v) const {
    return data + v / kPlaneVecs * plane + offset / kPlanes + v % kPlaneVecs * kLanes * Size;
  }
  NX_INLINE void skip(Index block_bytes) { data += block_bytes / kPlanes; }
};

// A format whose blocks have one size.
template <Index Depth, Index Size>
struct Blocks {
  static constexpr Index kDepth = Depth, kBytes = Size;

  // Calls visit(span, its bytes in one plane) for each kSpan inputs.
  template <class Visit>
  static NX_INLINE void for_each_span(Strip strip, const Visit& visit) {
    for (Index k = 0; k < strip.depth; k += kSpan, strip.data += kSpan / kDepth * kBytes / kPlanes) {
      const Index blocks = ceil_div(min(kSpan, strip.depth - k), kDepth);
      visit(Span{strip.data, strip.plane, blocks}, blocks * kBytes / kPlanes);
    }
  }
};

// `read_block` takes the next block off a span, and calls visit(k, read) for each of its inputs in order.
// read(v) then gives the weights of vector v of the outputs, for v < Vecs.

// A block is [4 inputs, kStrip].
struct Float32Blocks : Blocks<4, 4 * kStrip * 4> {
  template <int Vecs, class Visit>
  static NX_INLINE void read_block(Span& span, const Visit& visit) {
    NX_UNROLL for (int k = 0; k < kDepth; ++k) {
      visit(k, [&](int v) { return load(span.at<4>(4 * k * kStrip, v)); });
    }
    span.skip(kBytes);
  }
};

struct Float16Blocks : Blocks<4, 4 * kStrip * 2> {
  template <int Vecs, class Visit>
  static NX_INLINE void read_block(Span& span, const Visit& visit) {
    NX_UNROLL for (int k = 0; k < kDepth; ++k) {
      visit(k, [&](int v) {
        return load_float16(reinterpret_cast<const uint16_t*>(span.at<2>(2 * k * kStrip, v)));
      });
    }
    span.skip(kBytes);
  }
};

// Lossless, in about 12 bits a weight. A weight's high byte is its sign and most of its exponent, and nearly
// all of a strip's high bytes are among 16 values: eight consecutive ones, with either sign.
//
// A plain block is [2 pairs of inputs, kStrip, 2]. If all its high bytes are in the strip's table, it is
// stored as three lines instead: a 4-bit code for each high byte, then the low bytes of each pair of inputs.
// A strip starts with its table and each span's `plain`. A second plane leaves that room empty.
struct BFloat16Blocks {
  static constexpr Index kDepth = 4, kBytes = 3 * kLine, kPlainBytes = 4 * kLine;

  static NX_INLINE Index header_bytes(Index depth) {
    return round_up(16 + 4 * ceil_div(depth, kSpan), kLine / kPlanes);
  }

  template <class Visit>
  static NX_INLINE void for_each_span(const Strip& strip, const Visit& visit) {
    const uint8_t* data = strip.data + header_bytes(strip.depth);
    for (Index k = 0; k < strip.depth; k += kSpan) {
      const Index blocks = ceil_div(min(kSpan, strip.depth - k), kDepth);
      const uint32_t plain = load<uint32_t>(strip.data + 16 + k / kSpan * 4);
      const Index bytes = (blocks * kBytes + __builtin_popcount(plain) * (kPlainBytes - kBytes)) / kPlanes;
      visit(Span{data, strip.plane, blocks, plain, strip.data}, bytes);
      data += bytes;
    }
  }

  static NX_INLINE Bytes table(const Span& span) { return load_table(span.table); }

  // Calls visit(pair, words) for both pairs of inputs. Each word holds one output's two weights.
  template <int Vecs, class Visit>
  static NX_INLINE void read_pairs(Span& span, Bytes table, const Visit& visit) {
    Words words[Vecs];
    if (__builtin_expect(span.plain & 1, 0)) {
      NX_UNROLL for (int pair = 0; pair < 2; ++pair) {
        NX_UNROLL for (int v = 0; v < Vecs; ++v) words[v] = load<Words>(span.at<4>(2 * pair * kLine, v));
        visit(pair, words);
      }
      span.skip(kPlainBytes);
    } else {
      NX_UNROLL for (int pair = 0; pair < 2; ++pair) {
        NX_UNROLL for (int v = 0; v < Vecs; v += 2) {
          const Bytes codes = load<Bytes>(span.at<2>(0, v)),
                      low = load<Bytes>(span.at<2>((1 + pair) * kLine, v));
          const Bytes high = look_up(table, pair ? nibbles<1>(codes) : nibbles<0>(codes));
          words[v] = zip<0>(low, high);
          words[v + 1] = zip<1>(low, high);
        }
        visit(pair, words);
      }
      span.skip(kBytes);
    }
    span.plain >>= 1;
  }

  template <int Vecs, class Visit>
  static NX_INLINE void read_block(Span& span, Bytes table, const Visit& visit) {
    read_pairs<Vecs>(span, table, [&](int pair, const Words* words) NX_INLINE_LAMBDA {
      visit(2 * pair, [&](int v) { return Vec(words[v] << 16); });
      visit(2 * pair + 1, [&](int v) { return Vec(words[v] & 0xffff0000); });
    });
  }
};

// The block of a quantised format is one group: its integers, then a bfloat16 scale for each output.
template <Index Bits>
struct GroupBlocks : Blocks<kGroup, kGroup * kStrip * Bits / 8 + 2 * kStrip> {
  static constexpr Index kScales = kGroup * kStrip * Bits / 8;

  // Two vectors of scales share their 32-bit words, so that a shift widens one and a mask the other.
  static constexpr Index scale_slot(Index i) {
    return i / (2 * kLanes) * 2 * kLanes + i % kLanes * 2 + i / kLanes % 2;
  }
  static NX_INLINE Vec scales(const Span& span, int v) {
    const Words words = load<Words>(span.at<2>(kScales, v / 2 * 2));
    return Vec(v % 2 ? words & 0xffff0000 : words << 16);
  }
};

// The integers are [16 pairs of inputs, kStrip, 2].
struct Int8Blocks : GroupBlocks<8> {
  // Inputs k and k + 1, for an even k, as int16.
  static NX_INLINE Ints pairs(const Span& span, size_t k, int v) {
    return load_pairs(reinterpret_cast<const int8_t*>(span.at<2>(k * kStrip, v)));
  }

  template <int Vecs, class Visit>
  static NX_INLINE void read_block(Span& span, const Visit& visit) {
    for (int k = 0; k < kGroup; k += 2) {
      visit(k, [&](int v) { return to_float(Ints(Words(pairs(span, k, v)) << 16) >> 16) * scales(span, v); });
      visit(k + 1, [&](int v) { return to_float(pairs(span, k, v) >> 16) * scales(span, v); });
    }
    span.skip(kBytes);
  }
};

// The integers are [4 words, kStrip]. Byte i of an output's 16 holds inputs i and 16 + i, each plus 8.
struct Int4Blocks : GroupBlocks<4> {};

// Calls visit(k, read) for each input of a span, as `read_block` does, and `each_block` before each block.
template <class Format, int Vecs, class EachBlock, class Visit>
NX_INLINE void read_span(Span span, const EachBlock& each_block, const Visit& visit) {
  constexpr bool kCoded = std::is_same_v<Format, BFloat16Blocks>;
  const Bytes table = kCoded ? BFloat16Blocks::table(span) : Bytes{};
  _Pragma("GCC unroll 1") for (Index k = 0; k < span.blocks * Format::kDepth; k += Format::kDepth) {
    each_block();
    const auto at_k = [&](int i, const auto& read) NX_INLINE_LAMBDA { visit(k + i, read); };
    if constexpr (kCoded) {
      Format::template read_block<Vecs>(span, table, at_k);
    } else {
      Format::template read_block<Vecs>(span, at_k);
    }
  }
}

// Writes a span as float32. Vector v of input k goes to place(k, v).
template <class Format, class Place>
NX_INLINE void widen_span(const Span& span, const Place& place) {
  read_span<Format, kStripVecs>(
      span, [] {},
      [&](Index k, const auto& read)
          NX_INLINE_LAMBDA { NX_UNROLL for (int v = 0; v < kStripVecs; ++v) store(place(k, v), read(v)); });
}

// Writes a strip's weights as float32 [depth rounded up to kGroup, kStrip]. It does not read int4.
void widen(const Matrix& matrix, Index expert, Index strip, float* out);

}  // namespace nxgraph::NX_ISA
