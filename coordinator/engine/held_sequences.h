// The sequences that have their weights, and that no scheduler has. No call but
// SetContext takes time in proportion to their number. For one thread.

#ifndef ANYSHARD_COORDINATOR_ENGINE_HELD_SEQUENCES_H_
#define ANYSHARD_COORDINATOR_ENGINE_HELD_SEQUENCES_H_

#include <map>
#include <optional>
#include <set>
#include <utility>

#include "coordinator/scheduler/scheduler.h"
#include "coordinator/weights/weights.h"

namespace anyshard::engine {

// A priority and an id. The least is the most urgent.
using Urgency = std::pair<int, scheduler::SequenceId>;

class HeldSequences {
 public:
  struct Held {
    scheduler::PausedSequence sequence;
    weights::AdapterRef adapter;
    TimePoint since;
  };

  const Held& Add(Urgency urgency, Held held);
  scheduler::PausedSequence Take(Urgency urgency);
  // Sorts them anew into those that fit and those that are too long.
  void SetContext(int tokens);

  const std::map<Urgency, Held>& all() const { return all_; }
  // By adapter, which is null for the model itself. No line is empty.
  const std::map<weights::AdapterRef, std::set<Urgency>>& fitting() const {
    return fitting_;
  }
  // One that is too long, and has been held since `time` or earlier.
  std::optional<Urgency> FindTooLongSince(TimePoint time) const;

 private:
  void Sort(Urgency urgency, const Held& held);

  int context_tokens_ = 0;
  std::map<Urgency, Held> all_;
  std::map<weights::AdapterRef, std::set<Urgency>> fitting_;
  std::set<std::pair<TimePoint, Urgency>> too_long_;
};

}  // namespace anyshard::engine

#endif  // ANYSHARD_COORDINATOR_ENGINE_HELD_SEQUENCES_H_
