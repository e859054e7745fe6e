// Attention over a paged pool, which it updates in place.
//
// Keys are cut into segments at fixed positions. A query's softmax is taken over each segment alone and
// the segments are merged in order, so neither tiling nor threading changes a result.
//
// The pool has the layout KEYS_TRANSPOSED of nxgraph/nn/state.py: within a page, each KV head holds its
// values [kPage, value_size], then its keys [key_size, kPage].
#include "../attention.h"

#include "functions.h"
#include "isa.h"
#include "tiles.h"

namespace nxgraph::NX_ISA {
namespace {

static_assert(kPage == kPanel, "a page of keys is read as one panel");
constexpr Index kSegment = 8 * kPage;
constexpr Index kRunRows = 24;

NX_INLINE auto panels_at(const float* first, const float* second) {
  return [=](int v) { return Float32::read(v < kPanelVecs ? first : second, v % kPanelVecs); };
}

// Consecutive tokens of one sequence. For one KV head, its rows are its tokens times the head's group.
struct Run {
  Index token, count, position;
  const int32_t* table;
};

class Pass {
 public:
  explicit Pass(const Attention& call)
      : call_(call),
        group_(call.heads / call.kv_heads),
        head_floats_(kPage * (call.key_size + call.value_size)),
        top_(round_up(call.value_size, kStrip)),
        mass_(top_ + 1),
        stride_(top_ + kPanel),
        queries_(call.tokens * call.heads * call.key_size) {}

  // Rotates the queries and keys of one KV head, and puts its keys and values in the pool.
  void write(Index head) const {
    const Index size = call_.key_size;
    for (Index token = 0; token < call_.tokens; ++token) {
      const Index slot = clamp_index(call_.slots[token], call_.pages * kPage);
      const Index source = token * call_.kv_heads + head;
      float* page = values_in(slot / kPage, head);
      std::memcpy(page + slot % kPage * call_.value_size, call_.v + source * call_.value_size,
                  call_.value_size * sizeof(float));
      rotate<kPage>(call_.k + source * size, token, page + kPage * call_.value_size + slot % kPage);
      for (Index i = 0; i < group_; ++i) {
        rotate<1>(call_.q + (source * group_ + i) * size, token, queries(head, token) + i * size);
      }
    }
  }

  Index find_runs(Run* runs) const {
    Index count = 0;
    for (Index token = 0; token < call_.tokens; ++token) {
      const Index position = clamp_index(call_.positions[token], call_.table_width * kPage);
      const Index row = call_.sequences ? clamp_index(call_.sequences[token], call_.num_tables) : 0;
      const Run next{token, 1, position, call_.tables + row * call_.table_width};
      if (count && continues(runs[count - 1], next)) {
        ++runs[count - 1].count;
      } else {
        runs[count++] = next;
      }
    }
    return count;
  }

  Index first_segment(const Run& run) const { return max<Index>(first_key(run.position), 0) / kSegment; }
  Index end_segment(const Run& run) const { return ceil_div(run.position + run.count, kSegment); }

  // A partial result has, for each row, its weighted values, its top score and its softmax mass.
  Index partial_size(const Run& run) const { return run.count * group_ * stride_; }

  void attend(const Run& run, Index head, Index segment, float* partial) const {
    const Index rows = run.count * group_, base = segment * kSegment;
    const Index begin = max<Index>(first_key(run.position) - base, 0);
    const Index end = min(run.position + run.count - base, kSegment);
    // Pages are read in pairs, so an odd end repeats its neighbour, whose scores are then masked.
    const float *pages[kSegment / kPage], *next[kSegment / kPage];
    for (Index i = 0; i < kSegment / kPage; ++i) {
      const Index page = base / kPage + i, last = (run.position + run.count - 1) / kPage;
      pages[i] = values_in(run.table[min(max(page, (base + begin) / kPage), last)], head);
      next[i] = values_in(run.table[min(page + kSegment / kPage, last)], head) + kPage * call_.value_size;
    }
    const Scratch<float> scores(rows * kSegment);
    score(queries(head, run.token), rows, pages, begin, end, scores);
    for (Index row = 0; row < rows; ++row) {
      softmax(scores + row * kSegment, begin, end, run.position + row / group_ - base,
              head * group_ + row % group_, partial + row * stride_);
    }
    weigh(scores, rows, pages, next, begin, end, partial);
  }

