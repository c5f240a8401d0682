#include "coordinator/engine/poison_detector.h"

namespace anyshard::engine {
namespace {

constexpr int kStrikesOfSuspicion = 2;
constexpr int kStrikesOfIsolation = 3;
// One failure in isolation may still be chance.
constexpr int kStrikesOfGuilt = 5;
// A replay is a prompt, and so can kill where decoding did not.
constexpr int kFreeReplays = 8;

}  // namespace

std::optional<scheduler::SequenceId> PoisonDetector::Strike(
    std::span<const Present> present) {
  for (const auto& [id, computed, on_new_ground] : present) {
    if (computed == 0 && !on_new_ground) continue;
    Record& record = records_[id];
    if (computed > record.computed) {
      record = {.computed = computed};
      if (isolated_ == id) isolated_.reset();
    }
    if (!on_new_ground && ++record.failed_replays <= kFreeReplays) continue;
    if (++record.strikes >= kStrikesOfGuilt && isolated_ == id) return id;
  }
  return std::nullopt;
}

void PoisonDetector::OnEpochBegin(std::span<const scheduler::SequenceId> held) {
  on_trial_.reset();
  isolated_.reset();
  for (const scheduler::SequenceId id : held) {
    if (!isolated_ && StrikesOf(id) >= kStrikesOfIsolation) isolated_ = id;
  }
}

void PoisonDetector::Clear(scheduler::SequenceId id) {
  records_.erase(id);
  if (isolated_ == id) isolated_.reset();
  if (on_trial_ == id) on_trial_.reset();
}

int PoisonDetector::StrikesOf(scheduler::SequenceId id) const {
  const auto found = records_.find(id);
  return found == records_.end() ? 0 : found->second.strikes;
}

bool PoisonDetector::IsSuspect(scheduler::SequenceId id) const {
  return StrikesOf(id) >= kStrikesOfSuspicion;
}

}  // namespace anyshard::engine
