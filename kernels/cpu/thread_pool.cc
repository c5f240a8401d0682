#include "kernels/cpu/thread_pool.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace anyshard::cpu {
namespace {

// Below this much work, a second thread costs more than it saves.
constexpr int64_t kMinParallelCost = 16384;
// A longer wait suggests that the awaited thread is not running.
constexpr std::chrono::microseconds kSpinAlone{50};

#if defined(__x86_64__)
constexpr uint64_t kFlushBits = 0x8040;  // MXCSR: flush results, and inputs.
uint64_t FloatMode() { return _mm_getcsr(); }
void SetFloatMode(uint64_t mode) { _mm_setcsr(mode); }
void Relax() { _mm_pause(); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushBits = 1 << 24;  // FPCR.FZ
uint64_t FloatMode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void SetFloatMode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
void Relax() { asm volatile("yield"); }
#else
constexpr uint64_t kFlushBits = 0;
uint64_t FloatMode() { return 0; }
void SetFloatMode(uint64_t /*mode*/) {}
void Relax() {}
#endif

// The BF16 dot instruction always flushes denormals, so all other code must
// too if it is to give the same bits. They are slow on many CPUs besides.
class FlushDenormals {
 public:
  FlushDenormals() { SetFloatMode(saved_ | kFlushBits); }
  FlushDenormals(const FlushDenormals&) = delete;
  FlushDenormals& operator=(const FlushDenormals&) = delete;
  ~FlushDenormals() { SetFloatMode(saved_); }

 private:
  const uint64_t saved_ = FloatMode();
};

}  // namespace

ThreadPool::ThreadPool(int threads, std::chrono::nanoseconds spin)
    : spin_(spin), shares_(threads) {
  for (int thread = 1; thread < threads; ++thread)
    helpers_.emplace_back(&ThreadPool::Serve, this, thread);
}

ThreadPool::~ThreadPool() {
  stopping_ = true;
  ++round_;
  round_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
}

void ThreadPool::For(int64_t items, int64_t cost, Body body) {
  const FlushDenormals flush;
  if (helpers_.empty() || items < 2 || items * cost < kMinParallelCost) {
    for (int64_t item = 0; item < items; ++item) body(item, 0);
    return;
  }
  for (int thread = 0; thread < threads(); ++thread) {
    shares_[thread].next.store(items * thread / threads(),
                               std::memory_order_relaxed);
    shares_[thread].end = items * (thread + 1) / threads();
  }
  body_ = &body;
  gate_.store(kOpen, std::memory_order_release);
  ++round_;
  round_.notify_all();
  Work(0);
  for (uint32_t left = gate_ -= kOpen; left != 0;)
    left = AwaitChange(gate_, left);
}

void ThreadPool::Serve(int thread) {
  const FlushDenormals flush;
  for (uint32_t round = AwaitChange(round_, 0); !stopping_;
       round = AwaitChange(round_, round)) {
    if (!Enter()) continue;
    Work(thread);
    if (--gate_ == 0) gate_.notify_one();
  }
}

bool ThreadPool::Enter() {
  for (uint32_t gate = gate_; (gate & kOpen) != 0;) {
    if (gate_.compare_exchange_weak(gate, gate + 1)) return true;
  }
  return false;
}

void ThreadPool::Work(int thread) {
  for (int i = 0; i < threads(); ++i) {
    Share& share = shares_[(thread + i) % threads()];
    while (share.next.load(std::memory_order_relaxed) < share.end) {
      const int64_t item = share.next.fetch_add(1, std::memory_order_relaxed);
      if (item < share.end) (*body_)(item, thread);
    }
  }
}

uint32_t ThreadPool::AwaitChange(const std::atomic<uint32_t>& word,
                                 uint32_t old) const {
  constexpr int kSpinsPerClockRead = 32;
  const auto start = std::chrono::steady_clock::now();
  for (auto now = start; now - start < spin_;
       now = std::chrono::steady_clock::now()) {
    if (now - start > kSpinAlone) std::this_thread::yield();
    for (int i = 0; i < kSpinsPerClockRead; ++i) {
      if (const uint32_t value = word; value != old) return value;
      Relax();
    }
  }
  word.wait(old);
  return word;
}

}  // namespace anyshard::cpu