  void merge(const Run& run, const float* partial, float* total) const {
    for (Index row = 0; row < run.count * group_; ++row, partial += stride_, total += stride_) {
      if (partial[mass_] == 0) continue;
      if (total[mass_] == 0) {
        std::memcpy(total, partial, stride_ * sizeof(float));
        continue;
      }
      const float top = max(total[top_], partial[top_]);
      const Vec weights = exp(Vec{total[top_] - top, partial[top_] - top});
      for (Index i = 0; i < top_; i += kLanes) {
        store(total + i, load(total + i) * weights[0] + load(partial + i) * weights[1]);
      }
      total[top_] = top;
      total[mass_] = total[mass_] * weights[0] + partial[mass_] * weights[1];
    }
  }

  void finish(const Run& run, Index head, const float* total) const {
    for (Index row = 0; row < run.count * group_; ++row, total += stride_) {
      const Index at = (run.token + row / group_) * call_.heads + head * group_ + row % group_;
      float* out = call_.out + at * call_.value_size;
      const float inverse = 1 / total[mass_];
      for (Index i = 0; i < call_.value_size; ++i) out[i] = total[i] * inverse;
    }
  }

 private:
  float* values_in(Index page, Index head) const {
    return call_.pool +
           (clamp_index(page, call_.pages) * call_.pool_heads + call_.first_head + head) * head_floats_;
  }

  float* queries(Index head, Index token) const {
    return queries_ + (head * call_.tokens + token) * group_ * call_.key_size;
  }

  Index first_key(Index position) const { return call_.window ? position - call_.window + 1 : -kSegment; }

  bool continues(const Run& run, const Run& next) const {
    return (run.count + 1) * group_ <= kRunRows && next.position == run.position + run.count &&
           next.table == run.table;
  }

  template <Index Stride>
  void rotate(const float* __restrict x, Index token, float* __restrict out) const {
    const Index pairs = call_.rotary.pairs;
    const float *cos = call_.rotary.cos + token * pairs, *sin = call_.rotary.sin + token * pairs;
    const auto turn = [&](Index i, Index a, Index b) {
      out[a * Stride] = x[a] * cos[i] - x[b] * sin[i];
      out[b * Stride] = x[b] * cos[i] + x[a] * sin[i];
    };
    if (call_.rotary.interleaved) {
      for (Index i = 0; i < pairs; ++i) turn(i, 2 * i, 2 * i + 1);
    } else {
      for (Index i = 0; i < pairs; ++i) turn(i, i, i + pairs);
    }
    for (Index i = 2 * pairs; i < call_.key_size; ++i) out[i * Stride] = x[i];
  }

  // scores[rows, kSegment] = queries @ keys.T. Meanwhile the values are fetched.
  __attribute__((noinline)) void score(const float* queries, Index rows, const float* const* pages,
                                       Index begin, Index end, float* scores) const {
    const Index size = call_.key_size, keys = kPage * call_.value_size;
    for (Index pair = begin / kStrip * 2; pair * kPage < end; pair += 2) {
      for_each_tile(rows, [&](auto tile_rows, auto panels, Index row, Index panel) {
        const float *first = pages[pair + panel], *second = pages[pair + 1];
        Sums<tile_rows, panels> sums;
        for (Index i = 0; i < size; ++i) {
          const Index line = i * panels;  // one page after the other, as one stream is faster than two
          const float* ahead = line < size ? first + line * kPage : second + (line - size) * kPage;
          for (int n = 0; n < panels; ++n) __builtin_prefetch(ahead + n * kPage);
          sums.add(queries + row * size + i, size,
                   panels_at(first + keys + i * kPage, second + keys + i * kPage));
        }
        sums.write(scores + row * kSegment + (pair + panel) * kPage, kSegment);
      });
    }
  }

  // Turns one row's scores into unnormalised weights. Positions count from the start of the segment.
  void softmax(float* scores, Index begin, Index end, Index position, Index head, float* partial) const {
    const int32_t last = position, first = max<Index>(first_key(position), -1);
    const float scale = call_.scale, softcap = call_.softcap;
    begin = begin / kLanes * kLanes;
    Vec tops = splat(-__FLT_MAX__), masses{};
    for (int32_t i = begin; i < end; i += kLanes) {
      const Ints key = lane_numbers() + i;
      Vec score = load(scores + i) * scale;
      if (softcap != 0) score = tanh(score / softcap) * softcap;
      if (call_.slopes) score += to_float(key - last) * call_.slopes[head];
      const Ints visible = (key >= first) & (key <= last);
      score = visible ? score : splat(-kInfinity);
      store(scores + i, score);
      tops = max(score, tops);
    }
    const float top = max_lanes(tops);
    for (Index i = begin; i < end; i += kLanes) {
      const Vec weight = exp(load(scores + i) - top);
      store(scores + i, weight);
      masses += weight;
    }
    partial[top_] = top;
    partial[mass_] = sum_lanes(masses);
  }

