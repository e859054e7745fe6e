// How each storage lays out a strip. A strip is a sequence of blocks, each with a few inputs of all its
// outputs. Inputs past the matrix's depth have weights of 0.
#pragma once

#include "bytes.h"
#include "matrix.h"

namespace nxgraph::NX_ISA {

constexpr int kStripVecs = kStrip / kLanes;
constexpr Index kLine = 64;

// Consecutive blocks of a strip.
struct Span {
  const uint8_t* data;
  Index blocks;
  uint32_t plain = 0;              // bfloat16 only: a bit for each block that keeps its 16 bits
  const uint8_t* table = nullptr;  // bfloat16 only: the high byte of each code
};

// A format whose blocks have one size.
template <Index Depth, Index Size>
struct Blocks {
  static constexpr Index kDepth = Depth, kBytes = Size;

  static NX_INLINE Index strip_bytes(Index depth) { return ceil_div(depth, kDepth) * kBytes; }

  // Calls visit(span, its size in bytes) for each kSpan inputs.
  template <class Visit>
  static NX_INLINE void for_each_span(const uint8_t* strip, Index depth, const Visit& visit) {
    for (Index k = 0; k < depth; k += kSpan, strip += kSpan / kDepth * kBytes) {
      const Index blocks = ceil_div(min(kSpan, depth - k), kDepth);
      visit(Span{strip, blocks}, blocks * kBytes);
    }
  }
};

// `read_block` takes the next block off a span, and calls visit(k, read) for each of its inputs in order.
// read(v) then gives the weights of vector `first + v` of the outputs, for v < Vecs.

// A block is [4 inputs, kStrip].
struct Float32Blocks : Blocks<4, 4 * kStrip * 4> {
  template <int Vecs, class Visit>
  static NX_INLINE void read_block(Span& span, int first, const Visit& visit) {
    const float* weights = reinterpret_cast<const float*>(span.data) + first * kLanes;
    NX_UNROLL for (int k = 0; k < kDepth; ++k) {
      visit(k, [&](int v) { return load(weights + k * kStrip + v * kLanes); });
    }
    span.data += kBytes;
  }
};

struct Float16Blocks : Blocks<4, 4 * kStrip * 2> {
  template <int Vecs, class Visit>
  static NX_INLINE void read_block(Span& span, int first, const Visit& visit) {
    const uint16_t* weights = reinterpret_cast<const uint16_t*>(span.data) + first * kLanes;
    NX_UNROLL for (int k = 0; k < kDepth; ++k) {
      visit(k, [&](int v) { return load_float16(weights + k * kStrip + v * kLanes); });
    }
    span.data += kBytes;
  }
};

// Lossless, in about 12 bits a weight. A weight's high byte is its sign and most of its exponent, and nearly
// all of a strip's high bytes are among 16 values: eight consecutive ones, with either sign.
//
// A plain block is [2 pairs of inputs, kStrip, 2]. If all its high bytes are in the strip's table, it is
// stored as three lines instead: a 4-bit code for each high byte, then the low bytes of each pair of inputs.
// A strip starts with its table and with each span's `plain`, padded to whole lines.
struct BFloat16Blocks {
  static constexpr Index kDepth = 4, kBytes = 3 * kLine, kPlainBytes = 4 * kLine;

  static NX_INLINE Index header_bytes(Index depth) {
    return round_up(16 + 4 * ceil_div(depth, kSpan), kLine);
  }

  template <class Visit>
  static NX_INLINE void for_each_span(const uint8_t* strip, Index depth, const Visit& visit) {
    const uint8_t* data = strip + header_bytes(depth);
    for (Index k = 0; k < depth; k += kSpan) {
      const Span span{data, ceil_div(min(kSpan, depth - k), kDepth),
                      load<uint32_t>(strip + 16 + k / kSpan * 4), strip};
      const Index bytes = span.blocks * kBytes + __builtin_popcount(span.plain) * (kPlainBytes - kBytes);
      visit(span, bytes);
      data += bytes;
    }
  }

  static NX_INLINE Bytes table(const Span& span) {
    Words repeated;
    NX_UNROLL for (int i = 0; i < kLanes; ++i) repeated[i] = load<uint32_t>(span.table + i % 4 * 4);
    return Bytes(repeated);
  }

