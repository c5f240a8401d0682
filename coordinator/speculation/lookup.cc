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

// Before the last tokens of a prompt, only every few n-grams are indexed, and
// no short ones. A copy of a text is then found a few tokens later.
constexpr int kDenseTokens = 4096;
constexpr int kSparseStride = 4;
constexpr int kLeastSparseOrder = 4;
// A match so long is a copy, which will go on to the tokens ahead of it.
constexpr int kCopyLength = 8;
constexpr int kTokensAhead = 64;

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
  // If the hashes of two orders collide, the sequence would match itself.
  if (length_ >= kLongestChecked || end == size_) return;
  const auto earlier = tokens.first(end).last(std::min(end, kLongestChecked));
  const auto length = static_cast<int>(
      std::mismatch(earlier.rbegin(), earlier.rend(), tokens.rbegin()).first -
      earlier.rbegin());
  if (length < order || length <= length_) return;
  source_ = end;
  length_ = length;
}

void Lookup::Index(std::span<const int32_t> tokens, int least_order) {
  for (const int order : kOrders) {
    if (order >= least_order && order <= std::ssize(tokens))
      ends_[HashOf(tokens.last(order))] = static_cast<int32_t>(tokens.size());
  }
}

// A prompt is no evidence of what the model will repeat, so it is not searched.
void Lookup::IndexPrompt(std::span<const int32_t> prompt) {
  size_ = static_cast<int>(prompt.size());
  sparse_end_ = std::max(0, size_ - kDenseTokens);
  for (int end = 0; end < sparse_end_; end += kSparseStride)
    Index(prompt.first(end), kLeastSparseOrder);
  for (int end = sparse_end_; end <= size_; ++end) Index(prompt.first(end));
}

void Lookup::IndexAheadOfMatch(std::span<const int32_t> tokens) {
  if (length_ < kCopyLength) return;
  const int until = std::min(source_ + kTokensAhead, sparse_end_);
  if (ahead_ < source_ || ahead_ > until) ahead_ = source_;
  while (ahead_ < until) Index(tokens.first(++ahead_));
}

void Lookup::Advance(std::span<const int32_t> tokens) {
  if (size_ == 0 && !tokens.empty())
    IndexPrompt(tokens.first(tokens.size() - 1));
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
      Consider(seen, end, order);
    }
    IndexAheadOfMatch(tokens);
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
