// The kernels' thread pool. A step is hundreds of calls of some microseconds each, which is less than
// it takes XLA's own pool to wake a thread.
#pragma once

#include "kernels.h"

namespace nxgraph {

class Team;

// The threads of one kernel call: its caller, and a team of workers if one is free. All of them flush
// denormals, so that a result does not depend on which thread computed it.
class Threads {
 public:
  // `replicas` callers run side by side, and share the cores equally.
  explicit Threads(Index replicas);
  ~Threads();
  Threads(const Threads&) = delete;
  Threads& operator=(const Threads&) = delete;

  Index size() const;

  // Calls task(0) ... task(count - 1). A thread gets consecutive tasks until it has to steal.
  template <class Task>
  void for_each(Index count, const Task& task) {
    run(count, [](const void* context, Index i) { (*static_cast<const Task*>(context))(i); }, &task);
  }

  // As `for_each`, on the caller alone when the work is too little to repay handing it over.
  template <class Task>
  void for_each(Index count, Index floats_in_all, const Task& task) {
    if (floats_in_all >= 8192) return for_each(count, task);
    for (Index i = 0; i < count; ++i) task(i);
  }

  using Function = void (*)(const void* context, Index i);

 private:
  void run(Index count, Function function, const void* context);

  Team* team_;
  uint64_t callers_float_mode_;
};

// For all callers together. It is set once, before any kernel runs.
inline Index thread_count = 1;

}  // namespace nxgraph
