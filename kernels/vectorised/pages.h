// One layer's pages: writing tokens to them, and the two products of attention that read them.
//
// The pool has the layout KEYS_TRANSPOSED of nxgraph/nn/state.py. Within a page, each KV head has a block:
// its values [kPage, value_size], its keys [key_size, kPage], and for int8 the scales of both [2, kPage].
// A latent is stored in the same way, with the channels that are not its value as the key.
#pragma once

#include "../attention.h"
#include "simd.h"

namespace nxgraph::NX_ISA::kv {

constexpr Index kSegmentPages = 8, kSegment = kSegmentPages * kPage;

// The keys from `begin` to `end` of a segment, counted from its start, for one KV head.
struct Segment {
  Index begin, end;
  const char* blocks[kSegmentPages];
};

class Pages {
 public:
  explicit Pages(const Attention& call);

  char* block(Index page, Index head) const {
    const Pool& pool = call_.pool;
    const Index index = clamp_index(page, pool.pages) * pool.heads + pool.first_head + head;
    return static_cast<char*>(pool.data) + index * (value_bytes_ + key_bytes_);
  }

  // Brings one head of a token's query or key into the form that `score` multiplies.
  void prepare(const float* x, Index token, float* out) const;

  // Stores one KV head of a token.
  void write(Index token, Index head) const;

  // scores[rows, kSegment] = queries @ keys.T * scale. Meanwhile the values are fetched.
  void score(const Segment& segment, const float* queries, Index rows, float* scores) const;

  // out[rows, stride] = weights @ values, over live keys only. Meanwhile the keys of `next` are fetched.
  // It may change `weights`, and writes whole strips of columns.
  void weigh(const Segment& segment, const Segment& next, float* weights, Index rows, float* out,
             Index stride) const;

 private:
  // For a latent: scores += the rest of the queries @ values.T * scale.
  void score_values(const Segment& segment, const float* queries, Index rows, float* scores) const;

  const Attention& call_;
  Index value_bytes_, key_bytes_;  // of one block; the scales count as keys
};

}  // namespace nxgraph::NX_ISA::kv
