// The router of a mixture of experts, as in nxgraph/nn/routing.py.
#include "functions.h"
#include "isa.h"

namespace nxgraph::NX_ISA {
namespace {

constexpr float kMasked = -3e38f;

// As nx.top_k: NaN comes first, and ties keep their order.
void top_k(const float* keys, Index count, Index k, int32_t* best) {
  const auto beats = [](float a, float b) { return !(a <= b) && b == b; };
  for (Index i = 0; i < count; ++i) {
    Index at = min(i, k);
    for (; at > 0 && beats(keys[i], keys[best[at - 1]]); --at) {
      if (at < k) best[at] = best[at - 1];
    }
    if (at < k) best[at] = i;
  }
}

// `scores` has room for whole vectors.
void score(const Routing& call, const float* logits, float* scores) {
  const Index count = call.experts;
  if (call.sigmoid) {
    for (Index i = 0; i < count; i += kLanes) store(scores + i, sigmoid(load_first(logits + i, count - i)));
    return;
  }
  Vec highest = splat(-kInfinity), sum{};
  for (Index i = 0; i < count; i += kLanes)
    highest = max(load_first(logits + i, count - i, -kInfinity), highest);
  const float top = max_lanes(highest);
  for (Index i = 0; i < count; i += kLanes) {
    store(scores + i, exp(load_first(logits + i, count - i, -kInfinity) - top));
    sum += load(scores + i);
  }
  const float total = sum_lanes(sum);
  for (Index i = 0; i < count; i += kLanes) store(scores + i, load(scores + i) / total);
}

void keep_best_groups(const Routing& call, float* keys) {
  const Index size = call.experts / call.groups;
  const Scratch<float> sums(call.groups);
  const Scratch<int32_t> best(call.top_groups);
  for (Index group = 0; group < call.groups; ++group) {
    const float* own = keys + group * size;
    int32_t two[2] = {};
    top_k(own, size, 2, two);
    sums[group] = own[two[0]] + (size > 1 ? own[two[1]] : 0);
  }
  top_k(sums, call.groups, call.top_groups, best);
  for (Index group = 0; group < call.groups; ++group) {
    bool kept = false;
    for (Index n = 0; n < call.top_groups; ++n) kept |= best[n] == group;
    for (Index i = 0; !kept && i < size; ++i) keys[group * size + i] = kMasked;
  }
}

void route_token(const Routing& call, Index token) {
  const float* logits = call.logits + token * call.experts;
  float* shares = call.shares + token * call.k;
  int32_t* chosen = call.chosen + token * call.k;
  const Scratch<float> scores(round_up(call.experts, kLanes)), keys(call.experts);
  score(call, logits, scores);
  const bool grouped = call.top_groups < call.groups;
  for (Index i = 0; i < call.experts; ++i) keys[i] = scores[i] + (call.bias ? call.bias[i] : 0);
  if (grouped) keep_best_groups(call, keys);
  top_k(grouped || call.bias ? keys : logits, call.experts, call.k, chosen);
  float sum = 0;
  for (Index n = 0; n < call.k; ++n) sum += scores[chosen[n]];
  const float divisor = call.renormalize ? sum + call.eps : 1;
  for (Index n = 0; n < call.k; ++n) shares[n] = scores[chosen[n]] / divisor * call.scale;
}

}  // namespace

void route(const Routing& call, Threads& threads) {
  threads.for_each(call.tokens, call.tokens * call.experts * call.k,
                   [&](Index token) { route_token(call, token); });
}

}  // namespace nxgraph::NX_ISA
