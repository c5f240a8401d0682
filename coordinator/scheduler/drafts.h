#ifndef ANYSHARD_COORDINATOR_SCHEDULER_DRAFTS_H_
#define ANYSHARD_COORDINATOR_SCHEDULER_DRAFTS_H_

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "coordinator/scheduler/snapshot_pool.h"
#include "coordinator/speculation/drafter.h"
#include "coordinator/speculation/relay.h"

namespace anyshard::scheduler {

// One sequence's drafters, and its guesses that are in flight.
struct Drafts {
  // A chunk with guesses.
  struct InFlight {
    int begin;  // The position of the first.
    std::optional<SnapshotId> checkpoint;
  };

  // Of all drafters' guesses, those that promise the most tokens.
  speculation::Draft Best(std::span<const int32_t> tokens, int most);

  std::unique_ptr<speculation::Drafter> own;
  // A grammar forces bytes, which the model may divide into other tokens.
  speculation::Relay forced{0.85};
  speculation::Relay proposed{0.7};

  std::vector<int32_t> guessed;  // The tokens after those that are known.
  std::deque<InFlight> chunks;
  int proposals_in_flight = 0;
};

}  // namespace anyshard::scheduler

#endif  // ANYSHARD_COORDINATOR_SCHEDULER_DRAFTS_H_
