// The arithmetic of attention, for a few queries and one segment of keys at a time.
//
// Keys are cut into segments at fixed positions. A query's softmax is taken over each segment alone and
// the segments are merged in order, so neither tiling nor threading changes a result.
#pragma once

#include "functions.h"
#include "pages.h"
#include "scratch.h"
#include "tiles.h"

namespace nxgraph::NX_ISA::kv {

constexpr Index kRunRows = 48;

// Consecutive tokens of one sequence. For one KV head, its rows are its tokens times the head's group.
struct Run {
  Index token, count, position;
  const int32_t* table;
};

// One segment of a run's keys, for one KV head.
struct Task {
  const Run* run;
  Index head, segment;
};

struct Range {
  Index begin, end;
};

class Pass {
 public:
  explicit Pass(const Attention& call)
      : call_(call),
        pages_(call),
        group_(call.heads / call.kv_heads),
        keys_(call.table_width * kPage),
        top_(round_up(call.value_size, kStrip)),
        mass_(top_ + 1),
        stride_(top_ + kPage) {}

  void write(Index token, Index head) const { pages_.write(token, head); }

  // Writes those of the run's tokens that lie in the task's segment.
  void write(const Task& task) const {
    for (Index i = 0; i < task.run->count; ++i) {
      if ((task.run->position + i) / kSegment == task.segment) write(task.run->token + i, task.head);
    }
  }

  // Whether a token has the same inputs as the one before it, as the padding of a step does.
  bool repeats_previous(Index token) const {
    const auto same = [&](const auto* rows, Index width, Index count) {
      return !rows || !count ||
             !std::memcmp(rows + token * width, rows + (token - 1) * width, count * sizeof *rows);
    };
    const auto same_row = [&](const auto* rows, Index width) { return same(rows, width, width); };
    if (!same_row(call_.positions, 1) || !same_row(call_.sequences, 1)) return false;
    if (call_.stage == Stage::kValues) {
      const auto [begin, end] = visible(position(token));
      for (Index head = 0; head < call_.heads; ++head) {
        if (!same(call_.q + head * keys_ + begin, call_.heads * keys_, end - begin)) return false;
      }
      return true;
    }
    return (call_.writes == call_.tokens || !call_.writes) && same_row(call_.slots, 1) &&
           same_row(call_.q, call_.heads * call_.query_size()) &&
           same_row(call_.k, call_.kv_heads * call_.query_size()) &&
           same_row(call_.v, call_.kv_heads * call_.value_size) &&
           same_row(call_.rotary.cos, call_.rotary.pairs) && same_row(call_.rotary.sin, call_.rotary.pairs);
  }

  void copy_previous(Index token) const {
    const bool scores = call_.stage == Stage::kScores;
    const Index width = scores ? keys_ : call_.value_size;
    const auto [begin, end] = scores ? visible(position(token)) : Range{0, width};
    for (Index head = 0; head < call_.heads; ++head) {
      float* to = call_.out + (token * call_.heads + head) * width + begin;
      std::memcpy(to, to - call_.heads * width, (end - begin) * sizeof(float));
    }
  }

  Index find_runs(Index tokens, Run* runs) const {
    Index count = 0;
    for (Index token = 0; token < tokens; ++token) {
      const Index row = call_.sequences ? clamp_index(call_.sequences[token], call_.num_tables) : 0;
      const Run next{token, 1, position(token), call_.tables + row * call_.table_width};
      if (count && continues(runs[count - 1], next)) {
        ++runs[count - 1].count;
      } else {
        runs[count++] = next;
      }
    }
    return count;
  }

  Range segments(const Run& run) const {
    const auto [begin, end] = visible(run);
    return {begin / kSegment, ceil_div(end, kSegment)};
  }

  // A partial result has, for each row, its weighted values, its top score and its softmax mass.
  Index partial_size(const Run& run) const { return run.count * group_ * stride_; }
  Index queries_size(const Run& run) const { return run.count * group_ * call_.query_size(); }

  void prepare_queries(const Run& run, Index head, float* queries) const {
    if (call_.stage == Stage::kValues) return;
    const Index size = call_.query_size();
    for_each_row(run, head, [&](Index row, Index token, Index query_head) {
      pages_.prepare(call_.q + (token * call_.heads + query_head) * size, token, queries + row * size);
    });
  }

  // `next` is what this thread will probably do next.
  void attend(const Task& task, const Task& next, const float* queries, float* partial) const {
    const Run& run = *task.run;
    const Index head = task.head, rows = run.count * group_, base = task.segment * kSegment;
    const Segment segment = find_segment(task);
    const Scratch<float> scores(rows * kSegment);
    if (call_.stage != Stage::kValues) pages_.score(segment, queries, rows, scores);
    for_each_row(run, head, [&](Index row, Index token, Index query_head) {
      const Index at = run.position + token - run.token;
      const Range seen = within(visible(at), base);
      const Index offset = (token * call_.heads + query_head) * keys_ + base + seen.begin;
      const Index bytes = (seen.end - seen.begin) * sizeof(float);
      float* own = scores + row * kSegment;
      if (call_.stage == Stage::kValues && bytes) std::memcpy(own + seen.begin, call_.q + offset, bytes);
      if (call_.softcap != 0 || call_.slopes) cap_and_bias(own, seen, at - base, query_head);
      if (call_.stage != Stage::kScores) return softmax(own, segment, seen, partial + row * stride_);
      if (bytes) std::memcpy(call_.out + offset, own + seen.begin, bytes);
    });
    if (call_.stage != Stage::kScores)
      pages_.weigh(segment, find_segment(next), scores, rows, partial, stride_);
  }