  // Calls visit(pair, words) for both pairs of inputs. Each word holds one output's two weights.
  template <int Vecs, class Visit>
  static NX_INLINE void read_pairs(Span& span, Bytes table, int first, const Visit& visit) {
    Words words[Vecs];
    if (__builtin_expect(span.plain & 1, 0)) {
      NX_UNROLL for (int pair = 0; pair < 2; ++pair) {
        const uint8_t* from = span.data + (pair * kStripVecs + first) * sizeof(Words);
        NX_UNROLL for (int v = 0; v < Vecs; ++v) words[v] = load<Words>(from + v * sizeof(Words));
        visit(pair, words);
      }
      span.data += kPlainBytes;
    } else {
      NX_UNROLL for (int pair = 0; pair < 2; ++pair) {
        NX_UNROLL for (int v = 0; v < Vecs; v += 2) {
          const uint8_t* from = span.data + unsigned(first + v) * (sizeof(Bytes) / 2);
          const Bytes codes = load<Bytes>(from), low = load<Bytes>(from + (1 + pair) * kLine);
          const Bytes high = look_up(table, pair ? nibbles<1>(codes) : nibbles<0>(codes));
          words[v] = zip<0>(low, high);
          words[v + 1] = zip<1>(low, high);
        }
        visit(pair, words);
      }
      span.data += kBytes;
    }
    span.plain >>= 1;
  }

  template <int Vecs, class Visit>
  static NX_INLINE void read_block(Span& span, Bytes table, int first, const Visit& visit) {
    read_pairs<Vecs>(span, table, first, [&](int pair, const Words* words) __attribute__((always_inline)) {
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
  // `first` is even.
  static NX_INLINE Vec scales(const uint8_t* block, int first, int v) {
    const Words words = load<Words>(block + kScales + unsigned(first + v / 2 * 2) * (sizeof(Words) / 2));
    return Vec(v % 2 ? words & 0xffff0000 : words << 16);
  }
};

// The integers are [16 pairs of inputs, kStrip, 2].
struct Int8Blocks : GroupBlocks<8> {
  template <int Vecs, class Visit>
  static NX_INLINE void read_block(Span& span, int first, const Visit& visit) {
    const int8_t* values = reinterpret_cast<const int8_t*>(span.data) + first * 2 * kLanes;
    for (int k = 0; k < kGroup; ++k) {
      visit(k, [&](int v) {
        const Ints pairs = load_pairs(values + k / 2 * 2 * kStrip + v * 2 * kLanes);
        return to_float((k % 2 ? pairs : Ints(Words(pairs) << 16)) >> 16) * scales(span.data, first, v);
      });
    }
    span.data += kBytes;
  }
};

// The integers are [4 words, kStrip]. Byte i of an output's 16 holds inputs i and 16 + i, each plus 8.
struct Int4Blocks : GroupBlocks<4> {};

// Calls visit(k, read) for each input of a span, as `read_block` does, and `each_block` before each block.
template <class Format, int Vecs, class EachBlock, class Visit>
NX_INLINE void read_span(Span span, int first, const EachBlock& each_block, const Visit& visit) {
  constexpr bool kCoded = std::is_same_v<Format, BFloat16Blocks>;
  const Bytes table = kCoded ? BFloat16Blocks::table(span) : Bytes{};
  _Pragma("GCC unroll 1") for (Index k = 0; k < span.blocks * Format::kDepth; k += Format::kDepth) {
    each_block();
    const auto at_k = [&](int i, const auto& read) __attribute__((always_inline)) { visit(k + i, read); };
    if constexpr (kCoded) {
      Format::template read_block<Vecs>(span, table, first, at_k);
    } else {
      Format::template read_block<Vecs>(span, first, at_k);
    }
  }
}

// Writes a span as float32 [inputs, kStrip].
template <class Format>
NX_INLINE void widen_span(const Span& span, float* out) {
  read_span<Format, kStripVecs>(
      span, 0, [] {},
      [&](Index k, const auto& read) __attribute__((always_inline)) {
        NX_UNROLL for (int v = 0; v < kStripVecs; ++v) store(out + k * kStrip + v * kLanes, read(v));
      });
}

// Writes a strip as float32 [depth rounded up to kGroup, kStrip]. It does not read int4.
void widen(const Matrix& matrix, Index expert, Index strip, float* out);

}  // namespace nxgraph::NX_ISA
