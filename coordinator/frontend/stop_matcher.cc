#include "coordinator/frontend/stop_matcher.h"

#include <algorithm>
#include <utility>

#include "absl/strings/match.h"

namespace anyshard::frontend {
namespace {

// Holds the place of a byte that is not to be passed on. UTF-8 never has it.
constexpr char kHiddenByte = '\xFF';

std::string Visible(std::string text) {
  std::erase(text, kHiddenByte);
  return text;
}

}  // namespace

size_t StopMatcher::Pattern::Advance(size_t matched, char next) const {
  while (matched > 0 && text[matched] != next) matched = borders[matched];
  return text[matched] == next ? matched + 1 : 0;
}

StopMatcher::StopMatcher(const std::vector<std::string>& strings,
                         bool include_stop)
    : include_stop_(include_stop), matched_(strings.size()) {
  std::vector<Pattern> patterns;
  for (const std::string& text : strings) {
    Pattern pattern{.text = text, .borders = {0, 0}};
    for (size_t i = 1; i < text.size(); ++i)
      pattern.borders.push_back(pattern.Advance(pattern.borders[i], text[i]));
    patterns.push_back(std::move(pattern));
  }
  patterns_ = std::make_shared<const std::vector<Pattern>>(std::move(patterns));
}

std::string StopMatcher::Push(absl::string_view text, bool may_stop) {
  return Scan(text, may_stop, /*is_hidden=*/false);
}

std::string StopMatcher::PushHidden(absl::string_view token, bool may_stop) {
  const auto spells_it = [&](const Pattern& pattern) {
    return absl::StrContains(pattern.text, token);
  };
  if (std::none_of(patterns_->begin(), patterns_->end(), spells_it)) return "";
  std::string text = Scan(token, may_stop, /*is_hidden=*/true);
  if (match_ != nullptr && include_stop_)
    text.append(token.data(), token.size());
  return text;
}

std::string StopMatcher::Scan(absl::string_view text, bool may_stop,
                              bool is_hidden) {
  for (const char byte : text) {
    held_ += is_hidden ? kHiddenByte : byte;
    for (size_t i = 0; i < matched_.size(); ++i) {
      const Pattern& pattern = (*patterns_)[i];
      matched_[i] = pattern.Advance(matched_[i], byte);
      if (matched_[i] < pattern.text.size()) continue;
      if (may_stop && (match_ == nullptr || match_->size() < matched_[i]))
        match_ = &pattern.text;
      matched_[i] = pattern.borders.back();
    }
    if (match_ == nullptr) continue;
    if (!include_stop_) held_.resize(held_.size() - match_->size());
    return Finish();
  }
  if (include_stop_ || matched_.empty()) return Finish();
  const size_t decided =
      held_.size() - *std::max_element(matched_.begin(), matched_.end());
  std::string out = held_.substr(0, decided);
  held_.erase(0, decided);
  return Visible(std::move(out));
}

std::string StopMatcher::Finish() { return Visible(std::exchange(held_, {})); }

}  // namespace anyshard::frontend
