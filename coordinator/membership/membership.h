// Decides when an epoch ends and when the next begins, and takes workers
// through each from plan to ready. It takes events and a time, and leaves
// orders to be carried out. For one thread.

#ifndef ANYSHARD_COORDINATOR_MEMBERSHIP_MEMBERSHIP_H_
#define ANYSHARD_COORDINATOR_MEMBERSHIP_MEMBERSHIP_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "anyshard/v1/admin.pb.h"
#include "common/base/clock.h"
#include "coordinator/membership/candidates.h"
#include "coordinator/membership/diagnosis.h"
#include "coordinator/planner/deployment.h"

namespace anyshard::membership {

class Membership {
 public:
  struct Options {
    int workers = 1;  // That the first plan waits for.
    Clock::duration timeout = std::chrono::seconds(5);  // Of a lease.
    // Once an epoch has been ready, a worker that cannot load another one stays
    // a member: the fault is likelier with the files than with the worker.
    bool files_may_change = false;
    bool measure_links = false;
    bool exact_on_gpus = false;  // Whether GPUs must give the same bits.
    // As in placement.h. The last may be empty.
    std::function<absl::StatusOr<planner::Deployment>(
        const planner::WorkerPool&)>
        plan;
    std::function<bool(const planner::Deployment&, const planner::Deployment&)>
        is_worth_moving = planner::IsWorthMoving;
    std::function<std::vector<int>(std::span<const v1::Registration>)>
        threads_to_measure_with;
  };

  struct Order {
    WorkerId worker;
    // A message to send, or the reason to close the worker's connection with.
    std::variant<v1::CoordinatorMessage, absl::Status> action;
  };

  // Why an epoch ended.
  enum class Ending {
    kReplan,   // Replan was called.
    kMove,     // To take a worker in, or to let one go.
    kSilence,  // Of a worker or a link, which no step can have caused.
    kFailure,  // Anything else.
  };

  explicit Membership(Options options)
      : options_(std::move(options)),
        roster_(options_.timeout, options_.exact_on_gpus) {}
  Membership(const Membership&) = delete;
  Membership& operator=(const Membership&) = delete;

  // A worker's first message must be its registration. Step results only count
  // as signs of life here.
  void OnMessage(WorkerId id, const v1::WorkerMessage& message, TimePoint now);
  void OnDisconnect(WorkerId id, TimePoint now);
  // Call several times a second.
  void OnTick(TimePoint now);
  // Ends the epoch, and plans again after a pause.
  void Abort(absl::Status cause, TimePoint now);
  // Ends the epoch, if there is one, and starts another. If that cannot be
  // done, trouble() says why.
  void Replan(TimePoint now);
  // Has every worker, present or future, keep it.
  void SetCatalog(v1::Catalog catalog);
  // An error while the model's files are not those that a plan would name. Then
  // a failed load is not the worker's fault, no worker is taken in, and those
  // that want to leave wind down.
  void SetFilesStatus(absl::Status status) { files_ = std::move(status); }
  // Until it is called with null, no epoch is ended to take a worker in. `why`
  // is a sentence for the spares, and is not copied.
  void PostponeMoves(const char* why) { why_postponed_ = why; }

  // Workers want to leave, and no plan can do without them. Call LetGo once
  // they have finished their work.
  bool winding_down() const { return winding_down_; }
  void LetGo(TimePoint now);

  std::vector<Order> TakeOrders() { return std::exchange(orders_, {}); }

  bool ready() const { return state_ == v1::ClusterStatus::STATE_READY; }
  uint64_t epoch() const { return epoch_; }
  Ending last_ending() const { return last_ending_; }
  // What last went wrong. OK again once an epoch is ready.
  const absl::Status& trouble() const { return trouble_; }
  // An attempt at being ready has come to nothing, and no other is under way.
  bool stranded() const { return attempt_failed_ && !deployment_; }
  // Why the last attempt to plan failed, until one succeeds.
  const absl::Status& why_no_plan() const { return why_no_plan_; }
  // Why it is not ready, naming who is awaited.
  std::string Reason() const;

