// Keeps a worker that comes and goes from starving requests. Taking it in ends
// the epoch, and so does losing it, and each time all replays start over.
//
// So once a sequence has been through two losses, no worker is taken in until
// it has caught up, and has then run for several times as long as that took.
// One guard lasts for one epoch.

#ifndef ANYSHARD_COORDINATOR_ENGINE_REPLAY_GUARD_H_
#define ANYSHARD_COORDINATOR_ENGINE_REPLAY_GUARD_H_

#include <algorithm>
#include <chrono>
#include <set>

#include "coordinator/scheduler/sequence.h"

namespace anyshard::engine {

class ReplayGuard {
 public:
  explicit ReplayGuard(TimePoint now) : began_(now), until_(now) {}

  void OnRun(scheduler::SequenceId id, int losses) {
    if (losses >= kLosses) catching_up_.insert(id);
  }
  void OnToken(scheduler::SequenceId id, TimePoint now) {
    if (catching_up_.erase(id) == 0) return;
    until_ = now + std::min<Clock::duration>(kGain * (now - began_), kLongest);
  }
  // The scheduler no longer has it.
  void OnGone(scheduler::SequenceId id) { catching_up_.erase(id); }

  bool ForbidsMove(TimePoint now) const {
    return !catching_up_.empty() || now < until_;
  }

 private:
  static constexpr int kLosses = 2;
  static constexpr int kGain = 4;
  static constexpr std::chrono::minutes kLongest{10};

  const TimePoint began_;
  TimePoint until_;
  std::set<scheduler::SequenceId> catching_up_;
};

}  // namespace anyshard::engine

#endif  // ANYSHARD_COORDINATOR_ENGINE_REPLAY_GUARD_H_
