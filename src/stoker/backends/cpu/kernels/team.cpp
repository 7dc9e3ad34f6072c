#include "team.h"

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

Team* Team::start(int size) {
  void* memory = aligned_alloc(alignof(Team), sizeof(Team) + size * sizeof(Member));
  if (!memory) return nullptr;
  Team* team = new (memory) Team;
  team->members_ = reinterpret_cast<Member*>(team + 1);
  new (team->members_) Member{};

  // Signals are for Python's threads. The mutex holds ours back until their number is known.
  sigset_t all, old;
  sigfillset(&all);
  // A fault goes to the thread that caused it, and would skip its handler if it were blocked there.
  for (int fault : {SIGBUS, SIGSEGV, SIGILL, SIGFPE}) sigdelset(&all, fault);
  pthread_sigmask(SIG_SETMASK, &all, &old);
  pthread_mutex_lock(&team->mutex_);
  for (team->size_ = 1; team->size_ < size; team->size_++) {
    Member* member = new (team->members_ + team->size_) Member{};
    member->index = team->size_;
    member->team = team;
    if (pthread_create(&member->handle, nullptr, serve, member) != 0) break;
  }
  pthread_mutex_unlock(&team->mutex_);
  pthread_sigmask(SIG_SETMASK, &old, nullptr);

  if (team->size_ == size) return team;
  team->stop();
  return nullptr;
}

void Team::stop() {
  job_ = nullptr;
  barrier();
  for (int thread = 1; thread < size_; thread++) pthread_join(members_[thread].handle, nullptr);
  free(this);
}

void Team::run(Job job, const void* context) {
  job_ = job;
  context_ = context;
  barrier();
  work(0);
}

void* Team::serve(void* argument) {
  const Member& member = *static_cast<Member*>(argument);
  Team& team = *member.team;
  pthread_mutex_lock(&team.mutex_);
  pthread_mutex_unlock(&team.mutex_);
  for (team.barrier(); team.job_; team.barrier()) team.work(member.index);
  return nullptr;
}

void Team::work(int thread) {
  const FloatMode old = swap_float_mode(kFloatMode);
  job_(*this, thread, context_);
  swap_float_mode(old);
  barrier();
}

int64_t Team::claim(int thread, int owner) {
  return members_[owner].claimed[members_[thread].round].fetch_add(1, std::memory_order_relaxed);
}

void Team::finish_round(int thread) {
  Member& member = members_[thread];
  member.round ^= 1;
  member.claimed[member.round].store(0, std::memory_order_relaxed);
  barrier();
}

void Team::barrier() {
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
