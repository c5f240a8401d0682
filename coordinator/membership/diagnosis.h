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

// A dead worker's peers may notice before the coordinator does, and the links
// of a split network break at about the same time.
inline constexpr std::chrono::milliseconds kSuspicionTime{500};

struct Breakdown {
  std::vector<std::string> reports;  // The first few.
  std::set<WorkerPair> pairs;
  bool repeated =
      false;  // Another came so shortly before that it is no accident.
};

class BreakdownDetector {
 public:
  // Takes the failure that `reporter`, one of `ranks`, has described. It is
  // held back for a moment: a loss may yet explain it, and the first report
  // need not be the one about the cause.
  void OnFailure(const Roster& roster, std::span<const WorkerId> ranks,
                 WorkerId reporter, const std::string& message, TimePoint now);
  void OnEpochEnd() { suspected_.reset(); }

  // Set if that moment has passed, or if all of `ranks` are alive, and all that
  // have work have waited for each other for longer than `limit`. The epoch
  // must then end.
  std::optional<Breakdown> Check(const Roster& roster,
                                 std::span<const WorkerId> ranks,
                                 Clock::duration limit, TimePoint now);

 private:
  std::optional<Breakdown> suspected_;
  TimePoint suspected_since_;
  std::optional<TimePoint> last_breakdown_;
};

// The first of `ranks` to have got nowhere for longer than `limit`, with no
// peer to blame.
std::optional<WorkerId> FindStuck(const Roster& roster,
                                  std::span<const WorkerId> ranks,
                                  Clock::duration limit);

}  // namespace anyshard::membership

#endif  // ANYSHARD_COORDINATOR_MEMBERSHIP_DIAGNOSIS_H_
