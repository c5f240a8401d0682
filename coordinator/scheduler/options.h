#ifndef ANYSHARD_COORDINATOR_SCHEDULER_OPTIONS_H_
#define ANYSHARD_COORDINATOR_SCHEDULER_OPTIONS_H_

#include <cstdint>
#include <optional>

#include "anyshard/v1/cluster.pb.h"
#include "coordinator/scheduler/snapshot_pool.h"
#include "coordinator/speculation/options.h"

namespace anyshard::scheduler {

struct SchedulerOptions {
  v1::Capacity capacity;  // Each pool has room for the longest sequence.
  int stages = 1;
  int ranks = 1;
  int64_t vocabulary = 0;
  bool prefix_caching = true;
  // A sequence also has state in its slot, which only a snapshot brings back.
  bool recurrent = false;
  SnapshotSpacing spacing;
  std::optional<speculation::Options> speculation;
  bool has_drafter = false;  // See ModelSpec::drafter.

  bool caches_state() const { return recurrent && prefix_caching; }
};

}  // namespace anyshard::scheduler

#endif  // ANYSHARD_COORDINATOR_SCHEDULER_OPTIONS_H_
