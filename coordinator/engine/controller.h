// All that a coordinator decides: membership, the scheduler, and which weights
// each sequence runs with. It takes events and a time, and leaves what is to be
// done. For one thread.
//
// A sequence first waits in the lobby, under the name of its adapter. It leaves
// for the scheduler when that adapter has a slot and no new version of its
// weights is on the way, and from then on its weights do not change. All that
// wait under one name leave together.
//
// When an epoch ends, its sequences are held, with their tokens, and the next
// epoch runs them again from the start. So is one that needs a longer context
// than the present workers have room for: the limits that requests are given
// do not follow a loss, since answers depend on them.

#ifndef ANYSHARD_COORDINATOR_ENGINE_CONTROLLER_H_
#define ANYSHARD_COORDINATOR_ENGINE_CONTROLLER_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "coordinator/engine/adapter_slots.h"
#include "coordinator/engine/held_sequences.h"
#include "coordinator/engine/model_switch.h"
#include "coordinator/engine/pauses.h"
#include "coordinator/engine/poison_detector.h"
#include "coordinator/engine/replay_guard.h"
#include "coordinator/engine/report.h"
#include "coordinator/membership/membership.h"
#include "coordinator/scheduler/scheduler.h"
#include "coordinator/weights/adapter_registry.h"
#include "coordinator/weights/catalog.h"

namespace anyshard::engine {

// InvalidArgument if `request` can never run.
absl::Status CheckSequence(const scheduler::SequenceRequest& request,
                           const model::ModelSpec& model, int context_tokens);

class Controller {
 public:
  struct Options {
    membership::Membership::Options membership;  // But for its `plan`.
    bool prefix_caching = true;
    // For how long sequences are held while no epoch can run them.
    Clock::duration recovery_timeout = std::chrono::seconds(120);
    std::function<absl::StatusOr<planner::Deployment>(
        const weights::ModelWeights&, const planner::WorkerPool&)>
        plan;
    uint64_t settings = 0;  // As for FingerprintOf.
    std::string flags;      // Stands for those that `plan` goes by.
  };

  struct Output {
    std::vector<membership::Membership::Order> orders;
    // A sequence's last one has a finish reason or is an error.
    std::vector<std::pair<scheduler::SequenceId,
                          absl::StatusOr<scheduler::SequenceUpdate>>>
        updates;
    std::vector<std::pair<weights::ChangeId, absl::Status>>
        outcomes;  // One for each.
    std::vector<std::string> warnings;
  };

  Controller(Options options, weights::ModelRef model,
             const std::vector<weights::AdapterRef>& adapters);
  Controller(const Controller&) = delete;
  Controller& operator=(const Controller&) = delete;

  // Events. Settle must follow each, or each group of calls to Submit, which
  // then run with the same weights.
  void Submit(scheduler::SequenceId id, scheduler::SequenceRequest request,
              const std::string& adapter);
  void Cancel(scheduler::SequenceId id);
  void Apply(weights::ChangeId id, const weights::Change& change,
             TimePoint now);
  void OnMessage(membership::WorkerId worker, v1::WorkerMessage message,
                 TimePoint now);
  void OnDisconnect(membership::WorkerId worker, TimePoint now) {
    membership_.OnDisconnect(worker, now);
  }
  void OnTick(TimePoint now) { membership_.OnTick(now); }
  void OnFiles(weights::ChangedFiles changed);
  // Takes no more sequences, and lets the present ones finish.
  void Drain() { draining_ = true; }
  // Fails all sequences and changes, those to come included.
  void Stop() { stopped_ = true; }

  // Whether a worker's catalog is news from before a restart, of which there is
  // still time to take account.
  bool ShouldRestore(const v1::Catalog& catalog) const;
  void Adopt(const weights::Inventory& inventory, uint64_t changes);

  Output Settle(TimePoint now);
  // After Settle: the next step, for all of membership().ranks().
  std::optional<v1::Step> PlanStep(TimePoint now);

  // The limits in force, or Unavailable with the reason why there are none.
  // They stay in force between epochs for as long as requests wait.
  absl::StatusOr<v1::Capacity> capacity() const;
  // Unavailable also while it recovers, though requests are taken and held.
  absl::Status health() const;
  const membership::Membership& membership() const { return membership_; }
  const weights::ModelRef& model() const { return switch_.serving(); }
  const std::shared_ptr<const weights::AdapterMap>& adapters() const {
    return registry_.all();
  }
  ClusterReport Report(TimePoint now) const;

 private:
  using Line = std::map<Urgency, scheduler::SequenceRequest>;

  struct Sequence {
    std::string adapter;
    int priority = 0;
    // Once it has left the lobby.
    std::shared_ptr<const scheduler::Versions> versions;
    weights::AdapterRef weights;
    std::optional<int> slot;  // While the scheduler has it.
    int losses = 0;           // Epochs that have failed since it started.
  };

