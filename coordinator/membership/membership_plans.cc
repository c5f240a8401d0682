// When Membership makes a plan, and for whom.

#include <algorithm>
#include <map>
#include <set>

#include "common/base/status.h"
#include "coordinator/membership/membership.h"

namespace anyshard::membership {
namespace {

// How long a plan waits for what may never come.
constexpr std::chrono::seconds kMaxWitnessWait{1};
constexpr std::chrono::seconds kMaxMeasuringWait{3};
// No request is waiting yet, and a busy machine takes longer.
constexpr std::chrono::seconds kMaxFirstMeasuringWait{15};
constexpr std::chrono::seconds kLinkRetryPause{2};

absl::StatusOr<planner::Deployment> PlanFor(
    Candidates& candidates, const Membership::Options& options,
    const std::vector<double>& last_paces) {
  if (candidates.ids.empty())
    return absl::UnavailableError("no worker is left");
  candidates.pool.last_paces = last_paces;
  return options.plan(candidates.pool);
}

}  // namespace

// Between epochs, a pause that is under way is not cut short.
void Membership::Reconsider(TimePoint when) {
  if (!plan_at_ || (deployment_ && when < *plan_at_)) plan_at_ = when;
}

void Membership::AwaitProbations(TimePoint now) {
  for (const auto& [id, member] : roster_.all()) {
    if (!member.rank && member.steady_at > now) Reconsider(member.steady_at);
  }
}

absl::StatusOr<planner::WorkerPool> Membership::NextWorkers(
    TimePoint now) const {
  Candidates candidates = FindCandidates(roster_, links_, Reliance::kAny, now);
  if (candidates.ids.empty())
    return absl::UnavailableError("the cluster has no workers");
  return std::move(candidates.pool);
}

void Membership::PlanIfDue(TimePoint now) {
  if (!plan_at_ || now < *plan_at_) return;
  if (deployment_) return ConsiderMoving(now);
  if (AwaitsFirstWorkers(now) || AwaitsWitnesses(now) ||
      AwaitsMeasurements(now))
    return;
  plan_at_.reset();
  absl::StatusOr<Proposal> proposal = ProposeAnything(now);
  why_no_plan_ = proposal.status();
  if (!proposal.ok()) {
    attempt_failed_ = true;
    // A loss stays on record as the cause.
    if (trouble_.ok() || !has_been_ready_) trouble_ = why_no_plan_;
    // With nothing to serve meanwhile, trying a link again costs nothing.
    if (links_.Forgive(TimePoint::max())) plan_at_ = now + kLinkRetryPause;
    return;
  }
  BeginEpoch(*std::move(proposal), now);
  AwaitProbations(now);
}

// Workers that hold weights have served another coordinator before. It had a
// plan for those that it had, however many it once waited for.
bool Membership::AwaitsFirstWorkers(TimePoint now) const {
  if (epoch_ > 0 || std::ssize(roster_.all()) >= options_.workers) return false;
  std::map<uint64_t, std::set<int>> ranks_by_plan;
  for (const auto& [id, member] : roster_.all()) {
    const v1::Holding& holding = member.registration.holding();
    if (holding.stages().empty()) continue;
    std::set<int>& ranks = ranks_by_plan[holding.plan_id()];
    ranks.insert(holding.rank());
    if (std::ssize(ranks) == holding.stages().rbegin()->end() ||
        now - member.joined > 2 * options_.timeout)
      return false;
  }
  return true;
}

// Whatever took one worker may have taken others, whose leases last a little
// longer.
bool Membership::AwaitsWitnesses(TimePoint now) const {
  if (!upset_at_ || now - *upset_at_ >= kMaxWitnessWait) return false;
  return std::any_of(
      roster_.all().begin(), roster_.all().end(),
      [&](const auto& entry) { return entry.second.last_heard < *upset_at_; });
}

// Asks for those that are missing. A worker cannot measure while it has a rank.
bool Membership::AwaitsMeasurements(TimePoint now) {
  const Candidates candidates =
      FindCandidates(roster_, links_, Reliance::kResponsive, now);
  std::vector<int> threads(candidates.ids.size());
  if (options_.threads_to_measure_with && !threads.empty())
    threads = options_.threads_to_measure_with(candidates.pool.workers);
  bool awaits = false;
  bool newcomer = false;
  for (size_t i = 0; i < threads.size(); ++i) {
    const WorkerId id = candidates.ids[i];
    newcomer |= now - roster_.at(id).joined < kMaxMeasuringWait;
    if (threads[i] == 0 || roster_.at(id).registration.has_speed()) continue;
    if (!roster_.at(id).measuring_since) {
      if (roster_.at(id).rank) {
        EndEpoch(absl::OkStatus(), Ending::kMove, now);
        return true;
      }
      roster_.at(id).measuring_since = now;
      Tell(id).mutable_measure()->set_threads(threads[i]);
    }
    awaits |= now - *roster_.at(id).measuring_since <
              (epoch_ == 0 ? kMaxFirstMeasuringWait : kMaxMeasuringWait);
  }
  return awaits || (options_.measure_links && newcomer && !links_.IsMeasured());
}

absl::StatusOr<Membership::Proposal> Membership::Propose(Reliance reliance,
                                                         TimePoint now) const {
  Candidates candidates = FindCandidates(roster_, links_, reliance, now);
  ASSIGN_OR_RETURN(planner::Deployment deployment,
                   PlanFor(candidates, options_, last_paces_));
  return Proposal{std::move(deployment), std::move(candidates)};
}

absl::StatusOr<Membership::Proposal> Membership::ProposeAnything(
    TimePoint now) const {
  // There is no reason yet to doubt anyone who is merely late.
  if (epoch_ == 0) return Propose(Reliance::kAny, now);
  absl::StatusOr<Proposal> steady = Propose(Reliance::kSteady, now);
  if (steady.ok()) return steady;
  std::vector<WorkerId> doubted;
  for (const auto& [id, member] : roster_.all()) {
    if (now < member.steady_at) doubted.push_back(id);
  }
  if (doubted.empty()) return steady;
  if (doubted.size() > 1) {
    // If one of them keeps dying, it is the one that has joined last.
    Roster others = roster_;
    others.at(doubted.back()).leaving = true;
    Candidates candidates =
        FindCandidates(others, links_, Reliance::kResponsive, now);
    candidates.left_out[doubted.back()] = "It has just joined.";
    if (auto deployment = PlanFor(candidates, options_, last_paces_);
        deployment.ok())
      return Proposal{*std::move(deployment), std::move(candidates)};
  }
  return Propose(Reliance::kResponsive, now);
}

// If it is, the spares say why.
bool Membership::IsMovePostponed() {
  const char* why =
      files_.ok() ? why_postponed_
                  : "The model's files have changed since they were loaded.";
  if (why == nullptr) return false;
  for (const auto& [id, member] : roster_.all()) roster_.at(id).why_spare = why;
  return true;
}

void Membership::ConsiderMoving(TimePoint now) {
  const bool must = std::any_of(ranks_.begin(), ranks_.end(), [&](WorkerId id) {
    return roster_.at(id).leaving;
  });
  // A load that is cut short for every newcomer might never end.
  if (!must && (!ready() || IsMovePostponed() || AwaitsMeasurements(now)))
    return;
  plan_at_.reset();
  absl::StatusOr<Proposal> proposal =
      must ? ProposeAnything(now) : Propose(Reliance::kSteady, now);
  // The next epoch could not load what the present requests have begun with.
  if (!files_.ok() && ready()) proposal = files_;
  if (proposal.ok() &&
      (must || options_.is_worth_moving(*deployment_, proposal->deployment))) {
    EndEpoch(trouble_, Ending::kMove, now);
    BeginEpoch(*std::move(proposal), now);
  } else if (proposal.ok()) {
    ExplainSpares(*proposal);
  } else if (must) {
    winding_down_ = true;
    why_no_plan_ = proposal.status();
  }
  AwaitProbations(now);
}

void Membership::ExplainSpares(const Proposal& proposal) {
  const std::vector<WorkerId>& ids = proposal.candidates.ids;
  for (const WorkerId id : ids)
    roster_.at(id).why_spare =
        "Taking it in would gain too little for a pause.";
  for (const auto& [index, why] : proposal.deployment.why_spare)
    roster_.at(ids[index]).why_spare = why;
  for (const auto& [id, why] : proposal.candidates.left_out) {
    if (roster_.contains(id)) roster_.at(id).why_spare = why;
  }
  // More spares or fewer change what can be survived.
  if (deployment_) {
    const v1::LayoutStatus& layout = proposal.deployment.layout;
    deployment_->layout.set_survives_host_loss(layout.survives_host_loss());
    deployment_->layout.set_survival(layout.survival());
  }
}

void Membership::BeginEpoch(Proposal proposal, TimePoint now) {
  ExplainSpares(proposal);
  deployment_ = std::move(proposal.deployment);
  last_paces_ = deployment_->paces;
  state_ = v1::ClusterStatus::STATE_LOADING;
  why_no_plan_ = absl::OkStatus();
  upset_at_.reset();
  ++epoch_;
  for (const auto& [id, member] : roster_.all())
    roster_.at(id).registration.clear_holding();
  for (const int index : deployment_->workers) {
    const WorkerId id = proposal.candidates.ids[index];
    const v1::ShardPlan& plan = deployment_->shard_plans[ranks_.size()];
    Member& member = roster_.at(id);
    member.rank = ranks_.size();
    if (!member.first_ranked) member.first_ranked = now;
    ranks_.push_back(id);
    v1::Holding& holding = *member.registration.mutable_holding();
    holding.set_plan_id(plan.id());
    holding.set_rank(*member.rank);
    *holding.mutable_stages() = plan.stages();
    v1::CoordinatorMessage& message = Tell(id);
    message.set_epoch(epoch_);
    *message.mutable_plan() = plan;
  }
}

}  // namespace anyshard::membership