  void merge(const Run& run, const float* partial, float* total) const {
    if (call_.stage == Stage::kScores) return;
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
    if (call_.stage == Stage::kScores) return;
    const Index size = call_.value_size;
    for_each_row(run, head, [&](Index row, Index token, Index query_head) {
      const float *sums = total + row * stride_, inverse = normalizer(sums, query_head);
      float* out = call_.out + (token * call_.heads + query_head) * size;
      for (Index i = 0; i < size; i += kLanes)
        store_first(out + i, round_to(call_.compute, load(sums + i) * inverse), size - i);
    });
  }

 private:
  Index position(Index token) const { return clamp_index(call_.positions[token], keys_); }

  // The keys that the query at this position sees.
  Range visible(Index position) const {
    const Index reach = call_.window ? call_.window : keys_;
    const Range chunk = chunk_of(position);
    return {max(position - reach + 1, chunk.begin),
            call_.causal ? position + 1 : min(min(position + reach, chunk.end), call_.writes)};
  }

  Range chunk_of(Index position) const {
    if (!call_.chunk) return {0, keys_};
    const Index begin = position / call_.chunk * call_.chunk;
    return {begin, begin + call_.chunk};
  }

  Range visible(const Run& run) const {
    return {visible(run.position).begin, visible(run.position + run.count - 1).end};
  }

  // The part of `keys` in the segment that starts at `base`, counted from there.
  static Range within(Range keys, Index base) {
    return {clamp_index(keys.begin - base, kSegment + 1), clamp_index(keys.end - base, kSegment + 1)};
  }

  bool continues(const Run& run, const Run& next) const {
    return (run.count + 1) * group_ <= kRunRows && next.position == run.position + run.count &&
           next.table == run.table;
  }

  template <class Function>
  NX_INLINE void for_each_row(const Run& run, Index head, const Function& function) const {
    for (Index row = 0, token = run.token; token < run.token + run.count; ++token) {
      for (Index i = 0; i < group_; ++i) function(row++, token, head * group_ + i);
    }
  }

  Segment find_segment(const Task& task) const {
    const auto [begin, end] = within(visible(*task.run), task.segment * kSegment);
    const int32_t* table = task.run->table + task.segment * kSegmentPages;
    Segment segment{begin, end, {}};
    // Pages are read in pairs, so an odd end repeats its neighbour, whose scores are then masked.
    for (Index i = 0; i < kSegmentPages; ++i) {
      segment.blocks[i] = pages_.block(table[min(max(i, begin / kPage), (end - 1) / kPage)], task.head);
    }
    return segment;
  }

  // `position` counts from the start of the segment.
  void cap_and_bias(float* scores, Range seen, int32_t position, Index head) const {
    const float softcap = call_.softcap;
    for (int32_t i = seen.begin / kLanes * kLanes; i < seen.end; i += kLanes) {
      Vec score = load(scores + i);
      if (softcap != 0) score = tanh(score / softcap) * softcap;
      if (call_.slopes) score -= abs(to_float(lane_numbers() + (i - position))) * call_.slopes[head];
      store(scores + i, score);
    }
  }

  // Turns one row's scores into unnormalised weights, which are 0 for the keys that it does not see.
  void softmax(float* scores, const Segment& segment, Range seen, float* partial) const {
    const int32_t begin = segment.begin / kLanes * kLanes, end = round_up(segment.end, kLanes);
    const auto mask = [&](int32_t from, int32_t to) {
      for (int32_t i = from; i < to; i += kLanes) {
        const Ints key = lane_numbers() + i;
        const Ints is_seen = (key >= int32_t(seen.begin)) & (key < int32_t(seen.end));
        store(scores + i, is_seen ? load(scores + i) : splat(-kInfinity));
      }
    };
    mask(begin, seen.begin);
    mask(seen.end / kLanes * kLanes, end);
    Vec tops = splat(-__FLT_MAX__), masses{};
    NX_UNROLL for (Index i = begin; i < end; i += kLanes) tops = max(load(scores + i), tops);
    const float top = max_lanes(tops);
    for (Index i = begin; i < end; i += kLanes) {
      const Vec weight = exp(load(scores + i) - top);
      store(scores + i, weight);
      masses += weight;
    }
    partial[top_] = top;
    partial[mass_] = sum_lanes(masses);
  }

  // What a row's weighted values are multiplied by. A sink is one more score, which has no value.
  float normalizer(const float* total, Index head) const {
    if (!call_.sinks) return 1 / total[mass_];
    const float sink = call_.sinks[head], top = max(total[top_], sink);
    const Vec weights = exp(Vec{total[top_] - top, sink - top});
    return weights[0] / (total[mass_] * weights[0] + weights[1]);
  }

  const Attention& call_;
  const Pages pages_;
  const Index group_, keys_;
  const Index top_, mass_, stride_;  // the layout of one row of a partial result
};

}  // namespace nxgraph::NX_ISA::kv
