// Sorts a linear layer's rows by expert, and cuts them into blocks. A dense layer has only expert 0.
#pragma once

#include "../isa.h"
#include "matrix.h"

namespace nxgraph::NX_ISA {

constexpr Index kBlockRows = 96;

// Rows that go to one expert. `first` is the place of the first among the sorted rows.
struct Block {
  Index first, count, expert;
};

class RowBlocks {
 public:
  // It takes the rows of the call's first `tokens`, and leaves out those whose expert is negative.
  RowBlocks(const Linear& call, Index tokens)
      : order_(tokens * call.rows), block_of_(tokens * call.rows), blocks_(tokens * call.rows) {
    const Index rows = tokens * call.rows, experts = call.projections->matrix->experts;
    const auto expert_of = [&](Index row) {
      return call.chosen ? min(Index(call.chosen[row]), experts - 1) : 0;
    };
    const Scratch<Index> counts(experts), places(experts);
    std::memset(counts, 0, experts * sizeof(Index));
    for (Index row = 0; row < rows; ++row) {
      if (expert_of(row) >= 0) ++counts[expert_of(row)];
    }
    for (Index expert = 0, placed = 0; expert < experts; ++expert) {
      places[expert] = placed;
      for (Index left = counts[expert]; left; left -= blocks_[size_++].count) {
        blocks_[size_] = {placed, min(kBlockRows, left), expert};
        for (Index n = 0; n < blocks_[size_].count; ++n) block_of_[placed++] = size_;
      }
    }
    for (Index row = 0; row < rows; ++row) {
      if (expert_of(row) >= 0) order_[places[expert_of(row)]++] = row;
    }
  }

  Index size() const { return size_; }
  const Block& operator[](Index n) const { return blocks_[n]; }
  // The row at a place, and its block.
  Index row(Index place) const { return order_[place]; }
  const Block& at(Index place) const { return blocks_[block_of_[place]]; }

 private:
  const Scratch<Index> order_, block_of_;
  const Scratch<Block> blocks_;
  Index size_ = 0;
};

}  // namespace nxgraph::NX_ISA
