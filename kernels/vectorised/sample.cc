// Choosing a token: penalty, temperature, top-k, top-p and min-p, with no sort.
//
// A token's gap is how far its scaled logit lies below the best. Every filter keeps the tokens up to some
// gap. Gaps are not negative, so their bits order as they do, and a bisection of the bits finds it exactly.
#include "functions.h"
#include "isa.h"

namespace nxgraph::NX_ISA {
namespace {

constexpr int32_t kInfiniteGap = 0x7f800000, kNoToken = 0x7fffffff, kNotFinite = -1;
constexpr float kMasked = -3e38f, kMaxMargin = 16;
constexpr int kChains = 4;  // independent sums, to hide the latency of an addition
constexpr Index kStep = kChains * kLanes;

float highest(const float* x, Index count) {
  Vec tops[kChains];
  for (Vec& top : tops) top = splat(-kInfinity);
  for (Index i = 0; i < count; i += kStep) {
    NX_UNROLL for (int c = 0; c < kChains; ++c) {
      tops[c] = max(load_first(x + i + c * kLanes, count - i - c * kLanes, -kInfinity), tops[c]);
    }
  }
  return max_lanes(max(max(tops[0], tops[1]), max(tops[2], tops[3])));
}

Index first_argmax(const float* x, Index count) {
  const float top = highest(x, count);
  Index i = 0;
  while (i + kLanes <= count && !any(load(x + i) == top)) i += kLanes;
  while (i < count && x[i] != top) ++i;
  return i < count ? i : 0;
}

float runner_up(const float* x, Index count, Index winner) {
  return max(highest(x, winner), highest(x + winner + 1, count - winner - 1));
}

// The margin is how much the logits would have to change for another token to win.
struct Choice {
  Index token;
  float margin;
};

// The winner's margin is the logarithm of its lead.
Choice race(const float* speeds, Index count) {
  const Index winner = first_argmax(speeds, count);
  return {winner, __builtin_logf(speeds[winner] / max(runner_up(speeds, count, winner), 0.f))};
}

float sum(const float* x, Index count) {
  Vec sums{};
  for (Index i = 0; i < count; i += kLanes) sums += load_first(x + i, count - i);
  return sum_lanes(sums);
}

// Padded to a multiple of kStep with kNoToken. With no masses, every token weighs 1.
struct Tokens {
  int32_t* gaps;
  float* masses;
  Index count;
};

struct Tally {
  Index count;
  double weight;
};

Tally tally_up_to(const Tokens& tokens, int32_t limit) {
  Ints counts{};
  Vec masses[kChains] = {};
  for (Index i = 0; i < tokens.count; i += kStep) {
    NX_UNROLL for (int c = 0; c < kChains; ++c) {
      const Ints inside = load<Ints>(tokens.gaps + i + c * kLanes) < limit + 1;
      counts -= inside;
      if (tokens.masses) masses[c] += Vec(inside & load<Ints>(tokens.masses + i + c * kLanes));
    }
  }
  const Index count = sum_lanes(counts);
  const double mass = sum_lanes(masses[0] + masses[1] + (masses[2] + masses[3]));
  return {count, tokens.masses ? mass : count};
}

// Copies the tokens with low <= gap <= high. `to` may be `from`.
Tokens narrow(const Tokens& from, int32_t low, int32_t high, Tokens to) {
  to.count = 0;
  if (!from.masses) to.masses = nullptr;
  for (Index i = 0; i < from.count; i += kLanes) {
    const Ints gaps = load<Ints>(from.gaps + i), inside = (gaps >= low) & (gaps <= high);
    if (!any(inside)) continue;
    for (int lane = 0; lane < kLanes; ++lane) {
      to.gaps[to.count] = gaps[lane];
      if (from.masses) to.masses[to.count] = from.masses[i + lane];
      to.count -= inside[lane];
    }
  }
  for (; to.count % kStep; ++to.count) to.gaps[to.count] = kNoToken;
  return to;
}

// The least gap, at most `high`, such that the tokens up to it weigh `target` or more.
int32_t find_gap(Tokens tokens, double target, int32_t high, Index up_to_high, const Tokens& spare) {
  int32_t low = 0;
  Tally below{0, 0};
  while (low < high) {
    if (tokens.count > kStep && (up_to_high - below.count) * 32 < tokens.count) {
      tokens = narrow(tokens, low, high, spare);
      target -= below.weight;
      up_to_high -= below.count;
      below = {0, 0};
    }
    // Real gaps are small, so try 4, 8, 16 ... before the middle of a range that ends at infinity.
    constexpr int32_t kTwo = 0x40000000, kDouble = 1 << 23;
    const int32_t middle =
        high == kInfiniteGap ? min(max(low, kTwo), high - 1 - kDouble) + kDouble : low + (high - low) / 2;
    const Tally tally = tally_up_to(tokens, middle);
    if (tally.weight >= target) {
      high = middle;
      up_to_high = tally.count;
    } else {
      low = middle + 1;
      below = tally;
    }
  }
  return high;
}

// Two exponential races: among `block_size` blocks of ids, then within the winner.
Choice draw(const float* masses, Index count, const float* noise, Index block_size) {
  const Scratch<float> speeds(block_size);
  const Index blocks = ceil_div(count, block_size);
  for (Index i = 0; i < blocks; ++i)
    speeds[i] = sum(masses + i * block_size, min(block_size, count - i * block_size)) / noise[i];
  const Choice block = race(speeds, blocks);
  const Index first = block.token * block_size, size = min(block_size, count - first);
  for (Index i = 0; i < size; ++i) speeds[i] = masses[first + i] / noise[block_size + i];
  const Choice within = race(speeds, size);
  return {first + within.token, min(block.margin, within.margin)};
}

Choice sample_row(const float* logits, Index count, const float* params, const float* noise,
                  Index block_size) {
  const float temperature = params[0], top_k = params[1], top_p = params[2], min_p = params[3];
  const Index padded = round_up(count, kStep);
  const Scratch<int32_t> gaps(2 * padded);
  const Scratch<float> masses(2 * padded);
  const Tokens tokens{gaps, masses, padded}, spare{gaps + padded, masses + padded, 0};
  const float top = highest(logits, count);
  for (Index i = 0; i < count; ++i) {
    const float gap = (top - logits[i]) / temperature;
    tokens.gaps[i] = load<int32_t>(&gap) & kNoToken;
  }
  for (Index i = count; i < padded; ++i) tokens.gaps[i] = kNoToken;

  int32_t limit = kInfiniteGap;
  if (top_k > 0 && top_k < count) limit = find_gap({gaps, nullptr, padded}, top_k, limit, count, spare);
  for (Index i = 0; i < padded; i += kLanes) {
    const Ints gap = load<Ints>(tokens.gaps + i), kept = gap <= limit;
    store(tokens.masses + i, any(kept) ? Vec(kept & Ints(exp(-Vec(gap)))) : Vec{});
  }
  if (top_p < 1) {
    const Tally all = tally_up_to(tokens, limit);
    limit = find_gap(tokens, top_p * all.weight, limit, all.count, spare);
  }
  for (Index i = 0; i < padded; i += kLanes) {
    const Vec mass = load(tokens.masses + i);
    const Ints kept = (load<Ints>(tokens.gaps + i) <= limit) & (mass >= min_p);
    store(tokens.masses + i, kept ? mass : Vec{});
  }
  const Choice choice = draw(masses, count, noise, block_size);
  return {choice.token, choice.margin * temperature};
}

// Applies the token mask. Returns false if a logit is not finite.
bool penalize(const float* __restrict logits, const uint8_t* __restrict mask, float penalty, Index count,
              float* __restrict out) {
  constexpr uint8_t kSeen = 1, kBanned = 2;
  int32_t faults = 0;
  for (Index i = 0; i < count; ++i) {
    out[i] = logits[i];
    faults |= (load<int32_t>(logits + i) & kInfiniteGap) == kInfiniteGap;
  }
  for (Index begin = 0; begin < count; begin += sizeof(Ints)) {  // the mask is mostly zeros
    const Index end = min<Index>(begin + sizeof(Ints), count);
    if (end < count && !any(load<Ints>(mask + begin) != 0)) continue;
    for (Index i = begin; i < end; ++i) {
      if (mask[i] == kSeen) out[i] = out[i] < 0 ? out[i] * penalty : out[i] / penalty;
      if (mask[i] == kBanned) out[i] = kMasked;
    }
  }
  return !faults;
}

}  // namespace

void choose(const Sampling& call, Threads& threads) {
  const Index count = call.vocabulary;
  threads.for_each(call.rows, [&](Index row) {
    const Scratch<float> logits(count);
    Choice choice{kNotFinite, 0};
    if (penalize(call.logits + row * count, call.mask + row * count, call.penalties[row], count, logits)) {
      if (call.params && call.params[row * 4] > 0) {
        choice = sample_row(logits, count, call.params + row * 4, call.noise + row * 2 * call.block_size,
                            call.block_size);
      } else {
        choice.token = first_argmax(logits, count);
        if (call.margins) choice.margin = logits[choice.token] - runner_up(logits, count, choice.token);
      }
    }
    call.out[row] = choice.token;
    if (call.margins) call.margins[row] = min(choice.margin, kMaxMargin);
  });
}

}  // namespace nxgraph::NX_ISA
