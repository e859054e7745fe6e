// Attention over a paged pool, which it updates in place. This file divides the work among the threads.
#include "isa.h"
#include "segments.h"

namespace nxgraph::NX_ISA {
namespace {

using kv::Pass, kv::Run, kv::Task;

// All the segments from `first` on. `following` is the first of the thread's next run or head.
void attend_whole(const Pass& pass, const Task& first, const Task& following) {
  const Run& run = *first.run;
  const Index size = pass.partial_size(run), end = pass.segments(run).end;
  const Scratch<float> queries(pass.queries_size(run)), total(2 * size);
  pass.prepare_queries(run, first.head, queries);
  for (Task task = first; task.segment < end; ++task.segment) {
    const Task next = task.segment + 1 < end ? Task{&run, task.head, task.segment + 1} : following;
    pass.attend(task, next, queries, task.segment == first.segment ? total : total + size);
    if (task.segment > first.segment) pass.merge(run, total + size, total);
  }
  pass.finish(run, first.head, total);
}

// One task a segment, for when there are too few runs and heads to keep the threads evenly busy.
void attend_split(const Pass& pass, const Run& run, Index heads, bool writes, Threads& threads) {
  const Index size = pass.partial_size(run), width = pass.queries_size(run), first = pass.segments(run).begin;
  const Index segments = pass.segments(run).end - first, count = heads * segments;
  const Scratch<float> queries(heads * width), partials(count * size);
  for (Index head = 0; head < heads; ++head) pass.prepare_queries(run, head, queries + head * width);
  const auto task = [&](Index i) { return Task{&run, i / segments, first + i % segments}; };
  threads.for_each(count, [&](Index i) {
    if (writes) pass.write(task(i));
    pass.attend(task(i), task(min(i + 1, count - 1)), queries + i / segments * width, partials + i * size);
  });
  threads.for_each(heads, heads * segments * size, [&](Index head) {
    float* total = partials + head * segments * size;
    for (Index i = 1; i < segments; ++i) pass.merge(run, total + i * size, total);
    pass.finish(run, head, total);
  });
}

}  // namespace

void attention(const Attention& call, Threads& threads) {
  const Pass pass(call);
  Index tokens = call.tokens;
  while (tokens > 1 && pass.repeats_previous(tokens - 1)) --tokens;
  const Scratch<Run> runs(tokens);
  const Index count = pass.find_runs(tokens, runs), tasks = count * call.kv_heads;
  const bool split = tasks < 4 * threads.size();
  // The tasks of a lone run read only their own segments, so each can write its tokens itself.
  const bool tasks_write = split && count == 1 && call.writes == call.tokens && call.causal;
  const Index writes = tasks_write ? 0 : call.writes == call.tokens ? tokens : call.writes;
  const Index entries = writes * call.kv_heads, parts = min(entries, 2 * threads.size());
  threads.for_each(parts, entries * call.query_size() * kPage, [&](Index part) {
    for (Index i = entries * part / parts; i < entries * (part + 1) / parts; ++i)
      pass.write(i % writes, i / writes);
  });
  if (split) {
    for (Index i = 0; i < count; ++i) attend_split(pass, runs[i], call.kv_heads, tasks_write, threads);
  } else {
    const auto first = [&](Index i) {
      return Task{runs + i % count, i / count, pass.segments(runs[i % count]).begin};
    };
    threads.for_each(tasks, [&](Index i) { attend_whole(pass, first(i), first(min(i + 1, tasks - 1))); });
  }
  for (Index token = tokens; token < call.tokens; ++token) pass.copy_previous(token);
}

}  // namespace nxgraph::NX_ISA
