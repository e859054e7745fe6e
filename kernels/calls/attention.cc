// The call of the attention kernel in a chain.
#include "../attention.h"

#include "chain.h"

namespace nxgraph {

void call_attention(Arguments& next, Threads& threads) {
  Attention call;
  call.stage = Stage(next.integer());
  const Type pool_type = Type(next.integer());
  call.compute = Type(next.integer());
  call.kv_heads = next.integer();
  call.key_size = next.integer();
  call.value_size = next.integer();
  call.latent = next.integer();
  call.window = next.integer();
  call.chunk = next.integer();
  call.causal = next.integer();
  const bool interleaved = next.integer();
  call.scale = next.real();
  call.softcap = next.real();

  const Buffer q = next.buffer(), old_pool = next.buffer();
  call.q = q;
  call.tokens = q.shape[0];
  call.heads = q.shape[1];
  call.k = next.buffer();
  call.v = next.buffer();
  call.slopes = next.buffer();
  call.sinks = next.buffer();
  const Buffer cos = next.buffer(), sin = next.buffer();
  call.rotary = {cos, sin, cos.last(), interleaved};
  const int32_t* first_head = next.buffer();
  call.positions = next.buffer();
  const Buffer slots = next.buffer(), tables = next.buffer();
  call.slots = slots;
  call.writes = slots.size;
  call.tables = tables;
  call.num_tables = tables.shape[0];
  call.table_width = tables.shape[1];
  call.sequences = next.buffer();

  call.out = next.buffer();
  const Buffer pool = next.buffer();  // Without an old pool, it is working memory.
  if (!old_pool.size) use_huge_pages(pool.data, pool.size * sizeof(float));
  call.pool = {pool.data, pool_type, pool.shape[0], pool.shape[1], *first_head};
  kernels().attention(call, threads);
}

}  // namespace nxgraph