  // partial = weights @ values, over live keys only. Meanwhile the next segment's keys are fetched.
  // A ragged last panel reads on into the head's keys, and those columns are never used.
  __attribute__((noinline)) void weigh(const float* weights, Index rows, const float* const* pages,
                                       const float* const* next, Index begin, Index end,
                                       float* partial) const {
    const Index size = call_.value_size;
    for (Index strip = 0; strip < size; strip += kStrip) {
      const Index columns[2] = {strip, strip + kPanel < size ? strip + kPanel : strip};
      for_each_tile(rows, [&](auto tile_rows, auto panels, Index row, Index panel) {
        Sums<tile_rows, panels> sums;
        for (Index key = begin, page = begin / kPage; key < end; ++page) {
          const float* values = pages[page] + key % kPage * size;
          const float* ahead = next[page] + (strip + panel * kPanel) * kPage;
          for (const Index stop = min((page + 1) * kPage, end); key < stop; ++key, values += size) {
            for (int i = 0; i < panels; ++i, ahead += kPanel) __builtin_prefetch(ahead);
            sums.add(weights + row * kSegment + key, kSegment,
                     panels_at(values + columns[panel], values + columns[1]));
          }
        }
        sums.write(partial + row * stride_ + strip + panel * kPanel, stride_);
      });
    }
  }

  const Attention& call_;
  const Index group_, head_floats_;
  const Index top_, mass_, stride_;  // the layout of one row of a partial result
  const Scratch<float> queries_;     // [kv_heads, tokens, group, key_size]
};

void attend_whole(const Pass& pass, const Run& run, Index head) {
  const Index size = pass.partial_size(run);
  const Scratch<float> total(2 * size);
  pass.attend(run, head, pass.first_segment(run), total);
  for (Index segment = pass.first_segment(run) + 1; segment < pass.end_segment(run); ++segment) {
    pass.attend(run, head, segment, total + size);
    pass.merge(run, total + size, total);
  }
  pass.finish(run, head, total);
}

// One task a segment, for when there are too few runs and heads to keep the threads evenly busy.
void attend_split(const Pass& pass, const Run& run, Index heads, Threads& threads) {
  const Index size = pass.partial_size(run), first = pass.first_segment(run);
  const Index segments = pass.end_segment(run) - first;
  const Scratch<float> partials(heads * segments * size);
  threads.for_each(heads * segments, [&](Index i) {
    pass.attend(run, i / segments, first + i % segments, partials + i * size);
  });
  for (Index head = 0; head < heads; ++head) {
    float* total = partials + head * segments * size;
    for (Index i = 1; i < segments; ++i) pass.merge(run, total + i * size, total);
    pass.finish(run, head, total);
  }
}

// Whether a token has the same inputs as the one before it, as the padding of a step does.
bool repeats_previous(const Attention& call, Index token) {
  const auto same = [&](const auto* rows, Index width) {
    return !rows || !width ||
           !std::memcmp(rows + token * width, rows + (token - 1) * width, width * sizeof *rows);
  };
  return same(call.positions, 1) && same(call.slots, 1) && same(call.sequences, 1) &&
         same(call.q, call.heads * call.key_size) && same(call.k, call.kv_heads * call.key_size) &&
         same(call.v, call.kv_heads * call.value_size) && same(call.rotary.cos, call.rotary.pairs) &&
         same(call.rotary.sin, call.rotary.pairs);
}

}  // namespace

void attention(const Attention& padded, Threads& threads) {
  Attention call = padded;
  while (call.tokens > 1 && repeats_previous(call, call.tokens - 1)) --call.tokens;
  const Pass pass(call);
  threads.for_each(call.kv_heads, call.tokens * call.heads * call.key_size,
                   [&](Index head) { pass.write(head); });
  const Scratch<Run> runs(call.tokens);
  const Index count = pass.find_runs(runs);
  if (count * call.kv_heads < 4 * threads.size()) {
    for (Index i = 0; i < count; ++i) attend_split(pass, runs[i], call.kv_heads, threads);
  } else {
    threads.for_each(count * call.kv_heads, [&](Index i) { attend_whole(pass, runs[i % count], i / count); });
  }
  const Index width = call.heads * call.value_size;
  for (Index token = call.tokens; token < padded.tokens; ++token) {
    std::memcpy(call.out + token * width, call.out + (call.tokens - 1) * width, width * sizeof(float));
  }
}

}  // namespace nxgraph::NX_ISA
