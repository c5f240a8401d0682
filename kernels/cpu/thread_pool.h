#ifndef ANYSHARD_KERNELS_CPU_THREAD_POOL_H_
#define ANYSHARD_KERNELS_CPU_THREAD_POOL_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <thread>
#include <vector>

#include "absl/functional/function_ref.h"

namespace anyshard::cpu {

// Runs loops on the calling thread and `threads - 1` others, with denormals
// flushed to zero. One thread at a time may call it.
class ThreadPool {
 public:
  using Body = absl::FunctionRef<void(int64_t item, int thread)>;

  // A waiting thread spins for `spin`, and then sleeps. While it spins, it
  // offers its core to any thread that has none.
  ThreadPool(int threads, std::chrono::nanoseconds spin);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return static_cast<int>(shares_.size()); }

  // Calls `body` for each item and returns when all are done. Each thread takes
  // a run of consecutive items, then helps the others. `cost` is the work of an
  // item, roughly in elements touched: a small loop stays on this thread.
  void For(int64_t items, int64_t cost, Body body);

 private:
  struct alignas(64) Share {
    std::atomic<int64_t> next = 0;
    int64_t end = 0;
  };

  static constexpr uint32_t kOpen = 1U << 31;

  void Serve(int thread);
  bool Enter();
  void Work(int thread);
  // Returns the first other value that `word` takes.
  uint32_t AwaitChange(const std::atomic<uint32_t>& word, uint32_t old) const;

  const std::chrono::nanoseconds spin_;
  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  alignas(64) std::atomic<uint32_t> round_ = 0;
  // kOpen, plus the number of helpers that have entered the round. The caller
  // waits for these alone, and not for one that has lost its core meanwhile.
  std::atomic<uint32_t> gate_ = 0;
  std::atomic<bool> stopping_ = false;
  const Body* body_ = nullptr;
};

}  // namespace anyshard::cpu

#endif  // ANYSHARD_KERNELS_CPU_THREAD_POOL_H_
