#include "coordinator/grammar/char_set.h"

#include <algorithm>

namespace anyshard::grammar {

CharSet::CharSet(std::vector<Run> runs) {
  constexpr Run kHalves[] = {{0, 0xD7FF}, {0xE000, kLast}};
  std::ranges::sort(runs);
  for (const auto& [low, high] : kHalves) {
    for (const Run& run : runs) {
      const Run part = {std::max(run.first, low), std::min(run.second, high)};
      if (part.first > part.second) continue;
      if (runs_.empty() || part.first > runs_.back().second + 1) {
        runs_.push_back(part);
      } else {
        runs_.back().second = std::max(runs_.back().second, part.second);
      }
    }
  }
}

CharSet CharSet::operator~() const {
  std::vector<Run> gaps;
  char32_t next = 0;
  for (const auto& [first, last] : runs_) {
    if (first > next) gaps.emplace_back(next, first - 1);
    next = last + 1;
  }
  gaps.emplace_back(next, kLast);
  return CharSet(std::move(gaps));
}

CharSet CharSet::operator|(const CharSet& other) const {
  std::vector<Run> both = runs_;
  both.insert(both.end(), other.runs_.begin(), other.runs_.end());
  return CharSet(std::move(both));
}

bool CharSet::Contains(char32_t c) const {
  return std::ranges::any_of(
      runs_, [c](Run run) { return run.first <= c && c <= run.second; });
}

}  // namespace anyshard::grammar
