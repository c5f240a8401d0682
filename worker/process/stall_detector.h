// Tells a thread that is slow from one that is stuck.

#ifndef ANYSHARD_WORKER_PROCESS_STALL_DETECTOR_H_
#define ANYSHARD_WORKER_PROCESS_STALL_DETECTOR_H_

#include <atomic>
#include <chrono>
#include <cstdint>
#include <ctime>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "common/base/clock.h"

namespace anyshard::worker {

struct Stall {
  Clock::duration duration{};
  std::vector<int> waiting_for;  // Ranks. None if the fault is its own.
};

struct StallLimits {
  // Computing for this long without finishing anything is an endless loop.
  Clock::duration busy = std::chrono::minutes(10);
  // An exchange is given the time that its bytes take on so slow a link.
  double least_bytes_per_second = 125e3;
  // A thread that runs out of work counts as busy for that time and this much
  // more. A peer that has long waited for it would otherwise seem to wait for
  // nobody, until its own report catches up.
  Clock::duration echo = std::chrono::seconds(2);
  // If set, the thread only queues work for a device, and whether that computes
  // or waits cannot be seen. Anything then counts as progress for this long, or
  // for as long as a Task says.
  std::optional<Clock::duration> unseen;
};

// One thread says what it does, and another samples how that goes. The thread
// gets somewhere if it finishes an operation or, outside an exchange, if it or
// a thread that it has started uses a CPU or waits for one.
class StallDetector {
 public:
  enum class Awaiting { kNothing, kWork, kCoordinator };

  // While one exists the thread is rightly at rest.
  class Pause {
   public:
    Pause(StallDetector& stall_detector, Awaiting what)
        : stall_detector_(stall_detector) {
      stall_detector_.Set({.awaiting = what});
    }
    Pause(const Pause&) = delete;
    Pause& operator=(const Pause&) = delete;
    ~Pause() { stall_detector_.Set({}); }

   private:
    StallDetector& stall_detector_;
  };

  // While one exists it moves up to `bytes` to or from each of `peers`, which
  // are borrowed.
  class Exchange {
   public:
    Exchange(StallDetector& stall_detector, std::span<const int> peers,
             int64_t bytes)
        : stall_detector_(stall_detector) {
      stall_detector_.Set({.peers = peers, .bytes = bytes * std::ssize(peers)});
    }
    Exchange(const Exchange&) = delete;
    Exchange& operator=(const Exchange&) = delete;
    ~Exchange() { stall_detector_.Set({}); }

   private:
    StallDetector& stall_detector_;
  };

  // While one exists the device has work that takes at most `longest`, if that
  // is known, and that may wait for `peers`, which are borrowed. It matters
  // only if the device cannot be seen.
  class Task {
   public:
    Task(StallDetector& stall_detector, std::optional<Clock::duration> longest,
         std::span<const int> peers)
        : stall_detector_(stall_detector) {
      stall_detector_.SetQueued({longest, peers});
    }
    Task(const Task&) = delete;
    Task& operator=(const Task&) = delete;
    ~Task() { stall_detector_.SetQueued({}); }

   private:
    StallDetector& stall_detector_;
  };

  explicit StallDetector(const StallLimits& limits) : limits_(limits) {}

  // Makes the calling thread the one that is watched. It must outlast all
  // sampling.
  void Attach();

  // Something has been finished. From any thread.
  void Advance() { marks_.fetch_add(1, std::memory_order_relaxed); }

  // Ends a pause for work, whether or not the thread wakes up. From any thread,
  // just before it hands the work over.
  void Offer();

  // For one thread. `elapsed` is how long the process has been able to run
  // since the last sample. None if it has no work.
  std::optional<Stall> Sample(Clock::duration elapsed);

 private:
  struct Activity {
    Awaiting awaiting = Awaiting::kNothing;
    std::span<const int> peers;
    int64_t bytes = 0;
  };

  struct Queued {
    std::optional<Clock::duration> longest;
    std::span<const int> peers;
  };

  void Set(const Activity& activity);
  void SetQueued(const Queued& queued);

  const StallLimits limits_;
  std::atomic<uint64_t> marks_ = 0;
  std::mutex mutex_;
  Activity activity_ = {.awaiting = Awaiting::kWork};
  Queued queued_;
  std::optional<int64_t> last_exchange_bytes_;
  std::optional<clockid_t> cpu_clock_;

  // The sampler's own.
  uint64_t marks_seen_ = 0;
  Clock::duration cpu_seen_{};
  Clock::duration cpu_at_mark_{};
  Clock::duration since_mark_{};
  Clock::duration since_running_{};
};

}  // namespace anyshard::worker

#endif  // ANYSHARD_WORKER_PROCESS_STALL_DETECTOR_H_