  // What lasts while the cluster is ready.
  struct Epoch {
    Epoch(uint64_t epoch, const scheduler::SchedulerOptions& options,
          TimePoint now)
        : number(epoch),
          context_tokens(options.capacity.context_tokens()),
          scheduler(options),
          adapter_slots(options.capacity.adapters(), options.ranks),
          replays(now) {}

    uint64_t number;
    int context_tokens;
    scheduler::Scheduler scheduler;
    AdapterSlots adapter_slots;
    ReplayGuard replays;
    uint64_t fingerprint = 0;  // Without an adapter.
  };

  absl::Status Begin(weights::ChangeId id, const weights::SwitchModel& change,
                     TimePoint now);
  absl::Status Begin(weights::ChangeId id, const weights::PutAdapter& change,
                     TimePoint now);
  absl::Status Begin(weights::ChangeId id, const weights::DropAdapter& change,
                     TimePoint now);
  absl::Status OnResult(v1::StepResult result, TimePoint now);
  absl::Status OnAdapterLoaded(membership::WorkerId worker,
                               const v1::AdapterLoaded& answer);

  absl::Status WhyNotReady() const;
  void FollowMembership(TimePoint now);
  absl::StatusOr<planner::Deployment> PlanServing(
      const planner::WorkerPool& pool) const;
  void AdvanceSwitch(TimePoint now);
  void BeginEpoch(TimePoint now);
  void EndEpoch(TimePoint now);
  const char* WhyNoMove(TimePoint now) const;
  void GiveUpIfWeightsAreLost();
  void GiveUpIfOverdue(TimePoint now);
  void RefuseAll(const absl::Status& why);
  uint64_t BasisOfLimits() const;
  // Returns whether it has risen.
  bool RaisePromise(int context_tokens, int slots);
  void SetLimits(const planner::Deployment& deployment);
  void PublishCatalog();

  // In controller_sequences.cc.
  void Admit(TimePoint now);
  // For each adapter, the most urgent held sequence that may run.
  std::map<Urgency, weights::AdapterRef> NextToReplay() const;
  void Replay(Urgency first, std::optional<int> slot);
  void FailTooLong(TimePoint now);
  void LeaveLobby(const std::string& name, std::optional<int> slot,
                  TimePoint now);
  void Run(scheduler::SequenceId id, scheduler::PausedSequence paused,
           std::optional<int> slot);
  const scheduler::PausedSequence& Hold(scheduler::SequenceId id,
                                        TimePoint now);
  bool IsHeld(scheduler::SequenceId id) const {
    return held_.all().contains({sequences_.at(id).priority, id});
  }
  size_t CountInLobby() const;
  void Forget(scheduler::SequenceId id);
  void Fail(scheduler::SequenceId id, const absl::Status& why);
  // Of all adapters and the model itself, if none is named.
  void FailStarted(const absl::Status& why,
                   const std::optional<std::string>& adapter = std::nullopt);
  void FailLine(const std::string& name, const absl::Status& why);

  const Options options_;
  ModelSwitch switch_;
  std::optional<weights::ChangeId> switch_change_;
  bool switch_alters_context_ = false;
  absl::Status missing_;      // As in Inventory.
  absl::Status model_files_;  // Whether they hold the model that is served.
  std::set<std::string> changed_adapters_;  // Digests.
  // Of switches that have ended. They wait for the adapters that the new epoch
  // loads again, since a caller may overwrite those once it has its answer.
  std::vector<std::pair<weights::ChangeId, absl::Status>> switch_outcomes_;
  membership::Membership membership_;
  weights::AdapterRegistry registry_;
  std::vector<std::string> preloads_;  // The next epoch's first adapters.
  std::optional<Epoch> epoch_;
  v1::Catalog::Limits promise_;
  std::optional<v1::Capacity> limits_;  // From an epoch until it gives up.
  std::map<scheduler::SequenceId, Sequence> sequences_;
  std::map<std::string, Line> lobby_;  // No line is empty.
  HeldSequences held_;
  PoisonDetector poison_detector_;
  Pauses pauses_;
  Output output_;
  bool draining_ = false;
  bool stopped_ = false;

  // What workers were last told of the weights.
  const std::string origin_;
  uint64_t changes_ = 0;
  bool catalog_outdated_ = false;
  bool limits_outdated_ = false;

  int64_t replayed_tokens_ = 0;
  int64_t poison_requests_ = 0;
  int64_t earlier_preemptions_ = 0;
  int64_t adapter_loads_ = 0;
  int64_t adapter_load_failures_ = 0;
};

}  // namespace anyshard::engine

#endif  // ANYSHARD_COORDINATOR_ENGINE_CONTROLLER_H_
