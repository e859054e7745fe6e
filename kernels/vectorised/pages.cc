#include "pages.h"

#include <utility>

#include "kv_formats.h"
#include "scratch.h"
#include "tiles.h"

namespace nxgraph::NX_ISA::kv {
namespace {

static_assert(kPage == kPanel, "a page of keys is read as one panel");

template <class Format>
NX_INLINE auto elements(const char* bytes) {
  return reinterpret_cast<const typename Format::Element*>(bytes);
}

template <class Format, class Element>
NX_INLINE auto panels_at(const Element* first, const Element* second) {
  return [=](int v) { return Format::read((v < kPanelVecs ? first : second) + v % kPanelVecs * kLanes); };
}

// A product fetches what the next one reads, a little in each of its steps, so that memory is never idle.
// This goes through the same `size` bytes of one block after another, as one stream is faster than two.
class Prefetcher {
 public:
  // It skips the pages before `first_page`.
  NX_INLINE Prefetcher(const Segment& segment, Index start, Index size, Index first_page = 0)
      : last_(segment.blocks + (segment.end - 1) / kPage),
        block_(min(segment.blocks + max(segment.begin / kPage, first_page), last_)),
        start_(start),
        size_(size),
        at_(*block_ + start) {}

  template <int Times>
  NX_INLINE void fetch(Index step) {
    NX_UNROLL for (int i = 0; i < Times; ++i, at_ += step) __builtin_prefetch(at_);
  }

  // Moves to the next block if this one is finished. The last one is fetched again, which costs nothing.
  NX_INLINE void turn() {
    if (at_ < *block_ + start_ + size_ - kSlack) return;
    block_ += block_ < last_;
    at_ = *block_ + start_;
  }

