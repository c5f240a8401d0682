// Memory for adapters. What a rank needs depends on its shards, which in turn
// depend on the memory that is left. Pure.

#ifndef ANYSHARD_COORDINATOR_PLANNER_ADAPTER_ROOM_H_
#define ANYSHARD_COORDINATOR_PLANNER_ADAPTER_ROOM_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "coordinator/planner/deployment.h"

namespace anyshard::planner {

// MakePlan, with each rank's memory in `request` lowered by what the adapters
// that `options` allow can take there.
absl::StatusOr<Plan> PlanWithAdapters(const model::ModelSpec& model,
                                      const DeploymentOptions& options,
                                      PlanRequest& request);

// What they take of the weights' memory on one rank that holds the whole model.
int64_t AdapterRoomInAll(const model::ModelSpec& model,
                         const DeploymentOptions& options);

// A sentence on how much they take. Empty if no adapter is allowed.
std::string DescribeAdapterRoom(const model::ModelSpec& model,
                                const DeploymentOptions& options,
                                const Plan& plan);

}  // namespace anyshard::planner

#endif  // ANYSHARD_COORDINATOR_PLANNER_ADAPTER_ROOM_H_
