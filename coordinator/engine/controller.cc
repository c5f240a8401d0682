#include "coordinator/engine/controller.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/base/status.h"

namespace anyshard::engine {
namespace {

bool IsRecurrent(const model::ModelSpec& model) {
  return std::any_of(
      model.blocks.begin(), model.blocks.end(),
      [](const model::BlockSpec& block) { return block.owned_state > 0; });
}

absl::Status Aborted() {
  return absl::AbortedError(
      "the request was aborted for an update of its weights");
}

absl::Status NotFinite(const scheduler::Versions& versions) {
  return absl::InternalError(absl::StrCat(
      "the logits are NaN or infinite, so version ", versions.model,
      " of the weights",
      versions.adapter.empty()
          ? ""
          : absl::StrCat(" or ", versions.adapter, " of the adapter"),
      " is damaged, or its activations overflow on this input. A model whose "
      "keys or values exceed F16's range needs --dtype float32"));
}

}  // namespace

Controller::Controller(Options options, weights::ModelRef model,
                       const std::vector<weights::AdapterRef>& adapters)
    : options_(std::move(options)),
      switch_(std::move(model), options_.recovery_timeout),
      membership_([this] {
        membership::Membership::Options own = options_.membership;
        own.plan = [this](const planner::WorkerPool& pool) {
          return switch_.loads_candidate()
                     ? options_.plan(*switch_.candidate(), pool)
                     : PlanServing(pool);
        };
        return own;
      }()),
      registry_(adapters),
      origin_(weights::OriginOf(*switch_.serving(), *registry_.all())) {
  for (const weights::AdapterRef& adapter : adapters)
    preloads_.push_back(adapter->name);
}

bool Controller::ShouldRestore(const v1::Catalog& catalog) const {
  return membership_.epoch() == 0 && !switch_change_ &&
         catalog.origin() == origin_ && catalog.changes() > changes_;
}

void Controller::Adopt(const weights::Inventory& inventory, uint64_t changes) {
  switch_ = ModelSwitch(inventory.model, options_.recovery_timeout);
  missing_ = inventory.missing;
  model_files_ = absl::OkStatus();
  registry_ = weights::AdapterRegistry(inventory.adapters);
  preloads_.clear();
  for (const weights::AdapterRef& adapter : inventory.adapters)
    preloads_.push_back(adapter->name);
  changes_ = changes;
  catalog_outdated_ = true;
}

absl::StatusOr<planner::Deployment> Controller::PlanServing(
    const planner::WorkerPool& pool) const {
  RETURN_IF_ERROR(missing_);
  return options_.plan(*model(), pool);
}

void Controller::OnFiles(weights::ChangedFiles changed) {
  changed_adapters_ = std::move(changed.adapter_digests);
  if (changed.model != model()) return;
  model_files_ =
      changed.model_file.empty()
          ? absl::OkStatus()
          : absl::FailedPreconditionError(absl::StrFormat(
                "version %s cannot be loaded again, since %s has changed: put "
                "it back, or update the weights",
                model()->version, changed.model_file));
}

void Controller::PublishCatalog() {
  // What the workers remember is the only record of those weights.
  if (!missing_.ok()) return;
  v1::Catalog catalog = weights::CatalogOf(*model(), *adapters());
  catalog.set_origin(origin_);
  catalog.set_changes(changes_);
  promise_.set_basis(BasisOfLimits());
  *catalog.mutable_limits() = promise_;
  membership_.SetCatalog(std::move(catalog));
}

void Controller::Apply(weights::ChangeId id, const weights::Change& change,
                       TimePoint now) {
  const absl::Status refusal =
      stopped_ || draining_
          ? WhyNotReady()
          : std::visit([&](const auto& kind) { return Begin(id, kind, now); },
                       change);
  if (!refusal.ok()) output_.outcomes.emplace_back(id, refusal);
}

absl::Status Controller::Begin(weights::ChangeId id,
                               const weights::SwitchModel& change,
                               TimePoint now) {
  if (switch_change_) {
    return absl::FailedPreconditionError(
        absl::StrCat("the update to version ", switch_.candidate()->version,
                     " is under way: wait for its end"));
  }
  ASSIGN_OR_RETURN(const planner::WorkerPool workers,
                   membership_.NextWorkers(now));
  const absl::StatusOr<planner::Deployment> before = PlanServing(workers);
  const absl::StatusOr<planner::Deployment> after =
      options_.plan(*change.model, workers);
  if (!after.ok()) {
    // Unless the workers are too few for the present weights as well.
    return absl::Status(absl::IsResourceExhausted(before.status())
                            ? absl::StatusCode::kUnavailable
                            : absl::StatusCode::kInvalidArgument,
                        after.status().message());
  }
  switch_alters_context_ =
      change.model->spec.max_positions < promise_.context_tokens() ||
      (before.ok() &&
       before->capacity.context_tokens() != after->capacity.context_tokens());
  switch_.Begin(change.model);
  switch_change_ = id;
  if (change.abort_running) FailStarted(Aborted());
  return absl::OkStatus();
}

absl::Status Controller::Begin(weights::ChangeId id,
                               const weights::PutAdapter& change,
                               TimePoint /*now*/) {
  RETURN_IF_ERROR(capacity().status());
  RETURN_IF_ERROR(registry_.Begin(id, change));
  if (change.abort_running) FailStarted(Aborted(), change.adapter->name);
  return absl::OkStatus();
}

absl::Status Controller::Begin(weights::ChangeId id,
                               const weights::DropAdapter& change,
                               TimePoint /*now*/) {
  RETURN_IF_ERROR(registry_.Drop(change.name));
  FailLine(change.name, weights::NoSuchAdapter(change.name));
  catalog_outdated_ = true;
  output_.outcomes.emplace_back(id, absl::OkStatus());
  return absl::OkStatus();
}

void Controller::OnMessage(membership::WorkerId worker,
                           v1::WorkerMessage message, TimePoint now) {
  // The restart of a coordinator does not make up for a loss before it.
  if (const v1::Catalog::Limits& before =
          message.registration().catalog().limits();
      membership_.epoch() == 0 && before.context_tokens() > 0 &&
      before.basis() == BasisOfLimits())
    RaisePromise(before.context_tokens(), before.slots());
  membership_.OnMessage(worker, message, now);
  if (const v1::Catalog& catalog = message.registration().catalog();
      catalog.origin() == origin_ && catalog.changes() > changes_ &&
      !ShouldRestore(catalog)) {
    output_.warnings.push_back(absl::StrFormat(
        "before the restart the weights were version %.256s, with %d adapters, "
        "but the first worker that knew it came too late: version %s serves",
        catalog.model().version(), catalog.adapters_size(), model()->version));
    // Or the next coordinator would go back to those.
    changes_ = catalog.changes();
    catalog_outdated_ = true;
  }
  if (!epoch_ || !membership_.ready() || message.epoch() != epoch_->number ||
      std::ranges::count(membership_.ranks(), worker) == 0)
    return;
  absl::Status fault;
  if (message.has_result())
    fault = OnResult(std::move(*message.mutable_result()), now);
  if (message.has_adapter_loaded())
    fault = OnAdapterLoaded(worker, message.adapter_loaded());
  if (!fault.ok()) membership_.Abort(fault, now);
}

absl::Status Controller::OnResult(v1::StepResult result, TimePoint now) {
  ASSIGN_OR_RETURN(std::vector<scheduler::SequenceUpdate> updates,
                   epoch_->scheduler.OnResult(std::move(result)));
  std::vector<scheduler::SequenceId> ids;
  for (scheduler::SequenceUpdate& update : updates) {
    const scheduler::SequenceId id = ids.emplace_back(update.id);
    if (!sequences_.contains(id)) continue;  // An earlier step has failed it.
    if (update.not_finite) {
      Fail(id, NotFinite(*sequences_.at(id).versions));
      continue;
    }
    update.versions = sequences_.at(id).versions;
    poison_detector_.Clear(id);
    if (update.token) epoch_->replays.OnToken(id, now);
    if (update.finish != v1::FINISH_REASON_UNSPECIFIED) Forget(id);
    output_.updates.emplace_back(id, std::move(update));
  }
  // Only now: one result can retire several steps of a sequence.
  for (const scheduler::SequenceId id : ids) {
    if (sequences_.contains(id) && !IsHeld(id) &&
        epoch_->scheduler.HasOutgrownContext(id))
      Hold(id, now);
  }
  return absl::OkStatus();
}

absl::Status Controller::OnAdapterLoaded(membership::WorkerId worker,
                                         const v1::AdapterLoaded& answer) {
  ASSIGN_OR_RETURN(
      const std::optional<AdapterSlots::Outcome> outcome,
      epoch_->adapter_slots.OnLoaded(
          answer.slot(), answer.error().empty()
                             ? ""
                             : absl::StrCat(membership_.NameOf(worker), ": ",
                                            answer.error())));
  if (!outcome) return absl::OkStatus();
  const weights::AdapterRef& adapter = outcome->adapter;
  absl::Status status;
  if (!outcome->error.empty()) {
    status = absl::FailedPreconditionError(
        absl::StrCat("the adapter ", adapter->name, " could not be loaded by ",
                     outcome->error));
  }
  ++(status.ok() ? adapter_loads_ : adapter_load_failures_);
  if (const auto change = registry_.Finish(adapter, status.ok())) {
    output_.outcomes.emplace_back(*change, status);
    catalog_outdated_ |= status.ok();
  } else if (!status.ok()) {
    output_.warnings.emplace_back(status.message());
    // Unless they are waiting for another version by now.
    if (registry_.Find(adapter->name) == adapter &&
        !registry_.arrivals().contains(adapter->name))
      FailLine(adapter->name, status);
    for (auto next = held_.all().begin(); next != held_.all().end();) {
      const scheduler::SequenceId id = next++->first.second;
      if (sequences_.at(id).weights == adapter) Fail(id, status);
    }
  }
  return absl::OkStatus();
}

void Controller::AdvanceSwitch(TimePoint now) {
  const bool drained =
      held_.all().empty() && (!epoch_ || epoch_->scheduler.idle());
  const auto serving_fits = [&] {
    const absl::StatusOr<planner::WorkerPool> workers =
        membership_.NextWorkers(now);
    return workers.ok() && model_files_.ok() && PlanServing(*workers).ok();
  };
  const std::optional<absl::Status> outcome =
      stopped_ ? WhyNotReady()
               : switch_.Advance(membership_, drained, serving_fits, now);
  if (!outcome) return;
  switch_outcomes_.emplace_back(*std::exchange(switch_change_, std::nullopt),
                                *outcome);
  if (!outcome->ok()) return;
  missing_ = model_files_ = absl::OkStatus();
  catalog_outdated_ = true;
}

Controller::Output Controller::Settle(TimePoint now) {
  FollowMembership(now);
  if (epoch_) FailTooLong(now);
  if (membership_.winding_down() && epoch_ && epoch_->scheduler.idle() &&
      NextToReplay().empty()) {
    membership_.LetGo(now);
    FollowMembership(now);
  }
  GiveUpIfWeightsAreLost();
  if (switch_change_) {
    AdvanceSwitch(now);
    FollowMembership(now);
  }
  if (!epoch_ || !epoch_->adapter_slots.IsPreloading()) {
    for (auto& outcome : std::exchange(switch_outcomes_, {}))
      output_.outcomes.push_back(std::move(outcome));
  }
  if (!epoch_) GiveUpIfOverdue(now);
  if (catalog_outdated_) ++changes_;
  if (catalog_outdated_ || limits_outdated_) PublishCatalog();
  catalog_outdated_ = limits_outdated_ = false;
  output_.orders = membership_.TakeOrders();
  if (epoch_) {
    Admit(now);
    for (v1::CoordinatorMessage& message : epoch_->adapter_slots.TakeOrders()) {
      message.set_epoch(epoch_->number);
      for (const membership::WorkerId rank : membership_.ranks())
        output_.orders.push_back({rank, message});
    }
  }
  membership_.SetFilesStatus(switch_.loads_candidate() ? absl::OkStatus()
                                                       : model_files_);
  membership_.PostponeMoves(WhyNoMove(now));
  return std::exchange(output_, {});
}

// Null if there is no objection.
const char* Controller::WhyNoMove(TimePoint now) const {
  if (!epoch_) return nullptr;
  if (!epoch_->scheduler.idle() && epoch_->replays.ForbidsMove(now))
    return "Requests that have been through several losses go first.";
  if (changed_adapters_.empty()) return nullptr;
  for (const weights::AdapterRef& adapter : epoch_->adapter_slots.Held()) {
    if (changed_adapters_.contains(adapter->digest))
      return "An adapter's files have changed since they were loaded.";
  }
  return nullptr;
}

absl::Status Controller::WhyNotReady() const {
  return absl::UnavailableError(stopped_ || draining_
                                    ? "the coordinator is stopping"
                                    : membership_.Reason());
}

absl::StatusOr<v1::Capacity> Controller::capacity() const {
  if (!limits_ || draining_) return WhyNotReady();
  return *limits_;
}

// A pause that nothing has gone wrong in is only a slow reply.
absl::Status Controller::health() const {
  return limits_ && !draining_ && !membership_.winding_down() &&
                 membership_.trouble().ok()
             ? absl::OkStatus()
             : WhyNotReady();
}

void Controller::FollowMembership(TimePoint now) {
  const bool ready = membership_.ready() && !stopped_;
  if (epoch_ && !ready) EndEpoch(now);
  if (!epoch_ && ready) {
    pauses_.End(now);
    BeginEpoch(now);
  }
}

uint64_t Controller::BasisOfLimits() const {
  return weights::BasisOf(model()->source, options_.flags);
}

bool Controller::RaisePromise(int context_tokens, int slots) {
  if (context_tokens <= promise_.context_tokens() && slots <= promise_.slots())
    return false;
  promise_.set_context_tokens(
      std::max(context_tokens, promise_.context_tokens()));
  promise_.set_slots(std::max(slots, promise_.slots()));
  return true;
}

void Controller::SetLimits(const planner::Deployment& deployment) {
  if (switch_.loads_candidate() && switch_alters_context_) promise_.Clear();
  limits_outdated_ |= RaisePromise(deployment.capacity.context_tokens(),
                                   deployment.capacity.slots());
  limits_ = deployment.capacity;
  limits_->set_context_tokens(promise_.context_tokens());
  limits_->set_slots(promise_.slots());
}

void Controller::BeginEpoch(TimePoint now) {
  const planner::Deployment& deployment = *membership_.deployment();
  const model::ModelSpec& spec = switch_.planned()->spec;
  epoch_.emplace(membership_.epoch(),
                 scheduler::SchedulerOptions{
                     .capacity = deployment.capacity,
                     .stages = static_cast<int>(deployment.plan.stages.size()),
                     .ranks = static_cast<int>(deployment.plan.ranks.size()),
                     .vocabulary = spec.vocabulary,
                     .prefix_caching = options_.prefix_caching,
                     .recurrent = IsRecurrent(spec)},
                 now);
  epoch_->fingerprint = weights::FingerprintOf(
      deployment.shard_plans.front(),
      membership_.RegistrationOf(membership_.ranks().front()),
      options_.settings);
  SetLimits(deployment);
  held_.SetContext(epoch_->context_tokens);
  // What is to be replayed comes first.
  std::set<weights::AdapterRef> loading;
  const auto preload = [&](const weights::AdapterRef& adapter) {
    if (adapter != nullptr && loading.insert(adapter).second)
      epoch_->adapter_slots.Preload(adapter);
  };
  std::vector<scheduler::SequenceId> fitting;
  for (const auto& [urgency, held] : held_.all()) {
    if (held.sequence.tokens() > epoch_->context_tokens) continue;
    fitting.push_back(urgency.second);
    preload(held.adapter);
  }
  poison_detector_.OnEpochBegin(fitting);
  for (const std::string& name : std::exchange(preloads_, {}))
    preload(registry_.Find(name));
}

void Controller::EndEpoch(TimePoint now) {
  const membership::Membership::Ending ending = membership_.last_ending();
  pauses_.Begin(ending, now);
  std::vector<PoisonDetector::Present> present;
  const bool lost = ending == membership::Membership::Ending::kFailure ||
                    ending == membership::Membership::Ending::kSilence;
  for (auto& [id, sequence] : sequences_) {
    if (sequence.versions == nullptr || IsHeld(id)) continue;
    const scheduler::PausedSequence& paused = Hold(id, now);
    if (lost && paused.started) ++sequence.losses;
    present.push_back({id, paused.computed, paused.on_new_ground});
  }
  if (ending == membership::Membership::Ending::kFailure && !stopped_) {
    if (const std::optional<scheduler::SequenceId> guilty =
            poison_detector_.Strike(present)) {
      ++poison_requests_;
      const absl::Status why = absl::InternalError(
          absl::StrCat("a request is given up, since workers keep failing at "
                       "the same position "
                       "in it. The last time, ",
                       membership_.trouble().message()));
      output_.warnings.emplace_back(why.message());
      Fail(*guilty, why);
    }
  }
  for (const weights::AdapterRef& adapter : epoch_->adapter_slots.Held()) {
    if (registry_.Find(adapter->name) == adapter)
      preloads_.push_back(adapter->name);
  }
  earlier_preemptions_ += epoch_->scheduler.stats().preemptions;
  epoch_.reset();
}

// Workers may have copies of their own, so it takes a failed load to know.
void Controller::GiveUpIfWeightsAreLost() {
  if (model_files_.ok() || switch_.loads_candidate() ||
      !membership_.stranded() ||
      !absl::IsFailedPrecondition(membership_.trouble()))
    return;
  if (!held_.all().empty()) {
    FailStarted(absl::AbortedError(absl::StrCat(
        "the request cannot be replayed: ", model_files_.message())));
  }
  // The others can wait for an update that is under way.
  if (!switch_change_) limits_.reset();
}

void Controller::GiveUpIfOverdue(TimePoint now) {
  if (stopped_ || (limits_ && membership_.stranded() &&
                   now - *pauses_.since() >= options_.recovery_timeout))
    limits_.reset();
  if (!limits_ && !(sequences_.empty() && registry_.arrivals().empty()))
    RefuseAll(WhyNotReady());
}

void Controller::RefuseAll(const absl::Status& why) {
  while (!sequences_.empty()) Fail(sequences_.begin()->first, why);
  while (!registry_.arrivals().empty()) {
    const weights::AdapterRegistry::Arrival arrival =
        registry_.arrivals().begin()->second;
    registry_.Finish(arrival.adapter, /*loaded=*/false);
    output_.outcomes.emplace_back(arrival.change, why);
  }
}

std::optional<v1::Step> Controller::PlanStep(TimePoint now) {
  return epoch_ ? epoch_->scheduler.PlanStep(now) : std::nullopt;
}

ClusterReport Controller::Report(TimePoint now) const {
  const scheduler::SchedulerStats stats =
      epoch_ ? epoch_->scheduler.stats() : scheduler::SchedulerStats();
  ClusterReport report{
      .status = membership_.Describe(now),
      .accepting = health().ok(),
      .updating = switch_change_.has_value(),
      .snapshots_cached = stats.snapshots_cached,
      .adapters_held =
          epoch_ ? static_cast<int>(epoch_->adapter_slots.Held().size()) : 0,
      .adapter_loads = adapter_loads_,
      .adapter_load_failures = adapter_load_failures_};
  std::set<std::string> running;
  for (const auto& [id, sequence] : sequences_) {
    if (sequence.slot) running.insert(sequence.adapter);
  }
  report.running_adapters.assign(running.begin(), running.end());
  for (const auto& [name, line] : lobby_) {
    if (!name.empty()) report.waiting_adapters.push_back(name);
  }

  v1::ClusterStatus& status = report.status;
  status.set_model(model()->source.location());
  status.set_weight_version(model()->version);
  for (const auto& [name, adapter] : *registry_.all())
    *status.add_adapters() = adapter->Describe();
  if (switch_change_) {
    status.set_reason(absl::StrCat(
        "updating to version ", switch_.candidate()->version, ": ",
        epoch_ ? "waiting for requests to finish" : status.reason()));
  }
  if (draining_) {
    status.set_state(v1::ClusterStatus::STATE_DRAINING);
    status.set_reason(std::string(WhyNotReady().message()));
  }
  v1::RecoveryStatus& recovery = *status.mutable_recovery();
  pauses_.Describe(recovery);
  recovery.set_replayed_tokens(replayed_tokens_);
  recovery.set_poison_requests(poison_requests_);
  recovery.set_held(
      static_cast<int>(epoch_ ? held_.all().size() : sequences_.size()));
  v1::SchedulerStatus& scheduler = *status.mutable_scheduler();
  scheduler.set_running(stats.running);
  scheduler.set_waiting(stats.waiting +
                        static_cast<int>(CountInLobby() + held_.all().size()));
  scheduler.set_pages_in_use(stats.pages_in_use);
  scheduler.set_pages_cached(stats.pages_cached);
  scheduler.set_preemptions(earlier_preemptions_ + stats.preemptions);
  return report;
}

}  // namespace anyshard::engine
