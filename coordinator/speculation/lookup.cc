#include "coordinator/speculation/lookup.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <utility>

#include "common/base/random.h"

namespace anyshard::speculation {
namespace {

// A short n-gram finds a match soon, and a long one finds the right one.
constexpr int kOrders[] = {2, 4, 8};

// Matches of at least this length start with this chance of going on.
constexpr struct {
  int length;
  double prior;
} kClasses[] = {{2, 0.25}, {3, 0.4},   {4, 0.55}, {6, 0.7},
                {8, 0.8},  {16, 0.88}, {32, 0.95}};
constexpr int kLongestChecked = 32;
constexpr double kKeptPerTry = 0.96;

uint32_t HashOf(std::span<const int32_t> ngram) {
  uint64_t hash = ngram.size();
  for (const int32_t token : ngram) hash = std::rotl(hash, 23) + token;
  return static_cast<uint32_t>(Mix64(hash));
}

}  // namespace

Lookup::Lookup() {
  for (const auto& kind : kClasses) rates_.emplace_back(kind.prior);
}

HitRate& Lookup::RateOf(int length) {
  size_t kind = rates_.size() - 1;
  while (kClasses[kind].length > length) --kind;
  return rates_[kind];
}

void Lookup::Consider(std::span<const int32_t> tokens, int end, int order) {
  if (length_ >= kLongestChecked) return;
  const auto earlier = tokens.first(end).last(std::min(end, kLongestChecked));
  const auto length = static_cast<int>(
      std::mismatch(earlier.rbegin(), earlier.rend(), tokens.rbegin()).first -
      earlier.rbegin());
  if (length < order || length <= length_) return;
  source_ = end;
  length_ = length;
}

void Lookup::Advance(std::span<const int32_t> tokens) {
  // A prompt is no evidence of what the model will repeat, so it is only
  // indexed.
  const int64_t first_searched = size_ == 0 ? std::ssize(tokens) : 0;
  if (size_ == 0) ends_.reserve(std::size(kOrders) * tokens.size());
  while (size_ < std::ssize(tokens)) {
    if (length_ > 0) {
      const bool right = tokens[source_++] == tokens[size_];
      RateOf(length_).Fade(kKeptPerTry);
      RateOf(length_).Count(right);
      length_ = right ? length_ + 1 : 0;
    }
    const std::span seen = tokens.first(++size_);
    for (const int order : kOrders) {
      if (order > size_) break;
      const int end = std::exchange(ends_[HashOf(seen.last(order))], size_);
      if (size_ >= first_searched) Consider(seen, end, order);
    }
  }
}

Draft Lookup::Continue(std::span<const int32_t> tokens, int most) {
  Advance(tokens);
  Draft draft;
  for (int i = 0; length_ > 0 && i < most; ++i) {
    // A match that reaches the end goes on through its own guesses.
    const int at = source_ + i % (size_ - source_);
    draft.push_back({tokens[at], RateOf(length_ + i).chance()});
  }
  return draft;
}

}  // namespace anyshard::speculation
