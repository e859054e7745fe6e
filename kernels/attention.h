// The arguments of the attention kernel.
#pragma once

#include "kernels.h"

namespace nxgraph {

constexpr Index kPage = 16;  // tokens in a page of the KV pool

// A score function runs between two calls, which each do half of the work.
// nxgraph/backends/cpu/attention.py passes this by number.
enum class Stage { kWhole, kScores, kValues };

struct Rotary {
  const float *cos, *sin;  // [tokens, pairs]
  Index pairs;
  bool interleaved;
};

struct Pool {
  void* data;
  Type type;
  Index pages, heads;
  Index first_head;  // where this layer's heads start
};

// Scores are [tokens, heads, table_width * kPage]. Those of hidden keys are neither written nor read.
struct Attention {
  Stage stage;
  const float* q;  // for kValues, the scores
  float* out;      // for kScores, the scores
  const float *k, *v;
  const int32_t* slots;
  Index writes;  // the rows of k, v and slots, or 0 if an earlier call wrote the tokens
  Pool pool;
  const int32_t *positions, *tables;
  const int32_t* sequences;     // each token's row of `tables`, or null if there is only one
  const float *slopes, *sinks;  // one per head, or null
  Rotary rotary;
  Type compute;  // Rotated queries and keys, and the output, are rounded to this.
  Index tokens, heads, kv_heads, key_size, value_size, num_tables, table_width;
  // In a latent the value is also the end of the key. Rows of q and k then have both parts, and v is null.
  bool latent;
  Index window, chunk;  // 0 for none
  bool causal;  // If not, queries see the `writes` keys of one sequence, and the window reaches both ways.
  float scale;
  float softcap;  // 0 for none

  NX_INLINE Index query_size() const { return latent ? key_size + value_size : key_size; }
};

}  // namespace nxgraph
