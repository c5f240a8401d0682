#include "coordinator/speculation/relay.h"

#include <algorithm>
#include <utility>

namespace anyshard::speculation {
namespace {

constexpr double kKeptPerToken = 0.98;

}  // namespace

void Relay::Advance(std::span<const int32_t> tokens) {
  for (; size_ < std::ssize(tokens); ++size_) {
    rate_.Fade(kKeptPerToken);
    if (size_ < first_ || size_ >= end()) continue;
    const bool right = tokens[size_] == guesses_[size_ - first_];
    rate_.Count(right);
    if (!right) guesses_.clear();
  }
}

void Relay::Offer(std::span<const int32_t> tokens, int position,
                  std::vector<int32_t> guesses) {
  Advance(tokens);
  size_ = std::min(size_, position);  // They may have come late.
  first_ = position;
  guesses_ = std::move(guesses);
}

Draft Relay::Continue(std::span<const int32_t> tokens, int most) {
  Advance(tokens);
  Draft draft;
  if (size_ < first_) return draft;
  for (int at = size_; at < std::min(end(), size_ + most); ++at)
    draft.push_back({guesses_[at - first_], chance()});
  return draft;
}

}  // namespace anyshard::speculation