 private:
  static constexpr Index kSlack = 64;
  const char *const *last_, *const *block_;
  Index start_, size_;
  const char* at_;
};

void rotate(const Rotary& rotary, const float* __restrict x, Index token, float* __restrict out) {
  const Index pairs = rotary.pairs;
  const float *cos = rotary.cos + token * pairs, *sin = rotary.sin + token * pairs;
  const auto turn = [&](Index i, Index a, Index b) {
    out[a] = x[a] * cos[i] - x[b] * sin[i];
    out[b] = x[b] * cos[i] + x[a] * sin[i];
  };
  if (rotary.interleaved) {
    for (Index i = 0; i < pairs; ++i) turn(i, 2 * i, 2 * i + 1);
  } else {
    for (Index i = 0; i < pairs; ++i) turn(i, i, i + pairs);
  }
}

// One round of the Hadamard transform, on the entries that lie `distance` apart.
NX_INLINE void butterflies(float* x, Index size, Index distance) {
  for (Index start = 0; start < size; start += 2 * distance) {
    for (Index i = start; i < start + distance; ++i) {
      const float a = x[i], b = x[i + distance];
      x[i] = a + b;
      x[i + distance] = a - b;
    }
  }
}

// The orthonormal transform, in blocks of the largest power of two that divides `size`.
void hadamard(float* x, Index size) {
  const Index block = size & -size;
  if (block > 1) butterflies(x, size, 1);  // Short distances are vectorised only if they are constants.
  if (block > 2) butterflies(x, size, 2);
  if (block > 4) butterflies(x, size, 4);
  for (Index distance = 8; distance < block; distance *= 2) butterflies(x, size, distance);
  const float factor = 1 / __builtin_sqrtf(block);
  for (Index i = 0; i < size; ++i) x[i] *= factor;
}

// Writes `x` to every `Stride`th element of `to`, and its scale, if the format has one, to `code`.
template <class Format, Index Stride, class Element>
NX_INLINE void encode(const float* x, Index size, Element* to, Element* code) {
  Vec inverse{};
  if constexpr (Format::kScaled)
    inverse = 1 / Format::scales(Ints{} + int32_t{* code = Format::code(x, size)});
  for (Index i = 0; i < size; i += kLanes) {
    const Vec part = load_first(x + i, size - i);
    const auto lanes = Format::encode(Format::kScaled ? part * inverse : part);
    if (i + kLanes <= size) {
      NX_UNROLL for (int lane = 0; lane < kLanes; ++lane) to[(i + lane) * Stride] = lanes[lane];
    } else {
      for (int lane = 0; i + lane < size; ++lane) to[(i + lane) * Stride] = lanes[lane];
    }
  }
}

// Interleaves the lanes of `a` and `b`, from lane `From` on.
template <int From, int... Lane>
NX_INLINE Vec zip(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
#if defined(__clang__)
  return __builtin_shufflevector(a, b, From + Lane / 2 + Lane % 2 * kLanes...);
#else
  return __builtin_shuffle(a, b, Ints{From + Lane / 2 + Lane % 2 * kLanes...});
#endif
}

// Writes the transpose of a square of kLanes rows, as floats.
template <class Format, class Element>
NX_INLINE void transpose(const Element* from, Index from_stride, float* to, Index to_stride) {
  constexpr auto kEach = std::make_integer_sequence<int, kLanes>{};
  Vec rows[kLanes], zipped[kLanes];
  NX_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = Format::read(from + i * from_stride);
  NX_UNROLL for (int round = 0; round < __builtin_ctz(kLanes); ++round) {
    NX_UNROLL for (int i = 0; i < kLanes / 2; ++i) {
      zipped[2 * i] = zip<0>(rows[i], rows[i + kLanes / 2], kEach);
      zipped[2 * i + 1] = zip<kLanes / 2>(rows[i], rows[i + kLanes / 2], kEach);
    }
    NX_UNROLL for (int i = 0; i < kLanes; ++i) rows[i] = zipped[i];
  }
  NX_UNROLL for (int i = 0; i < kLanes; ++i) store(to + i * to_stride, rows[i]);
}

// Multiplies the sums of two pages' keys by `scale`, and by each key's own if the format has one.
template <class Format, int Rows, int Panels, class Element>
NX_INLINE void scale_sums(Sums<Rows, Panels>& sums, float scale, const Element* first_codes,
                          const Element* second_codes) {
  NX_UNROLL for (int v = 0; v < sums.kVecs; ++v) {
    Vec factor = splat(scale);
    if constexpr (Format::kScaled)
      factor *=
          Format::scales(widen((v < kPanelVecs ? first_codes : second_codes) + v % kPanelVecs * kLanes));
    NX_UNROLL for (int row = 0; row < Rows; ++row) sums.sums[row][v] *= factor;
  }
}

}  // namespace

Pages::Pages(const Attention& call) : call_(call) {
  with_format(call.pool.type, [&](auto format) {
    const Index row = kPage * sizeof(typename decltype(format)::Element);
    value_bytes_ = call.value_size * row;
    key_bytes_ = (call.key_size + 2 * format.kScaled) * row;
  });
}

void Pages::prepare(const float* x, Index token, float* out) const {
  const Index size = call_.query_size(), turned = 2 * call_.rotary.pairs;
  rotate(call_.rotary, x, token, out);
  for (Index i = 0; call_.compute != Type::kFloat32 && i < turned; i += kLanes) {
    store_first(out + i, round_to(call_.compute, load_first(out + i, turned - i)), turned - i);
  }
  if (turned < size) std::memcpy(out + turned, x + turned, (size - turned) * sizeof(float));
  if (call_.pool.type == Type::kInt8) hadamard(out, call_.key_size);
}

void Pages::write(Index token, Index head) const {
  const Index slot = clamp_index(call_.slots[token], call_.pool.pages * kPage), at = slot % kPage;
  const Index source = token * call_.kv_heads + head, key_size = call_.key_size,
              value_size = call_.value_size;
  const Scratch<float> key(call_.query_size());
  prepare(call_.k + source * call_.query_size(), token, key);
  const float* value = call_.latent ? key + key_size : call_.v + source * value_size;
  with_format(call_.pool.type, [&](auto format) {
    using Format = decltype(format);
    auto* values = reinterpret_cast<typename Format::Element*>(block(slot / kPage, head));
    auto *keys = values + kPage * value_size, *codes = keys + kPage * key_size;
    encode<Format, kPage>(key, key_size, keys + at, codes + at);
    encode<Format, 1>(value, value_size, values + at * value_size, codes + kPage + at);
  });
}

void Pages::score(const Segment& segment, const float* queries, Index rows, float* scores) const {
  const Index size = call_.key_size, stride = call_.query_size();
  const float scale = call_.scale, share = call_.latent ? 0 : float(value_bytes_) / (size * rows);
  with_format(call_.pool.type, [&](auto format) __attribute__((noinline)) {
    using Format = decltype(format);
    Prefetcher values(segment, 0, value_bytes_);
    for (Index pair = segment.begin / kStrip * 2; pair * kPage < segment.end; pair += 2) {
      for_each_tile(rows, [&](auto tile_rows, auto panels, Index row, Index panel) {
        const auto* first = elements<Format>(segment.blocks[pair + panel] + value_bytes_);
        const auto* second = elements<Format>(segment.blocks[pair + 1] + value_bytes_);
        const float* query = queries + row * stride;
        Sums<tile_rows, panels> sums;
        const Index step = tile_rows * share + 0.5f;
        for (Index i = 0, part = 0; part < panels; ++part, values.turn()) {
          for (const Index stop = size * (part + 1) / panels; i < stop; ++i) {
            values.fetch<panels>(step);
            sums.add(query + i, stride, panels_at<Format>(first + i * kPage, second + i * kPage));
          }
        }
        scale_sums<Format>(sums, scale, first + size * kPage, second + size * kPage);
        sums.write(scores + row * kSegment + (pair + panel) * kPage, kSegment);
      });
    }
  });
  if (call_.latent) score_values(segment, queries + size, rows, scores);
}

// The values of two pages are transposed a piece at a time, and all the rows then multiply that piece.
void Pages::score_values(const Segment& segment, const float* queries, Index rows, float* scores) const {
  constexpr Index kPiece = 128;  // channels
  const Index size = call_.value_size, stride = call_.query_size();
  const Index codes = value_bytes_ + key_bytes_ - kPage;
  const float share = float(value_bytes_) / (size * rows);
  alignas(64) float piece[kPiece * kStrip];
  with_format(call_.pool.type, [&](auto format) __attribute__((noinline)) {
    using Format = decltype(format);
    for (Index pair = segment.begin / kStrip * 2; pair * kPage < segment.end; pair += 2) {
      const char* const* blocks = segment.blocks + pair;
      Prefetcher next(segment, 0, value_bytes_, pair + 2);
      for (Index start = 0; start < size; start += kPiece) {
        const Index count = min(kPiece, size - start);
        for (Index key = 0; key < kStrip; key += kLanes) {
          const auto* values = elements<Format>(blocks[key / kPage]) + key % kPage * size + start;
          for (Index i = 0; i < count; i += kLanes)
            transpose<Format>(values + i, size, piece + i * kStrip + key, kStrip);
        }
        for_each_tile(rows, [&](auto tile_rows, auto panels, Index row, Index panel) {
          const float *query = queries + row * stride + start, *keys = piece + panel * kPanel;
          const Index step = tile_rows * share + 0.5f;
          Sums<tile_rows, panels> sums;
          for (Index i = 0; i < count; ++i, keys += kStrip) {
            next.fetch<panels>(step);
            sums.add(query + i, stride, [=](int v) { return load(keys + v * kLanes); });
          }
          next.turn();
          scale_sums<Format>(sums, call_.scale, elements<Format>(blocks[panel] + codes),
                             elements<Format>(blocks[1] + codes));
          sums.add_to(scores + row * kSegment + (pair + panel) * kPage, kSegment);
        });
      }
    }
  });
}

// A ragged last panel reads on into the head's keys, and those columns are never used.
void Pages::weigh(const Segment& segment, const Segment& next, float* weights, Index rows, float* out,
                  Index stride) const {
  const Index size = call_.value_size, begin = segment.begin, end = segment.end;
  const float share = float(key_bytes_) / (size * rows);
  with_format(call_.pool.type, [&](auto format) __attribute__((noinline)) {
    using Format = decltype(format);
    if constexpr (Format::kScaled) {
      for (Index key = begin / kLanes * kLanes; key < end; key += kLanes) {
        const char* codes = segment.blocks[key / kPage] + value_bytes_ + key_bytes_ - kPage;
        const Vec scales = Format::scales(widen(elements<Format>(codes) + key % kPage));
        for (float* at = weights + key; at < weights + rows * kSegment; at += kSegment)
          store(at, load(at) * scales);
      }
    }
    Prefetcher keys(next, value_bytes_, key_bytes_);
    for (Index strip = 0; strip < size; strip += kStrip) {
      const Index columns[2] = {strip, strip + kPanel < size ? strip + kPanel : strip};
      for_each_tile(rows, [&](auto tile_rows, auto panels, Index row, Index panel) {
        const Index step = tile_rows * share + 0.5f;
        const float* weight = weights + row * kSegment + begin;
        Sums<tile_rows, panels> sums;
        for (size_t key = begin; key < size_t(end); keys.turn()) {
          const auto* values =
              elements<Format>(segment.blocks[key / kPage]) + key % kPage * size + columns[panel];
          const Index count = min<Index>(kPage - key % kPage, end - key), apart = columns[1] - columns[0];
          key += count;
          for (const float* stop = weight + count; weight < stop; ++weight, values += size) {
            keys.fetch<panels>(step);
            sums.add(weight, kSegment, panels_at<Format>(values, values + apart));
          }
        }
        sums.write(out + row * stride + strip + panel * kPanel, stride);
      });
    }
  });
}

}  // namespace nxgraph::NX_ISA::kv
