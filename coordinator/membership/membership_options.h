#ifndef ANYSHARD_COORDINATOR_MEMBERSHIP_MEMBERSHIP_OPTIONS_H_
#define ANYSHARD_COORDINATOR_MEMBERSHIP_MEMBERSHIP_OPTIONS_H_

#include <functional>
#include <span>
#include <vector>

#include "common/base/clock.h"
#include "coordinator/planner/placement.h"

namespace anyshard::membership {

struct MembershipOptions {
  int workers = 1;  // That the first plan waits for.
  Clock::duration timeout = std::chrono::seconds(5);  // Of a lease.
  // Once an epoch has been ready, a worker that cannot load another one stays
  // a member: the fault is likelier with the files than with the worker.
  bool files_may_change = false;
  bool measure_links = false;
  bool exact_on_gpus = false;  // Whether GPUs must give the same bits.
  // As in placement.h. The last may be empty.
  std::function<absl::StatusOr<planner::Deployment>(const planner::WorkerPool&)>
      plan;
  std::function<bool(const planner::Deployment&, const planner::Deployment&)>
      is_worth_moving = planner::IsWorthMoving;
  std::function<std::vector<int>(std::span<const v1::Registration>)>
      threads_to_measure_with;
};

}  // namespace anyshard::membership

#endif  // ANYSHARD_COORDINATOR_MEMBERSHIP_MEMBERSHIP_OPTIONS_H_
