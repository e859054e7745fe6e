// Recurrent layers, which update their pools in place. A task owns some columns of every slot and takes the
// runs in order, so a run may start from the state that the one before it has just written.
#include "../recurrent.h"

#include "functions.h"
#include "isa.h"
#include "rows.h"

namespace nxgraph::NX_ISA {
namespace {

Index real_tokens(const Runs& runs) {
  Index count = 0;
  while (count < runs.tokens && runs.ends[count]) count = runs.ends[count];
  return count;
}

void convolve(const Convolution& call, Index first, Index width, Index begin, Index end) {
  const Index channels = call.channels, kept = call.size - 1, source = call.runs.sources[begin];
  const auto input = [&](Index token, Index i) NX_INLINE_LAMBDA {
    if (token >= begin) return load_first(call.x + token * channels + first + i, width - i);
    const float* row = call.pool + (source * kept + kept + token - begin) * channels;
    return source ? load_first(row + first + i, width - i) : Vec{};
  };
  for (Index token = begin; token < end; ++token) {
    for (Index i = 0; i < width; i += kLanes) {
      Vec sum = call.bias ? load_first(call.bias + first + i, width - i) : Vec{};
      for (Index n = 0; n <= kept; ++n) {
        sum = fma(input(token - kept + n, i), load_first(call.weight + n * channels + first + i, width - i),
                  sum);
      }
      sum = round_to(call.type, activate(call.activation, sum));
      store_first(call.out + token * channels + first + i, sum, width - i);
    }
  }
  for (Index n = 0; n < kept; ++n) {  // A row comes from a later one, so this also works in place.
    float* row = call.pool + (call.runs.destinations[begin] * kept + n) * channels + first;
    for (Index i = 0; i < width; i += kLanes) store_first(row + i, input(end - kept + n, i), width - i);
  }
}

// A tile is this many columns of one head's state. With keys of 128 it stays in the first-level cache.
constexpr Index kVectors = 4, kColumns = kVectors * kLanes;

// One token's numbers for each row of the state.
struct Rows {
  float *q, *k, *decay, *decayed_k;
};

class Tile {
 public:
  Tile(const LinearAttention& call, Index head, Index first)
      : call_(call),
        head_(head),
        first_(first),
        width_(min(kColumns, call.value_size - first)),
        stride_(round_up(call.key_size, kLanes)),
        state_(call.key_size * kColumns),
        rows_(8 * stride_) {}

  template <bool Delta>
  void run(Index begin, Index end) {
    read(call_.runs.sources[begin]);
    Rows now = prepare(begin);
    Vec held[kVectors] = {};  // what the decayed state holds for this token's key
    for (Index i = 0; Delta && i < call_.key_size; ++i) {
      NX_UNROLL for (Index j = 0; j < kVectors; ++j) {
        held[j] = fma(splat(now.decayed_k[i]), load(state_ + i * kColumns + j * kLanes), held[j]);
      }
    }
    for (Index token = begin; token < end; ++token) {
      const Rows next = token + 1 < end ? prepare(token + 1) : now;
      advance<Delta>(token, now, next, held);
      now = next;
    }
    write(call_.runs.destinations[begin]);
  }

 private:
  float* slot(Index number) const {
    return call_.pool + (number * call_.heads + head_) * call_.key_size * call_.value_size + first_;
  }

  void read(Index number) {
    const float* from = slot(number);
    for (Index i = 0; i < call_.key_size; ++i, from += call_.value_size) {
      NX_UNROLL for (Index j = 0; j < kColumns; j += kLanes) {
        store(state_ + i * kColumns + j, number ? load_first(from + j, width_ - j) : Vec{});
      }
    }
  }

  void write(Index number) const {
    float* to = slot(number);
    for (Index i = 0; i < call_.key_size; ++i, to += call_.value_size) {
      NX_UNROLL for (Index j = 0; j < kColumns; j += kLanes) {
        store_first(to + j, load(state_ + i * kColumns + j), width_ - j);
      }
    }
  }

