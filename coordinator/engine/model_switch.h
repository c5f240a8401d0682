// Takes a cluster from one checkpoint to another, by way of a new epoch:
// workers then hold nothing that was derived from the old one. For one thread.

#ifndef ANYSHARD_COORDINATOR_ENGINE_MODEL_SWITCH_H_
#define ANYSHARD_COORDINATOR_ENGINE_MODEL_SWITCH_H_

#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "coordinator/membership/membership.h"
#include "coordinator/weights/weights.h"

namespace anyshard::engine {

class ModelSwitch {
 public:
  // `patience` is for how long a switch waits for workers that it has lost.
  ModelSwitch(weights::ModelRef model, Clock::duration patience)
      : serving_(std::move(model)), patience_(patience) {}

  const weights::ModelRef& serving() const { return serving_; }
  // What an epoch that starts now is to load.
  const weights::ModelRef& planned() const {
    return phase_ == Phase::kTrying ? candidate_ : serving_;
  }
  bool loads_candidate() const { return phase_ == Phase::kTrying; }
  // Null unless a switch is under way.
  const weights::ModelRef& candidate() const { return candidate_; }

  void Begin(weights::ModelRef candidate);
  // Call after every event, with whether the old weights have work left.
  // `serving_fits` tells whether the present workers could load those. Returns
  // the outcome when the switch ends.
  std::optional<absl::Status> Advance(membership::Membership& membership,
                                      bool drained,
                                      absl::FunctionRef<bool()> serving_fits,
                                      TimePoint now);

 private:
  enum class Phase { kNone, kDraining, kTrying, kReverting };

  void Load(Phase phase, membership::Membership& membership, TimePoint now);
  // OK while the load may yet succeed.
  absl::Status WhyLoadFailed(const membership::Membership& membership,
                             absl::FunctionRef<bool()> serving_fits,
                             TimePoint now);
  absl::Status End(absl::Status outcome);

  weights::ModelRef serving_;
  Clock::duration patience_;
  weights::ModelRef candidate_;
  Phase phase_ = Phase::kNone;
  absl::Status failure_;  // Of the candidate.
  uint64_t epoch_before_load_ = 0;
  std::optional<TimePoint> no_plan_since_;
};

}  // namespace anyshard::engine

#endif  // ANYSHARD_COORDINATOR_ENGINE_MODEL_SWITCH_H_
