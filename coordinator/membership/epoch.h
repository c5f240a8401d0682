// Takes the ranks of one epoch after another from plan to ready. Each rank gets
// its plan, checks the model's files and answers with its address. Once all
// have, each is told its peers' addresses, connects and loads its weights.

#ifndef ANYSHARD_COORDINATOR_MEMBERSHIP_EPOCH_H_
#define ANYSHARD_COORDINATOR_MEMBERSHIP_EPOCH_H_

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "coordinator/membership/orders.h"
#include "coordinator/membership/roster.h"
#include "coordinator/planner/deployment.h"

namespace anyshard::membership {

// Why an epoch ended.
enum class Ending {
  kReplan,   // To load other weights.
  kMove,     // To take a worker in, or to let one go.
  kSilence,  // Of a worker or a link, which no step can have caused.
  kFailure,  // Anything else.
};

// It alone gives the members of `roster` their ranks, and takes them away.
class Epoch {
 public:
  Epoch(Roster& roster, std::vector<Order>& orders)
      : roster_(roster), orders_(orders) {}

  // `pool` has the workers that the deployment was planned for.
  void Begin(planner::Deployment deployment, const std::vector<WorkerId>& pool,
             TimePoint now);
  void OnPrepared(WorkerId id, const std::string& address);
  void OnLoaded(WorkerId id, const v1::Loaded& loaded, TimePoint now);
  // The roster no longer has this worker. If it had a rank, End must follow.
  void OnGone(WorkerId id) { std::erase(ranks_, id); }
  // Tells the ranks that are left to abort, and returns them.
  std::vector<WorkerId> End();

  // More spares or fewer change which losses the layout can survive.
  void UpdateSurvival(const v1::LayoutStatus& layout);

  // Of the present epoch, or else the last. Zero before the first.
  uint64_t number() const { return number_; }
  bool active() const { return deployment_.has_value(); }
  bool ready() const { return ready_; }
  // Both are empty between epochs.
  const std::optional<planner::Deployment>& deployment() const {
    return deployment_;
  }
  const std::vector<WorkerId>& ranks() const { return ranks_; }

  // While it starts up: which ranks it waits for, and for what.
  std::string WhyNotReady() const;
  // Its state and layout, and every worker's part in it.
  v1::ClusterStatus Describe() const;

 private:
  void SendToRanks(v1::CoordinatorMessage message);

  Roster& roster_;
  std::vector<Order>& orders_;
  uint64_t number_ = 0;
  std::optional<planner::Deployment> deployment_;
  std::vector<WorkerId> ranks_;
  std::map<WorkerId, std::string> addresses_;
  std::map<WorkerId, v1::Loaded> loaded_;
  bool ready_ = false;
};

}  // namespace anyshard::membership

#endif  // ANYSHARD_COORDINATOR_MEMBERSHIP_EPOCH_H_
