#include "all_reduce.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <map>
#include <memory>
#include <mutex>
#include <utility>
#include <vector>

#include "spin.h"

namespace nxgraph {
namespace {

using Clock = std::chrono::steady_clock;
constexpr std::chrono::minutes kPatience{2};            // only a replica that has failed is this late
constexpr std::chrono::milliseconds kLongestTurn{100};  // past this, the whole process was stopped

struct Rendezvous {
  explicit Rendezvous(Index replicas) : calls(replicas) {}
  std::vector<const AllReduce*> calls;
  std::atomic<Index> arrived{0}, finished{0};
};

// Never destroyed, as a run may outlive static destructors.
auto& mutex = *new std::mutex;
auto& gathering = *new std::map<Index, std::shared_ptr<Rendezvous>>;  // by run

std::shared_ptr<Rendezvous> meet(const AllReduce& call) {
  std::unique_lock lock(mutex);
  auto& open = gathering[call.run];
  if (!open) open = std::make_shared<Rendezvous>(call.replicas);
  const auto rendezvous = open;
  rendezvous->calls[call.rank] = &call;
  if (++rendezvous->arrived == call.replicas) gathering.erase(call.run);
  lock.unlock();

  const auto complete = [&] { return rendezvous->arrived == call.replicas; };
  auto last = Clock::now();
  for (Clock::duration waited{}; waited < kPatience;) {
    if (spin_for(complete)) return rendezvous;
    const auto now = Clock::now();
    waited += std::min<Clock::duration>(now - std::exchange(last, now), kLongestTurn);
  }
  lock.lock();
  if (complete()) return rendezvous;
  gathering.erase(call.run);
  return nullptr;
}

}  // namespace

// Each replica sums a part, in the order of ranks, and hands it to all.
bool all_reduce(const AllReduce& call) {
  const auto rendezvous = meet(call);
  if (!rendezvous) return false;
  const Index begin = call.count * call.rank / call.replicas,
              end = call.count * (call.rank + 1) / call.replicas;
  std::copy(rendezvous->calls[0]->x + begin, rendezvous->calls[0]->x + end, call.out + begin);
  for (Index rank = 1; rank < call.replicas; ++rank) {
    const float* x = rendezvous->calls[rank]->x;
    for (Index i = begin; i < end; ++i) call.out[i] += x[i];
  }
  for (const AllReduce* other : rendezvous->calls) {
    if (other != &call) std::copy(call.out + begin, call.out + end, other->out + begin);
  }
  ++rendezvous->finished;
  while (!spin_for([&] { return rendezvous->finished == call.replicas; })) continue;
  return true;
}

}  // namespace nxgraph