  float inverse_length(const float* x) const {
    return call_.normalize
               ? 1 / __builtin_sqrtf(mean_square(x, call_.key_size, 0) * call_.key_size + call_.eps)
               : 1;
  }

  // Consecutive tokens get different halves of `rows_`.
  Rows prepare(Index token) const {
    const Index size = call_.key_size, group = call_.heads / call_.key_heads;
    const Index at = (token * call_.key_heads + head_ / group) * size;
    const float *q = call_.q + at, *k = call_.k + at;
    const float* decay = call_.decay + (token * call_.heads + head_) * call_.decays;
    const float q_scale = call_.scale * inverse_length(q), k_scale = inverse_length(k);
    float* own = rows_ + token % 2 * 4 * stride_;
    const Rows rows{own, own + stride_, own + 2 * stride_, own + 3 * stride_};
    Vec kept = exp(splat(*decay));
    for (Index i = 0; i < size; i += kLanes) {
      if (call_.decays > 1) kept = exp(load_first(decay + i, size - i));
      const Vec key = load_first(k + i, size - i) * k_scale;
      store(rows.q + i, load_first(q + i, size - i) * q_scale);
      store(rows.k + i, key);
      store(rows.decay + i, kept);
      store(rows.decayed_k + i, key * kept);
    }
    return rows;
  }

  // One pass over the state updates it, reads it with the query, and finds `held` for the next token.
  template <bool Delta>
  NX_INLINE void advance(Index token, const Rows& now, const Rows& next, Vec* held) {
    const Index at = token * call_.heads + head_, column = at * call_.value_size + first_;
    Vec update[kVectors], out[kVectors] = {};
    NX_UNROLL for (Index j = 0; j < kVectors; ++j) {
      update[j] = call_.beta[at] * (load_first(call_.v + column + j * kLanes, width_ - j * kLanes) - held[j]);
      held[j] = Vec{};
    }
    float* row = state_;
    for (Index i = 0, size = call_.key_size; i < size; ++i, row += kColumns) {
      const Vec q = splat(now.q[i]), k = splat(now.k[i]), decay = splat(now.decay[i]);
      const Vec next_k = splat(next.decayed_k[i]);
      NX_UNROLL for (Index j = 0; j < kVectors; ++j) {
        const Vec entry = fma(k, update[j], decay * load(row + j * kLanes));
        store(row + j * kLanes, entry);
        out[j] = fma(q, entry, out[j]);
        if (Delta) held[j] = fma(next_k, entry, held[j]);
      }
    }
    NX_UNROLL for (Index j = 0; j < kVectors; ++j) {
      store_first(call_.out + column + j * kLanes, round_to(call_.type, out[j]), width_ - j * kLanes);
    }
  }

  const LinearAttention& call_;
  const Index head_, first_, width_, stride_;
  const Scratch<float> state_, rows_;
};

}  // namespace

void convolution(const Convolution& call, Threads& threads) {
  constexpr Index kChannels = 256;
  const Index tokens = real_tokens(call.runs);
  threads.for_each(ceil_div(call.channels, kChannels), tokens * call.channels * call.size, [&](Index task) {
    const Index first = task * kChannels, width = min(kChannels, call.channels - first);
    for (Index begin = 0; begin < tokens; begin = call.runs.ends[begin]) {
      convolve(call, first, width, begin, call.runs.ends[begin]);
    }
  });
  repeat_last(call.out, call.channels, tokens, call.runs.tokens);
}

void linear_attention(const LinearAttention& call, Threads& threads) {
  const Index tokens = real_tokens(call.runs), tiles = ceil_div(call.value_size, kColumns);
  const Index width = call.heads * call.value_size;
  threads.for_each(call.heads * tiles, tokens * width * call.key_size, [&](Index task) {
    Tile tile(call, task / tiles, task % tiles * kColumns);
    for (Index begin = 0; begin < tokens; begin = call.runs.ends[begin]) {
      call.delta ? tile.run<true>(begin, call.runs.ends[begin])
                 : tile.run<false>(begin, call.runs.ends[begin]);
    }
  });
  repeat_last(call.out, width, tokens, call.runs.tokens);
}

}  // namespace nxgraph::NX_ISA
