// Lays a matrix out in the strips of formats.h, while weights load.
#include <new>

#include "formats.h"
#include "isa.h"

namespace nxgraph::NX_ISA {
namespace {

constexpr Index kPlaneOutputs = kStrip / kPlanes;

// Where a strip's bytes go in each plane.
struct Planes {
  uint8_t* data;
  Index plane;

  Planes after(Index bytes) const { return {data + bytes / kPlanes, plane}; }
  // Entry i of an array over kStrip, whose entries have `size` bytes.
  uint8_t* entry(Index i, Index size) const {
    return data + i / kPlaneOutputs * plane + i % kPlaneOutputs * size;
  }
};

// One strip's rows of a tensor. A last strip that is not full repeats the last row.
struct StripRows {
  const uint8_t* rows[kStrip];
  Index stride;

  StripRows(const Unpacked& from, const Strided& tensor, Index index) : stride(tensor.column_stride) {
    const Index strips = ceil_div(from.outputs, kStrip);
    const uint8_t* expert = static_cast<uint8_t*>(tensor.data) + index / strips * tensor.expert_stride;
    for (Index i = 0; i < kStrip; ++i) {
      rows[i] = expert + min(index % strips * kStrip + i, from.outputs - 1) * tensor.output_stride;
    }
  }

  // Writes the columns from `begin` to `end` as [columns / Run, kStrip, Run]. Those past `width` are 0.
  template <class T, Index Run>
  void transpose(Index begin, Index end, Index width, Planes out) const {
    constexpr Index kSize = Run * sizeof(T);
    const Index stride = this->stride, whole = stride == sizeof(T) ? min(end, width) / Run * Run : begin;
    for (Index i = 0; i < kStrip; ++i) {
      const uint8_t* row = rows[i];
      uint8_t* to = out.entry(i, kSize);
      Index k = begin;
      for (; k < whole; k += Run, to += kPlaneOutputs * kSize) std::memcpy(to, row + k * sizeof(T), kSize);
      for (; k < end; k += Run, to += kPlaneOutputs * kSize) {
        T run[Run];
        for (Index n = 0; n < Run; ++n) run[n] = k + n < width ? load<T>(row + (k + n) * stride) : 0;
        std::memcpy(to, run, kSize);
      }
    }
  }
};

// Each of these returns a strip's bytes in one plane, and writes the strip unless `out.data` is null.

// It goes a span at a time, so that what is read and written stays in the first cache.
template <class T, Index Run>
Index pack_floats(const Unpacked& from, Index index, Planes out) {
  const StripRows rows(from, from.weight, index);
  const Index depth = round_up(from.depth, Float32Blocks::kDepth);
  for (Index k = 0; out.data && k < depth; k += kSpan) {
    rows.transpose<T, Run>(k, min(k + kSpan, depth), from.depth, out.after(k * kStrip * sizeof(T)));
  }
  return depth * kPlaneOutputs * sizeof(T);
}

template <class Format, Index Run>
Index pack_groups(const Unpacked& from, Index index, Planes out) {
  constexpr Index kWidth = Format::kScales / kStrip;  // the bytes of one output's group
  const StripRows values(from, from.weight, index), scales(from, from.scales, index);
  const Index groups = ceil_div(from.depth, kGroup);
  for (Index group = 0; out.data && group < groups; ++group, out = out.after(Format::kBytes)) {
    values.transpose<uint8_t, Run>(group * kWidth, (group + 1) * kWidth, groups * kWidth, out);
    for (Index i = 0; i < kStrip; ++i) {
      std::memcpy(out.after(Format::kScales).entry(Format::scale_slot(i), 2),
                  scales.rows[i] + group * scales.stride, 2);
    }
  }
  return groups * Format::kBytes / kPlanes;
}

// The first of the eight consecutive high bytes that a sample of the weights has most often, signs aside.
uint8_t best_base(const uint8_t* weights, Index count) {
  Index counts[128] = {}, base = 0, most = 0;
  for (Index i = 0; i < count; i += 7) ++counts[weights[2 * i + 1] & 0x7f];
  for (Index first = 0; first <= 128 - 8; ++first) {
    Index inside = 0;
    for (Index i = first; i < first + 8; ++i) inside += counts[i];
    if (inside > most) most = inside, base = first;  // Of equals, the lowest leaves room for tiny weights.
  }
  return base;
}

// Codes one plane of a plain block. Returns false if a high byte is not in the table.
bool encode(const uint8_t* block, uint8_t base, uint8_t* out) {
  constexpr Index kPart = kLine / kPlanes;
  Bytes outside{};
  for (Index at = 0; at < kPart; at += sizeof(Bytes)) {
    Bytes codes{};
    NX_UNROLL for (int pair = 0; pair < 2; ++pair) {
      const uint8_t* from = block + 2 * (pair * kPart + at);
      const Halves a = load<Halves>(from), b = load<Halves>(from + sizeof(Halves));
      const Bytes low = unzip(a & 0xff, b & 0xff), high = unzip(a >> 8, b >> 8), step = (high & 0x7f) - base;
      outside |= step & 0xf8;
      codes |= Bytes(Halves(step | (nibbles<1>(high) & 8)) << 4 * pair);
      std::memcpy(out + (1 + pair) * kPart + at, &low, sizeof low);
    }
    std::memcpy(out + at, &codes, sizeof codes);
  }
  return !any(Ints(outside) != 0);
}

Index pack_bfloat16(const Unpacked& from, Index index, Planes out) {
  using Format = BFloat16Blocks;
  constexpr Index kCoded = Format::kBytes / kPlanes, kPlain = Format::kPlainBytes / kPlanes;
  const Index blocks = ceil_div(from.depth, Format::kDepth), header = Format::header_bytes(from.depth);
  const Scratch<uint8_t> plain(blocks * Format::kPlainBytes);
  pack_floats<uint16_t, 2>(from, index, {plain, blocks * kPlain});
  const uint8_t base = best_base(plain, blocks * Format::kPlainBytes / 2);
  if (out.data) {
    std::memset(out.data, 0, header);
    for (int code = 0; code < 16; ++code) out.data[code] = (base + code % 8) | code / 8 << 7;
  }
  Index size = header;
  for (Index n = 0; n < blocks; ++n) {
    const auto block = [&](int plane) { return plain + (plane * blocks + n) * kPlain; };
    uint8_t coded[kPlanes][kCoded];
    bool fits = true;
    for (int plane = 0; plane < kPlanes; ++plane) fits &= encode(block(plane), base, coded[plane]);
    for (int plane = 0; out.data && plane < kPlanes; ++plane) {
      uint8_t* to = out.data + plane * out.plane + size;
      fits ? std::memcpy(to, coded[plane], kCoded) : std::memcpy(to, block(plane), kPlain);
    }
    if (out.data && !fits) out.data[16 + n / 8] |= 1 << n % 8;
    size += fits ? kCoded : kPlain;
  }
  return size;
}

Index pack_strip(const Unpacked& from, Index index, Planes out) {
  switch (from.storage) {
    case Storage::kFloat32:
      return pack_floats<uint32_t, 1>(from, index, out);
    case Storage::kFloat16:
      return pack_floats<uint16_t, 1>(from, index, out);
    case Storage::kInt8:
      return pack_groups<Int8Blocks, 2>(from, index, out);
    case Storage::kInt4:
      return pack_groups<Int4Blocks, 4>(from, index, out);
    default:
      return pack_bfloat16(from, index, out);
  }
}

Index count_strips(const Unpacked& from) { return from.experts * ceil_div(from.outputs, kStrip); }
Index count_columns(const Unpacked& from) { return from.means ? from.experts * from.depth : 0; }

}  // namespace

// A packed matrix is its `Matrix`, its offsets, its means and deviations, and its planes.
// `offsets` gets one more entry than there are strips, which is the size of the whole.
void measure(const Unpacked& from, Index* offsets, Threads& threads) {
  const Index strips = count_strips(from);
  threads.for_each(strips, [&](Index i) { offsets[i + 1] = pack_strip(from, i, {}); });
  offsets[0] =
      round_up(sizeof(Matrix) + strips * sizeof(Index) + 2 * count_columns(from) * sizeof(float), kLine);
  for (Index i = 0; i < strips; ++i) offsets[i + 1] += offsets[i];
  offsets[strips] += (kPlanes - 1) * (offsets[strips] - offsets[0]);
}

void pack(const Unpacked& from, const Index* offsets, const Matrix* exact, void* to, Threads& threads) {
  const Index strips = count_strips(from), columns = count_columns(from);
  const Index plane = (offsets[strips] - offsets[0]) / kPlanes;
  uint8_t *start = static_cast<uint8_t*>(to), *free = start + sizeof(Matrix);
  const auto append = [&](const auto* values, Index count) {
    if (!count) return decltype(values){};
    free += count * sizeof *values;
    return static_cast<decltype(values)>(
        std::memcpy(free - count * sizeof *values, values, count * sizeof *values));
  };
  new (to) Matrix{from.storage,
                  from.experts,
                  from.outputs,
                  from.depth,
                  append(offsets, strips),
                  plane,
                  append(from.means, columns),
                  append(from.deviations, columns),
                  exact};
  threads.for_each(strips, [&](Index i) { pack_strip(from, i, {start + offsets[i], plane}); });
}

}  // namespace nxgraph::NX_ISA
