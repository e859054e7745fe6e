// The arguments of the attention kernel.
#pragma once

#include "kernels.h"

namespace nxgraph {

constexpr Index kPage = 16;  // tokens in a page of the KV pool

struct Rotary {
  const float *cos, *sin;  // [tokens, pairs]
  Index pairs;
  bool interleaved;
};

struct Attention {
  const float *q, *k, *v;
  float *pool, *out;
  const int32_t *positions, *slots, *tables;
  const int32_t* sequences;  // each token's row of `tables`, or null if there is only one
  const float* slopes;       // or null
  Rotary rotary;
  Index tokens, heads, kv_heads, key_size, value_size, pages, num_tables, table_width;
  Index pool_heads, first_head;  // this layer has `kv_heads` of the pool's heads
  Index window;                  // 0 for none
  float scale;
  float softcap;  // 0 for none
};

}  // namespace nxgraph
