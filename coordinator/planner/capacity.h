// How a rank's memory beyond its weights is spent.

#ifndef ANYSHARD_COORDINATOR_PLANNER_CAPACITY_H_
#define ANYSHARD_COORDINATOR_PLANNER_CAPACITY_H_

#include "absl/status/statusor.h"
#include "coordinator/planner/deployment.h"

namespace anyshard::planner {

// Whether sequences have recurrent state on any rank.
bool HasState(const Plan& plan);

// Divides what `plan` leaves free between the KV cache and recurrent state.
absl::StatusOr<v1::Capacity> SizeCapacity(const model::ModelSpec& model,
                                          const DeploymentOptions& options,
                                          const Plan& plan);

}  // namespace anyshard::planner

#endif  // ANYSHARD_COORDINATOR_PLANNER_CAPACITY_H_
