// The calls of the recurrent kernels in a chain. Each has its pool as an operand, and again as a result.
#include "../recurrent.h"

#include "chain.h"

namespace nxgraph {
namespace {

Runs read_pool_and_runs(Arguments& next) {
  next.buffer();
  const Buffer sources = next.buffer(), destinations = next.buffer(), ends = next.buffer();
  return {sources, destinations, ends, ends.size};
}

}  // namespace

void call_convolution(Arguments& next, Threads& threads) {
  const Type type = Type(next.integer());
  const Activation activation = Activation(next.integer());
  const Runs runs = read_pool_and_runs(next);
  const Buffer x = next.buffer(), weight = next.buffer(), bias = next.buffer();
  const Buffer out = next.buffer(), pool = next.buffer();
  kernels().convolution({runs, pool, x, weight, bias, out, x.last(), weight.shape[0], activation, type},
                        threads);
}

void call_linear_attention(Arguments& next, Threads& threads) {
  const Type type = Type(next.integer());
  const bool delta = next.integer(), normalize = next.integer();
  const float scale = next.real(), eps = next.real();
  const Runs runs = read_pool_and_runs(next);
  const Buffer q = next.buffer(), k = next.buffer(), v = next.buffer(), decay = next.buffer();
  const Buffer beta = next.buffer(), out = next.buffer(), pool = next.buffer();
  kernels().linear_attention({runs, pool, q, k, v, decay, beta, out, v.shape[1], k.shape[1], k.last(),
                              v.last(), decay.last(), delta, normalize, scale, eps, type},
                             threads);
}

}  // namespace nxgraph
