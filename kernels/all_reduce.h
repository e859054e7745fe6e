// A sum over the replicas of one run. XLA's own puts a waiting replica to sleep, and waking it takes
// longer than a small layer does. These wait awake, so each replica needs a core.
#pragma once

#include "kernels.h"

namespace nxgraph {

struct AllReduce {
  Index run, rank, replicas;
  const float* x;
  float* out;
  Index count;
};

// Every replica must make the same calls in the same order. False if one never came.
bool all_reduce(const AllReduce& call);

}  // namespace nxgraph
