#include "coordinator/engine/model_switch.h"

#include "absl/strings/str_cat.h"

namespace anyshard::engine {
namespace {

// After so many losses, it may well be the load that kills workers.
constexpr uint64_t kMaxAttempts = 5;

}  // namespace

void ModelSwitch::Begin(weights::ModelRef candidate) {
  candidate_ = std::move(candidate);
  phase_ = Phase::kDraining;
}

absl::Status ModelSwitch::End(absl::Status outcome) {
  candidate_ = nullptr;
  phase_ = Phase::kNone;
  return outcome;
}

void ModelSwitch::Load(Phase phase, membership::Membership& membership,
                       TimePoint now) {
  phase_ = phase;
  epoch_before_load_ = membership.epoch();
  no_plan_since_.reset();
  membership.Replan(now);
}

absl::Status ModelSwitch::WhyLoadFailed(
    const membership::Membership& membership,
    absl::FunctionRef<bool()> serving_fits, TimePoint now) {
  const absl::Status& trouble = membership.trouble();
  if (trouble.ok() || !membership.stranded()) {
    no_plan_since_.reset();
    return absl::OkStatus();
  }
  // A lost worker or link says nothing against the weights.
  if (absl::IsFailedPrecondition(trouble) ||
      membership.epoch() - epoch_before_load_ >= kMaxAttempts)
    return trouble;
  const absl::Status& no_plan = membership.why_no_plan();
  if (no_plan.ok() || phase_ == Phase::kReverting) return no_plan;
  if (!no_plan_since_) {
    no_plan_since_ = now;
    if (serving_fits()) return no_plan;
  }
  return now - *no_plan_since_ < patience_ ? absl::OkStatus() : no_plan;
}

std::optional<absl::Status> ModelSwitch::Advance(
    membership::Membership& membership, bool drained,
    absl::FunctionRef<bool()> serving_fits, TimePoint now) {
  if (phase_ == Phase::kDraining && drained)
    Load(Phase::kTrying, membership, now);
  if (phase_ == Phase::kTrying) {
    if (membership.ready()) {
      serving_ = candidate_;
      return End(absl::OkStatus());
    }
    failure_ = WhyLoadFailed(membership, serving_fits, now);
    if (failure_.ok()) return std::nullopt;
    Load(Phase::kReverting, membership, now);
  }
  if (phase_ != Phase::kReverting) return std::nullopt;
  if (membership.ready()) {
    return End(absl::FailedPreconditionError(
        absl::StrCat("the update failed, and version ", serving_->version,
                     " serves again: ", failure_.message())));
  }
  const absl::Status again = WhyLoadFailed(membership, serving_fits, now);
  if (again.ok()) return std::nullopt;
  return End(absl::UnavailableError(absl::StrCat(
      "the update failed: ", failure_.message(), ". Version ",
      serving_->version, " could not be loaded again either: ", again.message(),
      ". The server is not ready until it can be, or another update "
      "succeeds")));
}

}  // namespace anyshard::engine
