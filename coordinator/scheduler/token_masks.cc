#include "coordinator/scheduler/token_masks.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "common/net/token_mask.h"

namespace anyshard::scheduler {
namespace {

// About what a quick forward pass hides.
constexpr std::chrono::milliseconds kMaskAllowance{20};
// A grammar's first visits to its states cost more, which this leaves room for.
constexpr std::chrono::milliseconds kMostDebtWhileQuick{100};
// Giving up costs the sequence a preemption, so it is a last resort.
constexpr std::chrono::milliseconds kOverdueDebt{200};
// One long wait is paid off within some dozens of tokens.
constexpr std::chrono::seconds kMostDebt{1};

}  // namespace

v1::StepMasks StepMasks::PartFor(Range tokens) const {
  const Range words = net::MaskWordsOf(tokens);
  v1::StepMasks part;
  part.set_step_id(step_id);
  for (const auto& [chunk, mask] : entries) {
    v1::TokenMask& out = *part.add_masks();
    out.set_chunk(chunk);
    if (mask.empty()) continue;
    out.set_words(mask.begin() + words.begin, words.size() * sizeof(uint32_t));
  }
  return part;
}

std::optional<MaskQuery> MaskTracker::Ask(SequenceId id,
                                          std::span<const int32_t> output,
                                          std::span<const int32_t> draft,
                                          TimePoint now) {
  if (output_size_ == std::ssize(output) &&
      std::ranges::mismatch(draft, draft_).in1 == draft.end())
    return std::nullopt;
  const int kept = output_size_.value_or(0);
  output_size_ = static_cast<int>(output.size());
  draft_.assign(draft.begin(), draft.end());
  asked_ = now;
  masks_.clear();
  return MaskQuery{id, kept, {output.begin() + kept, output.end()}, draft_};
}

bool MaskTracker::Take(const MaskQuery& query, std::vector<TokenMask> masks,
                       TimePoint now) {
  if (output_size_ != query.output_size() || draft_ != query.draft ||
      !masks_.empty())
    return false;
  masks_ = std::move(masks);
  debt_ = std::clamp<Clock::duration>(debt_ + (now - asked_) - kMaskAllowance,
                                      {}, kMostDebt);
  return true;
}

std::span<const TokenMask> MaskTracker::Find(int output_size) const {
  if (output_size_ != output_size) return {};
  return masks_;
}

bool MaskTracker::is_quick() const { return debt_ <= kMostDebtWhileQuick; }

bool MaskTracker::IsOverdue(TimePoint now) const {
  return output_size_ && masks_.empty() &&
         debt_ + (now - asked_) > kOverdueDebt;
}

}  // namespace anyshard::scheduler
