#include "threads.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "spin.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace nxgraph {
namespace {

#if defined(__x86_64__)
constexpr uint64_t kFlushDenormals = 0x8040;
uint64_t float_mode() { return _mm_getcsr(); }
void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
#else
constexpr uint64_t kFlushDenormals = 1 << 24;
uint64_t float_mode() {
  uint64_t mode;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#endif

// Long enough to bridge the host's work between two steps.
constexpr std::chrono::microseconds kSpinTime{500};

// One thread's share of the tasks. Its owner takes from the front and others from the back.
class alignas(128) Share {
 public:
  void assign(Index begin, Index end) { range_.store(begin << 32 | end, std::memory_order_release); }

  // A task, or -1.
  Index take(bool owner) {
    Index range = range_.load(std::memory_order_relaxed);
    while (true) {
      const Index begin = range >> 32, end = range & 0xffffffff;
      if (begin == end) return -1;
      const Index rest = owner ? range + (Index{1} << 32) : range - 1;
      if (range_.compare_exchange_weak(range, rest)) return owner ? begin : end - 1;
    }
  }

 private:
  std::atomic<Index> range_{0};
};

}  // namespace

// The caller waits only for tasks that a worker has taken, so a worker that is asleep or has lost its
// core costs nothing. Teams are never destroyed: their workers may outlive static destructors.
class Team {
 public:
  explicit Team(Index size) : shares_(size) {
    for (Index member = 1; member < size; ++member) std::thread(&Team::serve, this, member).detach();
  }

  Index size() const { return shares_.size(); }
  bool try_reserve() { return !reserved_.exchange(true, std::memory_order_acquire); }
  void release() { reserved_.store(false, std::memory_order_release); }

  void run(Index count, Threads::Function function, const void* context) {
    function_ = function;
    context_ = context;
    unfinished_.store(count, std::memory_order_relaxed);
    for (Index i = 0; i < size(); ++i) shares_[i].assign(count * i / size(), count * (i + 1) / size());
    ++job_;
    if (asleep_) {
      std::lock_guard lock(mutex_);
      asleep_ = false;
      wake_.notify_all();
    }
    work(0);
    while (!spin_for([&] { return unfinished_ == 0; })) continue;
  }

 private:
  void work(Index member) {
    Index finished = 0;
    for (Index i = 0; i < size(); ++i) {
      Share& share = shares_[(member + i) % size()];
      // The job cannot end while this thread holds a task, so `function_` is the one it belongs to.
      for (Index task; (task = share.take(i == 0)) >= 0; ++finished) function_(context_, task);
    }
    if (finished) unfinished_ -= finished;
  }

  void await_job_after(uint64_t seen) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    while (std::chrono::steady_clock::now() < deadline) {
      if (spin_for([&] { return job_ != seen; })) return;
    }
    std::unique_lock lock(mutex_);
    wake_.wait(lock, [&] {
      asleep_ = true;
      return job_ != seen;
    });
  }

  void serve(Index member) {
    set_float_mode(float_mode() | kFlushDenormals);
    while (true) {
      const uint64_t seen = job_;
      work(member);
      await_job_after(seen);
    }
  }

  std::vector<Share> shares_;
  alignas(128) std::atomic<uint64_t> job_{0};
  Threads::Function function_ = nullptr;
  const void* context_ = nullptr;
  alignas(128) std::atomic<Index> unfinished_{0};
  alignas(128) std::atomic<bool> reserved_{false}, asleep_{false};
  std::mutex mutex_;
  std::condition_variable wake_;
};

namespace {

// At most one team a replica: further callers would only crowd the cores, and work alone instead.
Team* reserve_team(Index replicas) {
  const Index size = thread_count / replicas;
  if (size < 2) return nullptr;
  static auto& mutex = *new std::mutex;
  static auto& teams = *new std::vector<Team*>;
  std::lock_guard lock(mutex);
  Index busy = 0;
  for (Team* team : teams) {
    if (team->size() != size) continue;
    if (team->try_reserve()) return team;
    ++busy;
  }
  if (busy >= replicas) return nullptr;
  teams.push_back(new Team(size));
  teams.back()->try_reserve();
  return teams.back();
}

}  // namespace

Threads::Threads(Index replicas) : team_(reserve_team(replicas)), callers_float_mode_(float_mode()) {
  set_float_mode(callers_float_mode_ | kFlushDenormals);
}

Threads::~Threads() {
  set_float_mode(callers_float_mode_);
  if (team_) team_->release();
}

Index Threads::size() const { return team_ ? team_->size() : 1; }

void Threads::run(Index count, Function function, const void* context) {
  if (team_ && count > 1) return team_->run(count, function, context);
  for (Index i = 0; i < count; ++i) function(context, i);
}

}  // namespace nxgraph
