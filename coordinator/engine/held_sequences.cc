#include "coordinator/engine/held_sequences.h"

namespace anyshard::engine {

void HeldSequences::Sort(Urgency urgency, const Held& held) {
  if (held.sequence.tokens() <= context_tokens_) {
    fitting_[held.adapter].insert(urgency);
  } else {
    too_long_.emplace(held.since, urgency);
  }
}

const HeldSequences::Held& HeldSequences::Add(Urgency urgency, Held held) {
  Sort(urgency, held);
  return all_[urgency] = std::move(held);
}

scheduler::PausedSequence HeldSequences::Take(Urgency urgency) {
  Held held = std::move(all_.extract(urgency).mapped());
  if (too_long_.erase({held.since, urgency}) == 0) {
    const auto line = fitting_.find(held.adapter);
    line->second.erase(urgency);
    if (line->second.empty()) fitting_.erase(line);
  }
  return std::move(held.sequence);
}

void HeldSequences::SetContext(int tokens) {
  context_tokens_ = tokens;
  fitting_.clear();
  too_long_.clear();
  for (const auto& [urgency, held] : all_) Sort(urgency, held);
}

std::optional<Urgency> HeldSequences::FindTooLongSince(TimePoint time) const {
  if (too_long_.empty() || too_long_.begin()->first > time) return std::nullopt;
  return too_long_.begin()->second;
}

}  // namespace anyshard::engine