  // Both are empty between epochs.
  const std::optional<planner::Deployment>& deployment() const {
    return deployment_;
  }
  const std::vector<WorkerId>& ranks() const { return ranks_; }

  // Those that an epoch could get now. Unavailable if there are none.
  absl::StatusOr<planner::WorkerPool> NextWorkers(TimePoint now) const;
  std::string NameOf(WorkerId id) const { return roster_.NameOf(id); }
  const v1::Registration& RegistrationOf(WorkerId id) const {
    return roster_.at(id).registration;
  }

  // Leaves out the model, the scheduler and what only requests tell of
  // recoveries.
  v1::ClusterStatus Describe(TimePoint now) const;

 private:
  struct Proposal {
    planner::Deployment deployment;
    Candidates candidates;
  };

  // Events.
  void Register(WorkerId id, const v1::Registration& registration,
                TimePoint now);
  void Advance(WorkerId id, const v1::WorkerMessage& message, TimePoint now);
  void OnFailure(WorkerId id, const v1::Failure& failure, TimePoint now);
  void OnLeave(WorkerId id, TimePoint now);
  void CheckEpoch(TimePoint now);
  void OnBreakdown(const Breakdown& breakdown, TimePoint now);

  void Remove(WorkerId id, const absl::Status& cause, Ending ending,
              TimePoint now);
  void Forget(WorkerId id, const absl::Status& cause, TimePoint now);
  void Dismiss(WorkerId id, TimePoint now);
  void EndEpoch(absl::Status cause, Ending ending, TimePoint now);

  // Planning, in membership_plans.cc.
  void Reconsider(TimePoint when);
  void AwaitProbations(TimePoint now);
  void PlanIfDue(TimePoint now);
  bool AwaitsFirstWorkers(TimePoint now) const;
  bool AwaitsWitnesses(TimePoint now) const;
  bool AwaitsMeasurements(TimePoint now);
  absl::StatusOr<Proposal> Propose(Reliance reliance, TimePoint now) const;
  absl::StatusOr<Proposal> ProposeAnything(TimePoint now) const;
  bool IsMovePostponed();
  void ConsiderMoving(TimePoint now);
  void ExplainSpares(const Proposal& proposal);
  void BeginEpoch(Proposal proposal, TimePoint now);

  v1::CoordinatorMessage& Tell(WorkerId id);
  void SendToRanks(v1::CoordinatorMessage message);

  const Options options_;
  Roster roster_;
  LinkTable links_{roster_};
  bool watches_outdated_ = false;
  std::optional<v1::Catalog> catalog_;
  absl::Status files_;
  const char* why_postponed_ = nullptr;

  v1::ClusterStatus::State state_ = v1::ClusterStatus::STATE_WAITING;
  uint64_t epoch_ = 0;
  std::optional<planner::Deployment> deployment_;
  std::vector<WorkerId> ranks_;
  std::vector<double> last_paces_;  // As for WorkerPool.
  bool has_been_ready_ = false;
  bool winding_down_ = false;
  Ending last_ending_ = Ending::kReplan;
  absl::Status trouble_;
  absl::Status why_no_plan_;
  bool attempt_failed_ = false;

  std::optional<TimePoint> plan_at_;   // Empty until something changes.
  std::optional<TimePoint> upset_at_;  // The last loss, until the next plan.
  // What ranks report is held back for a moment: a loss may yet explain it.
  std::optional<std::pair<Breakdown, TimePoint>> suspicion_;
  std::optional<TimePoint> last_breakdown_;

  int64_t workers_lost_ = 0;
  std::vector<Order> orders_;
};

}  // namespace anyshard::membership

#endif  // ANYSHARD_COORDINATOR_MEMBERSHIP_MEMBERSHIP_H_
