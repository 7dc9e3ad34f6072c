// The thread pool. Every thread runs the same function, and they meet at barriers.
#pragma once

#include <pthread.h>
#include <stdint.h>

#include <atomic>

namespace stoker {

// Returns once another process has raised `counter` to at least `value`.
void wait_for(const std::atomic<int64_t>& counter, int64_t value);

class ThreadPool {
 public:
  using Function = void (*)(ThreadPool& pool, int thread, const void* context);

  static ThreadPool* start(int size);  // null if the system has no threads to give
  void stop();                   // joins the threads and frees the pool

  // The caller is thread 0. One function at a time.
  void run(Function function, const void* context);

  int size() const { return size_; }

  // Calls `work(task)` once for each task below `count`, and returns when all threads are done.
  // A thread owns a contiguous range, so that it reads memory in order. When that is finished it
  // helps its neighbours, which covers for uneven tasks and for a core that was taken away.
  //
  // A claim waits for the loads under way, which stalls a stream of weights. So tasks that are `Alike`
  // are claimed a third of what is left at a time.
  template <bool Alike, class Work>
  void for_each(int thread, int64_t count, Work work) {
    for (int step = 0; step < size_ && step <= kNeighbours; step++) {
      const int owner = (thread + step) % size_;
      const int64_t begin = count * owner / size_, end = count * (owner + 1) / size_;
      for (int64_t left = step ? 0 : end - begin;;) {
        const int64_t wanted = Alike ? 1 + left / 3 : 1, first = begin + claim(thread, owner, wanted);
        if (first >= end) break;
        for (int64_t task = first; task < first + wanted && task < end; task++) work(task);
        if ((left = end - first - wanted) <= 0) break;
      }
    }
    finish_round(thread);
  }

 private:
  static constexpr int kNeighbours = 3;  // each costs a cache miss, whether it needs help or not

  // Rounds alternate between two counters, so that one can be reset while the other is in use.
  struct alignas(128) Member {
    std::atomic<int64_t> claimed[2];
    alignas(64) int round;
    int index;
    ThreadPool* pool;
    pthread_t handle;
  };

  static void* serve(void* member);
  int64_t claim(int thread, int owner, int64_t count);
  void finish_round(int thread);
  void barrier();
  void work(int thread);

  int size_ = 0;
  Member* members_ = nullptr;
  Function function_ = nullptr;
  const void* context_ = nullptr;
  pthread_mutex_t mutex_ = PTHREAD_MUTEX_INITIALIZER;
  pthread_cond_t wake_ = PTHREAD_COND_INITIALIZER;
  alignas(128) std::atomic<int> arrived_{0};
  alignas(128) std::atomic<unsigned> generation_{0};
  std::atomic<int> sleepers_{0};
};

}  // namespace stoker
