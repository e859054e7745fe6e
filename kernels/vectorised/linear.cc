// Linear layers, with the norm before them and the bias, activation, gate and residual after them.
// One task is a block of rows times a strip of outputs.
#include "functions.h"
#include "isa.h"
#include "strips.h"

namespace nxgraph::NX_ISA {
namespace {

constexpr Index kBlockRows = 96;

// Rows that go to one expert. A dense layer has only expert 0.
struct Block {
  Index first, count, expert;
};

// Sorts the rows by expert into `order`, cuts them into blocks, and returns how many.
Index plan_blocks(const Linear& call, Index* order, Block* blocks) {
  Index placed = 0, count = 0;
  for (Index expert = 0; expert < call.experts; ++expert) {
    Index first = placed;
    for (Index row = 0; row < call.rows; ++row) {
      if (!call.chosen || clamp_index(call.chosen[row], call.experts) == expert) order[placed++] = row;
    }
    for (; first < placed; first += kBlockRows) {
      blocks[count++] = {first, min(kBlockRows, placed - first), expert};
    }
  }
  return count;
}

Index strips_of(const Projection& projection) { return ceil_div(projection.matrix.outputs, kStrip); }

// Strip `strip` of a projection's outputs, for a block of rows.
struct Task {
  const Block* block;
  const Projection* projection;
  Index strip;

  Strip weights() const { return {&projection->matrix, block->expert * strips_of(*projection) + strip}; }
  Task gate_partner() const { return {block, projection + 1, strip}; }
  Index column() const { return strip * kStrip; }
  Index width() const { return min(kStrip, projection->matrix.outputs - column()); }

  Vec bias(Index i) const {
    return projection->bias ? load_first(projection->bias + column() + i, width() - i) : Vec{};
  }
};

void finish(const Linear& call, const Task& task, const Index* order, const float* sums, const float* ups) {
  const Index width = task.width();
  for (Index row = 0; row < task.block->count; ++row) {
    const Index at = order[task.block->first + row] * task.projection->matrix.outputs + task.column();
    for (Index i = 0; i < width; i += kLanes) {
      Vec y = activate(call.activation, load(sums + row * kStrip + i) + task.bias(i));
      if (call.gated) y *= load(ups + row * kStrip + i) + task.gate_partner().bias(i);
      if (call.residual) y += load_first(call.residual + at + i, width - i);
      store_first(task.projection->out + at + i, y, width - i);
    }
  }
}

}  // namespace

void linear(const Linear& call, Threads& threads) {
  const Index depth = call.depth;
  const Scratch<Index> order(call.rows);
  const Scratch<Block> blocks(call.rows);
  const Index block_count = plan_blocks(call, order, blocks);

  const Index groups = call.projections->matrix.type == Type::kInt8 ? ceil_div(depth, kGroup) : 0;
  const Index floats = groups ? 0 : round_up(depth, kChunk);
  const Scratch<QuantisedGroup> quantised(call.rows * groups);
  const Scratch<float> interleaved(call.rows * floats);
  threads.for_each(call.rows, call.rows * depth, [&](Index row) {
    const float* x = call.x + order[row] / call.fan_out * depth;
    const Scratch<float> normed(depth);
    if (call.norm.kind != NormKind::kNone) {
      norm_row(call.norm, x, depth, normed);
      x = normed;
    }
    if (groups) return quantise(x, depth, quantised + row * groups);
    const Block* block = blocks;
    while (row >= block->first + block->count) ++block;
    interleave(x, depth, row - block->first, block->count, interleaved + block->first * floats);
  });

  Index strips = 0;
  for (Index i = 0; i < (call.gated ? 1 : call.count); ++i) strips += strips_of(call.projections[i]);
  const Index count = block_count * strips;
  const auto task_at = [&](Index i) {
    Task task{blocks + i / strips, call.projections, i % strips};
    while (task.strip >= strips_of(*task.projection)) task.strip -= strips_of(*task.projection++);
    return task;
  };
  threads.for_each(count, [&](Index i) {
    const Task task = task_at(i);
    const Strip next = task_at(min(i + 1, count - 1)).weights();
    const Rows rows{interleaved + task.block->first * floats, quantised + task.block->first * groups,
                    task.block->count, depth};
    if (const float* bias = task.projection->bias) {
      __builtin_prefetch(bias + task.column());
      __builtin_prefetch(bias + task.column() + task.width() - 1);
    }
    alignas(64) float sums[kBlockRows * kStrip], ups[kBlockRows * kStrip];
    multiply(rows, task.weights(), call.gated ? task.gate_partner().weights() : next, sums);
    if (call.gated) multiply(rows, task.gate_partner().weights(), next, ups);
    finish(call, task, order, sums, ups);
  });
}

}  // namespace nxgraph::NX_ISA
