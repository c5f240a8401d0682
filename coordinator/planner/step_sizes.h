// How large steps are, where the user has not said. Pure.

#ifndef ANYSHARD_COORDINATOR_PLANNER_STEP_SIZES_H_
#define ANYSHARD_COORDINATOR_PLANNER_STEP_SIZES_H_

#include <span>

#include "coordinator/planner/deployment.h"

namespace anyshard::planner {

// GPUs need larger steps than CPUs to be busy. Returns `options` with the
// largest that take at most a quarter of the memory that the model leaves.
DeploymentOptions SizeSteps(const model::ModelSpec& model,
                            DeploymentOptions options,
                            std::span<const v1::Registration> workers);

}  // namespace anyshard::planner

#endif  // ANYSHARD_COORDINATOR_PLANNER_STEP_SIZES_H_
