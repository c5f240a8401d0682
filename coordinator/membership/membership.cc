// What workers say and do, and the epochs that end because of it.

#include "coordinator/membership/membership.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "common/model/slicing.h"
#include "common/net/conversions.h"

namespace anyshard::membership {
namespace {

using std::chrono::milliseconds;
using std::chrono::minutes;
using std::chrono::seconds;

// A dead worker's peers may notice before the coordinator does.
constexpr milliseconds kSuspicionTime{500};
// Within these, the workers of one host go, or come, together.
constexpr milliseconds kLeavingTime{100};
constexpr seconds kJoiningTime{1};
constexpr seconds kRetryPause{2};
// Two breakdowns within this time are no accident.
constexpr minutes kBreakdownMemory{1};
// A network file system can hang for minutes, and come back.
constexpr minutes kMaxLoadStall{10};
constexpr seconds kLoadProbation{30};
constexpr int kMaxLoadDoublings = 7;  // About an hour.
// Of the timeout. The rest is for the report to arrive.
constexpr double kProbeShare = 0.8;

}  // namespace

v1::CoordinatorMessage& Membership::Tell(WorkerId id) {
  orders_.push_back({id, v1::CoordinatorMessage()});
  return std::get<v1::CoordinatorMessage>(orders_.back().action);
}

void Membership::SendToRanks(v1::CoordinatorMessage message) {
  message.set_epoch(epoch_);
  for (const WorkerId id : ranks_) Tell(id) = message;
}

void Membership::OnMessage(WorkerId id, const v1::WorkerMessage& message,
                           TimePoint now) {
  if (!roster_.contains(id)) {
    if (message.has_registration()) Register(id, message.registration(), now);
    return;
  }
  Member& member = roster_.at(id);
  if (!roster_.IsResponsive(id, now)) Reconsider(now + kJoiningTime);
  member.last_heard = now;
  const bool in_epoch = member.rank && message.epoch() == epoch_;
  if (message.has_heartbeat()) {
    member.stats = message.heartbeat();
    if (!in_epoch) member.stats.clear_stall();
    v1::Lease& lease = *Tell(id).mutable_lease();
    lease.set_worker(static_cast<uint64_t>(id));
    lease.set_seconds(Seconds(options_.timeout));
  } else if (message.has_contact()) {
    member.contact = message.contact();
    watches_outdated_ = true;
  } else if (message.has_links()) {
    if (links_.OnReport(id, message.links())) Reconsider(now + kJoiningTime);
  } else if (message.has_speed()) {
    *member.registration.mutable_speed() = message.speed();
    Reconsider(deployment_ ? now + kJoiningTime : now);
  } else if (message.has_leave()) {
    OnLeave(id, now);
  } else if (in_epoch) {
    Advance(id, message, now);
  }
}

void Membership::Register(WorkerId id, const v1::Registration& registration,
                          TimePoint now) {
  if (const auto earlier = roster_.FindPredecessor(registration)) {
    Remove(*earlier,
           absl::UnavailableError(absl::StrCat(
               NameOf(*earlier), " lost its connection, and has made another")),
           Ending::kSilence, now);
  }
  if (absl::Status refusal = roster_.Admit(id, registration, now);
      !refusal.ok()) {
    orders_.push_back({id, std::move(refusal)});
    return;
  }
  v1::WorkerMessage heartbeat;
  heartbeat.mutable_heartbeat();
  OnMessage(id, heartbeat, now);
  if (catalog_) *Tell(id).mutable_catalog() = *catalog_;
  roster_.at(id).why_spare = "It has just joined.";
  // After the first plan, others may well be about to join too.
  Reconsider(deployment_  ? now + kJoiningTime
             : epoch_ > 0 ? now + kLeavingTime
                          : now);
  PlanIfDue(now);
}

void Membership::Advance(WorkerId id, const v1::WorkerMessage& message,
                         TimePoint now) {
  Member& member = roster_.at(id);
  const auto all_ranks = [&](auto Member::*field) {
    return std::all_of(ranks_.rbegin(), ranks_.rend(), [&](WorkerId rank) {
      return (roster_.at(rank).*field).has_value();
    });
  };
  if (message.has_prepared() && !member.address) {
    member.address = message.prepared().address();
    if (!all_ranks(&Member::address)) return;
    v1::CoordinatorMessage peers;
    for (const WorkerId rank : ranks_)
      peers.mutable_peers()->add_addresses(*roster_.at(rank).address);
    SendToRanks(std::move(peers));
  } else if (message.has_loaded()) {
    member.loaded = message.loaded();
    if (std::exchange(member.failed_loads, 0) > 1) member.steady_at = now;
    member.stats.clear_stall();
    if (!all_ranks(&Member::loaded)) return;
    state_ = v1::ClusterStatus::STATE_READY;
    has_been_ready_ = true;
    for (const WorkerId rank : ranks_) roster_.at(rank).has_served = true;
    attempt_failed_ = false;
    trouble_ = absl::OkStatus();
  } else if (message.has_failure()) {
    OnFailure(id, message.failure(), now);
  }
}

void Membership::OnFailure(WorkerId id, const v1::Failure& failure,
                           TimePoint now) {
  if (failure.transient()) {
    // The first report need not be the one about the cause.
    if (!suspicion_) suspicion_.emplace(Breakdown(), now + kSuspicionTime);
    return AddFailure(roster_, ranks_, id, failure.message(),
                      suspicion_->first);
  }
  const std::string text =
      absl::StrCat(NameOf(id), " failed: ", failure.message());
  // The step may have been at fault, so the worker is welcome to come back.
  if (ready())
    return Remove(id, absl::UnavailableError(text), Ending::kFailure, now);
  if (!files_.ok()) return Abort(files_, now);
  const absl::Status cause = absl::FailedPreconditionError(text);
  // With one that has served, the fault is likelier with the files or the plan.
  Member& member = roster_.at(id);
  if (!member.has_served && !(options_.files_may_change && has_been_ready_))
    return Remove(id, cause, Ending::kFailure, now);
  if (++member.failed_loads > 1) {
    // Each try to take it in interrupts a cluster that serves without it.
    const int doublings =
        last_ending_ == Ending::kMove
            ? std::min(member.failed_loads - 2, kMaxLoadDoublings)
            : 0;
    member.steady_at = now + kLoadProbation * (1 << doublings);
  }
  Abort(cause, now);
}

void Membership::OnLeave(WorkerId id, TimePoint now) {
  Member& member = roster_.at(id);
  member.leaving = true;
  if (!member.rank) return Dismiss(id, now);
  Reconsider(now + kLeavingTime);
}

void Membership::LetGo(TimePoint now) {
  EndEpoch(absl::UnavailableError("workers have been drained"), Ending::kMove,
           now);
  plan_at_ = now;
}

void Membership::OnDisconnect(WorkerId id, TimePoint now) {
  if (!roster_.contains(id)) return;
  Remove(id,
         absl::UnavailableError(
             absl::StrCat(NameOf(id), " is gone: its connection closed")),
         roster_.at(id).leaving ? Ending::kMove : Ending::kFailure, now);
}

void Membership::OnTick(TimePoint now) {
  for (const WorkerId id : roster_.Expired(now)) {
    if (!roster_.contains(id)) continue;  // Dismissed as the epoch ended.
    Remove(id,
           absl::UnavailableError(
               absl::StrFormat("%s is gone: it has been silent for %g s",
                               NameOf(id), Seconds(options_.timeout))),
           Ending::kSilence, now);
  }
  if (deployment_) CheckEpoch(now);
  if (links_.Forgive(now)) Reconsider(now);
  if (std::exchange(watches_outdated_, false)) {
    for (auto& [id, watch] : links_.NewWatches(options_.measure_links)) {
      watch.set_timeout_seconds(kProbeShare * Seconds(options_.timeout));
      *Tell(id).mutable_watch() = std::move(watch);
    }
  }
  PlanIfDue(now);
}

void Membership::CheckEpoch(TimePoint now) {
  for (const auto& [a, b] : links_.Broken(now)) {
    if (!roster_.at(a).rank || !roster_.at(b).rank) continue;
    EndEpoch(absl::UnavailableError(absl::StrCat(NameOf(a), " and ", NameOf(b),
                                                 " cannot reach each other")),
             Ending::kSilence, now);
    // The other links of a split network break at about the same time.
    plan_at_ = now + kSuspicionTime;
    return;
  }
  const Clock::duration limit = ready() ? options_.timeout : kMaxLoadStall;
  if (const auto stuck = FindStuck(roster_, ranks_, limit)) {
    return Remove(
        *stuck,
        absl::UnavailableError(absl::StrFormat(
            "%s is stuck: its %s has got nowhere for %g s", NameOf(*stuck),
            ready() ? "step" : "load", Seconds(limit))),
        Ending::kFailure, now);
  }
  if (suspicion_) {
    if (now >= suspicion_->second)
      OnBreakdown(Breakdown(suspicion_->first), now);
  } else if (const auto standstill =
                 FindStandstill(roster_, ranks_, limit, now)) {
    OnBreakdown(*standstill, now);
  }
}

// Ranks that fail in a step may name any peer that the fault has reached. Those
// that fail to connect name the right ones, so a first breakdown is only tried
// again.
void Membership::OnBreakdown(const Breakdown& breakdown, TimePoint now) {
  const bool again =
      last_breakdown_ && now - *last_breakdown_ < kBreakdownMemory;
  last_breakdown_ = now;
  const bool connecting = !ready();
  if (connecting || again) {
    for (const WorkerPair& pair : breakdown.pairs) links_.Distrust(pair, now);
  }
  Abort(absl::UnavailableError(absl::StrJoin(breakdown.reports, "; ")), now);
  if (!again || !breakdown.pairs.empty()) plan_at_ = now;
}

void Membership::Abort(absl::Status cause, TimePoint now) {
  EndEpoch(std::move(cause), Ending::kFailure, now);
  plan_at_ = now + kRetryPause;
}

void Membership::Replan(TimePoint now) {
  EndEpoch(absl::OkStatus(), Ending::kReplan, now);
  plan_at_ = now;
  PlanIfDue(now);
}

void Membership::SetCatalog(v1::Catalog catalog) {
  catalog_ = std::move(catalog);
  for (const auto& [id, member] : roster_.all())
    *Tell(id).mutable_catalog() = *catalog_;
}

void Membership::Forget(WorkerId id, const absl::Status& cause, TimePoint now) {
  roster_.Remove(id, now);
  links_.Forget(id);
  watches_outdated_ = true;
  std::erase(ranks_, id);
  orders_.push_back({id, cause});
}

void Membership::Dismiss(WorkerId id, TimePoint now) {
  Tell(id).mutable_dismiss();
  Forget(id, absl::OkStatus(), now);
}

void Membership::Remove(WorkerId id, const absl::Status& cause, Ending ending,
                        TimePoint now) {
  const bool had_rank = roster_.at(id).rank.has_value();
  workers_lost_ += !roster_.at(id).leaving;
  Forget(id, cause, now);
  if (had_rank) {
    EndEpoch(cause, ending, now);
    upset_at_ = now;
    plan_at_ = now + kLeavingTime;
  } else {
    // It may have been why another could not be used.
    Reconsider(now + (deployment_ ? kJoiningTime : kLeavingTime));
  }
}

void Membership::EndEpoch(absl::Status cause, Ending ending, TimePoint now) {
  v1::CoordinatorMessage abort;
  abort.mutable_abort();
  SendToRanks(std::move(abort));
  for (const WorkerId id : std::exchange(ranks_, {})) {
    Member& member = roster_.at(id);
    member.rank.reset();
    member.address.reset();
    member.loaded.reset();
    member.stats.clear_stall();
    if (member.leaving) Dismiss(id, now);
  }
  if (deployment_ && !ready() && !cause.ok()) attempt_failed_ = true;
  deployment_.reset();
  suspicion_.reset();
  winding_down_ = false;
  state_ = v1::ClusterStatus::STATE_WAITING;
  last_ending_ = ending;
  trouble_ = std::move(cause);
}

std::string Membership::Reason() const {
  if (winding_down_)
    return absl::StrCat("workers are draining, and without them ",
                        why_no_plan_.message());
  if (ready()) return "";
  std::vector<std::string> parts;
  if (!trouble_.ok()) parts.emplace_back(trouble_.message());
  if (deployment_) {
    const bool preparing =
        std::any_of(ranks_.begin(), ranks_.end(),
                    [&](WorkerId id) { return !roster_.at(id).address; });
    std::vector<WorkerId> awaited;
    for (const WorkerId id : ranks_) {
      const Member& member = roster_.at(id);
      if (preparing ? !member.address : !member.loaded) awaited.push_back(id);
    }
    parts.push_back(absl::StrCat(
        "waiting for ", roster_.NamesOf(awaited),
        preparing ? " to check the model's files" : " to connect and load"));
  } else if (epoch_ == 0 && std::ssize(roster_.all()) < options_.workers) {
    std::vector<WorkerId> present;
    for (const auto& [id, member] : roster_.all()) present.push_back(id);
    parts.push_back(
        absl::StrFormat("waiting for workers: %d of %d are here%s%s",
                        present.size(), options_.workers,
                        present.empty() ? "" : ": ", roster_.NamesOf(present)));
  } else if (why_no_plan_.ok()) {
    parts.emplace_back("making a plan");
  } else if (why_no_plan_ != trouble_) {
    parts.emplace_back(why_no_plan_.message());
  }
  return absl::StrJoin(parts, "; ");
}

v1::ClusterStatus Membership::Describe(TimePoint now) const {
  v1::ClusterStatus status;
  status.set_state(state_);
  status.set_reason(Reason());
  status.set_epoch(epoch_);
  status.mutable_recovery()->set_workers_lost(workers_lost_);
  status.mutable_recovery()->set_broken_links(
      static_cast<int>(links_.Broken(now).size()));
  if (deployment_) {
    *status.mutable_capacity() = deployment_->capacity;
    *status.mutable_numerics() = deployment_->shard_plans.front().numerics();
    *status.mutable_layout() = deployment_->layout;
  }
  for (const auto& [id, member] : roster_.all()) {
    v1::WorkerStatus& out = *status.add_workers();
    out.set_id(static_cast<uint64_t>(id));
    *out.mutable_registration() = member.registration;
    *out.mutable_stats() = member.stats;
    if (!member.rank) {
      if (deployment_) out.set_why_spare(member.why_spare);
      continue;
    }
    const planner::RankPlan& plan = deployment_->plan.ranks[*member.rank];
    out.set_rank(plan.rank);
    out.set_stage(plan.stage);
    *out.mutable_layers() = net::ToWire(plan.layers);
    out.set_threads(deployment_->shard_plans[plan.rank].threads());
    out.set_weight_bytes(plan.weight_bytes);
    out.set_kv_bytes(plan.kv_bytes_per_token * model::kPageTokens *
                     deployment_->capacity.pages());
    out.set_state_bytes(
        plan.state_bytes_per_seq *
        (deployment_->capacity.slots() + deployment_->capacity.snapshots()));
    if (member.loaded) *out.mutable_transports() = member.loaded->transports();
  }
  return status;
}

}  // namespace anyshard::membership
