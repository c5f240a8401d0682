// Finds the request that keeps killing workers, and spares those beside it.
//
// A sequence gets a strike when an epoch fails while it is at a position that
// it has never got past. Getting past it wipes the record. With two strikes it
// is a suspect, and suspects run one at a time. After a third it runs with
// nothing else at all, and if two such epochs fail too, it is guilty.
// Failures while it is replayed are let pass, until there have been many.

#ifndef ANYSHARD_COORDINATOR_ENGINE_POISON_DETECTOR_H_
#define ANYSHARD_COORDINATOR_ENGINE_POISON_DETECTOR_H_

#include <map>
#include <optional>
#include <span>

#include "coordinator/scheduler/sequence.h"

namespace anyshard::engine {

class PoisonDetector {
 public:
  struct Present {
    scheduler::SequenceId id;
    // As in PausedSequence.
    int computed;
    bool on_new_ground;
  };

  // Takes those that the scheduler had as an epoch failed.
  std::optional<scheduler::SequenceId> Strike(std::span<const Present> present);

  // Takes those that the epoch has room for.
  void OnEpochBegin(std::span<const scheduler::SequenceId> held);

  bool MayRun(scheduler::SequenceId id) const {
    return isolated_ ? id == *isolated_ : !on_trial_ || !IsSuspect(id);
  }
  void OnRun(scheduler::SequenceId id) {
    if (IsSuspect(id)) on_trial_ = id;
  }
  const std::optional<scheduler::SequenceId>& isolated() const {
    return isolated_;
  }
  // It has delivered something, or has ended.
  void Clear(scheduler::SequenceId id);

 private:
  struct Record {
    int strikes = 0;
    int computed = 0;
    int failed_replays = 0;
  };

  int StrikesOf(scheduler::SequenceId id) const;
  bool IsSuspect(scheduler::SequenceId id) const;

  std::map<scheduler::SequenceId, Record> records_;
  std::optional<scheduler::SequenceId> on_trial_;
  std::optional<scheduler::SequenceId> isolated_;
};

}  // namespace anyshard::engine

#endif  // ANYSHARD_COORDINATOR_ENGINE_POISON_DETECTOR_H_
