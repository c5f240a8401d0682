// Works out from what the ranks of an epoch report whether its data plane has
// broken, and between whom.

#ifndef ANYSHARD_COORDINATOR_MEMBERSHIP_DIAGNOSIS_H_
#define ANYSHARD_COORDINATOR_MEMBERSHIP_DIAGNOSIS_H_

#include <optional>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "coordinator/membership/roster.h"

namespace anyshard::membership {

struct Breakdown {
  std::vector<std::string> reports;  // The first few.
  std::set<WorkerPair> pairs;
};

// Adds the failure that `reporter`, one of `ranks`, has described.
void AddFailure(const Roster& roster, std::span<const WorkerId> ranks,
                WorkerId reporter, const std::string& message,
                Breakdown& breakdown);

// Set if all of `ranks` are alive, and all that have work have waited for each
// other for longer than `limit`.
std::optional<Breakdown> FindStandstill(const Roster& roster,
                                        std::span<const WorkerId> ranks,
                                        Clock::duration limit, TimePoint now);

// The first of `ranks` to have got nowhere for longer than `limit`, with no
// peer to blame.
std::optional<WorkerId> FindStuck(const Roster& roster,
                                  std::span<const WorkerId> ranks,
                                  Clock::duration limit);

}  // namespace anyshard::membership

#endif  // ANYSHARD_COORDINATOR_MEMBERSHIP_DIAGNOSIS_H_
