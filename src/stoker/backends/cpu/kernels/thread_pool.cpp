#include "thread_pool.h"

#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <time.h>

#include <initializer_list>
#include <new>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace stoker {
namespace {

// A waiting thread spins through the gap between two kernels, offers its core to others through
// the gap between two steps, and sleeps through anything longer.
constexpr int kSpins = 256;
constexpr int64_t kYieldNanoseconds = 2'000'000;
constexpr long kNapNanoseconds = 100'000;  // between looks, where nobody will wake the thread

int64_t now() {
  timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  return time.tv_sec * 1'000'000'000 + time.tv_nsec;
}

// Results must not depend on the floating-point mode that the calling thread happens to have.
// Ours rounds to nearest and flushes subnormals, which some processors are very slow to handle.
#if defined(__x86_64__)
using FloatMode = unsigned;
constexpr FloatMode kFloatMode = 0x9fc0;
FloatMode swap_float_mode(FloatMode mode) {
  const FloatMode old = _mm_getcsr();
  _mm_setcsr(mode);
  return old;
}
void relax() { _mm_pause(); }
#elif defined(__aarch64__)
using FloatMode = uint64_t;
constexpr FloatMode kFloatMode = 1 << 24;
FloatMode swap_float_mode(FloatMode mode) {
  FloatMode old;
  asm volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(old) : "r"(mode));
  return old;
}
void relax() { asm volatile("yield"); }
#else
using FloatMode = int;
constexpr FloatMode kFloatMode = 0;
FloatMode swap_float_mode(FloatMode mode) { return mode; }
void relax() {}
#endif

template <class Done>
bool soon(Done done) {
  for (int spin = 0; spin < kSpins; spin++, relax())
    if (done()) return true;
  for (const int64_t until = now() + kYieldNanoseconds; now() < until; sched_yield())
    if (done()) return true;
  return false;
}

}  // namespace

void wait_for(const std::atomic<int64_t>& counter, int64_t value) {
  const auto reached = [&] { return counter.load() >= value; };
  if (soon(reached)) return;
  for (const timespec nap{0, kNapNanoseconds}; !reached();) nanosleep(&nap, nullptr);
}

ThreadPool* ThreadPool::start(int size) {
  void* memory = aligned_alloc(alignof(ThreadPool), sizeof(ThreadPool) + size * sizeof(Member));
  if (!memory) return nullptr;
  ThreadPool* pool = new (memory) ThreadPool;
  pool->members_ = reinterpret_cast<Member*>(pool + 1);
  new (pool->members_) Member{};

  // Signals are for Python's threads. The mutex holds ours back until their number is known.
  sigset_t all, old;
  sigfillset(&all);
  // A fault goes to the thread that caused it, and would skip its handler if it were blocked there.
  for (int fault : {SIGBUS, SIGSEGV, SIGILL, SIGFPE}) sigdelset(&all, fault);
  pthread_sigmask(SIG_SETMASK, &all, &old);
  pthread_mutex_lock(&pool->mutex_);
  for (pool->size_ = 1; pool->size_ < size; pool->size_++) {
    Member* member = new (pool->members_ + pool->size_) Member{};
    member->index = pool->size_;
    member->pool = pool;
    if (pthread_create(&member->handle, nullptr, serve, member) != 0) break;
  }
  pthread_mutex_unlock(&pool->mutex_);
  pthread_sigmask(SIG_SETMASK, &old, nullptr);

  if (pool->size_ == size) return pool;
  pool->stop();
  return nullptr;
}

void ThreadPool::stop() {
  function_ = nullptr;
  barrier();
  for (int thread = 1; thread < size_; thread++) pthread_join(members_[thread].handle, nullptr);
  free(this);
}

void ThreadPool::run(Function function, const void* context) {
  function_ = function;
  context_ = context;
  barrier();
  work(0);
}

void* ThreadPool::serve(void* argument) {
  const Member& member = *static_cast<Member*>(argument);
  ThreadPool& pool = *member.pool;
  pthread_mutex_lock(&pool.mutex_);
  pthread_mutex_unlock(&pool.mutex_);
  for (pool.barrier(); pool.function_; pool.barrier()) pool.work(member.index);
  return nullptr;
}

void ThreadPool::work(int thread) {
  const FloatMode old = swap_float_mode(kFloatMode);
  function_(*this, thread, context_);
  swap_float_mode(old);
  barrier();
}

int64_t ThreadPool::claim(int thread, int owner, int64_t count) {
  return members_[owner].claimed[members_[thread].round].fetch_add(count, std::memory_order_relaxed);
}

void ThreadPool::finish_round(int thread) {
  Member& member = members_[thread];
  member.round ^= 1;
  member.claimed[member.round].store(0, std::memory_order_relaxed);
  barrier();
}

void ThreadPool::barrier() {
  const unsigned generation = generation_.load();
  if (arrived_.fetch_add(1) == size_ - 1) {
    arrived_.store(0, std::memory_order_relaxed);
    generation_.fetch_add(1);
    if (sleepers_.load() > 0) {
      pthread_mutex_lock(&mutex_);
      pthread_cond_broadcast(&wake_);
      pthread_mutex_unlock(&mutex_);
    }
    return;
  }
  const auto passed = [&] { return generation_.load() != generation; };
  if (soon(passed)) return;
  pthread_mutex_lock(&mutex_);
  sleepers_.fetch_add(1);
  while (!passed()) pthread_cond_wait(&wake_, &mutex_);
  sleepers_.fetch_sub(1);
  pthread_mutex_unlock(&mutex_);
}

}  // namespace stoker
