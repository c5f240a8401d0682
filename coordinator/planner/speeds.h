// How fast workers and their links are taken to be: as measured, without the
// noise, and with defaults for the rest. Pure.

#ifndef ANYSHARD_COORDINATOR_PLANNER_SPEEDS_H_
#define ANYSHARD_COORDINATOR_PLANNER_SPEEDS_H_

#include <span>
#include <vector>

#include "anyshard/v1/cluster.pb.h"
#include "coordinator/planner/cost_model.h"

namespace anyshard::planner {

inline constexpr LinkSpeed kSharedMemoryLink = {2e-6, 5e9};

// Of one of a worker's threads that has a CPU to itself, or of its GPU.
struct UnitSpeed {
  DeviceSpeed speed;
  double pace = 1;  // One for the fastest, and exactly equal for like workers.
  bool measured = false;
};

// For each of `workers`, whatever their order.
std::vector<UnitSpeed> UnitSpeeds(std::span<const v1::Registration> workers);

bool ShareCpus(const v1::Registration& a, const v1::Registration& b);

// Whether their traffic stays off the network, so that no probe tells its
// speed.
bool AreAdjacent(const v1::Registration& a, const v1::Registration& b);

// `measured` may be empty, in whole or in part.
LinkSpeed LinkBetween(const v1::Registration& a, const v1::Registration& b,
                      const v1::Link& measured);

}  // namespace anyshard::planner

#endif  // ANYSHARD_COORDINATOR_PLANNER_SPEEDS_H_
