// Picks the workers that a plan may use.

#ifndef ANYSHARD_COORDINATOR_MEMBERSHIP_CANDIDATES_H_
#define ANYSHARD_COORDINATOR_MEMBERSHIP_CANDIDATES_H_

#include <map>
#include <string>
#include <vector>

#include "coordinator/membership/link_table.h"
#include "coordinator/membership/roster.h"
#include "coordinator/planner/placement.h"

namespace anyshard::membership {

struct Candidates {
  std::vector<WorkerId> ids;
  planner::WorkerPool pool;  // The same workers. Refers to the link table.
  std::map<WorkerId, std::string> left_out;  // With the reason.
};

enum class Reliance { kSteady, kResponsive, kAny };

// All that are reliable enough and not leaving, less the fewest without which
// the others can all reach each other. There may be none.
Candidates FindCandidates(const Roster& roster, const LinkTable& links,
                          Reliance reliance, TimePoint now);

}  // namespace anyshard::membership

#endif  // ANYSHARD_COORDINATOR_MEMBERSHIP_CANDIDATES_H_
