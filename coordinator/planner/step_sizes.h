// How large steps are, where the user has not said. Pure.

#ifndef ANYSHARD_COORDINATOR_PLANNER_STEP_SIZES_H_
#define ANYSHARD_COORDINATOR_PLANNER_STEP_SIZES_H_

#include <span>
#include <vector>

#include "coordinator/planner/deployment.h"

namespace anyshard::planner {

// GPUs need larger steps than CPUs to be busy. Plans the layout of `small`
// again with the largest steps that leave it three quarters of its context and
// cache. `workers` and `shares` have one entry for each rank.
Attempt GrowSteps(const model::ModelSpec& model, Attempt small,
                  std::span<const v1::Registration> workers,
                  const std::vector<Share>& shares);

}  // namespace anyshard::planner

#endif  // ANYSHARD_COORDINATOR_PLANNER_STEP_SIZES_H_
