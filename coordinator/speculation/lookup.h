#ifndef ANYSHARD_COORDINATOR_SPECULATION_LOOKUP_H_
#define ANYSHARD_COORDINATOR_SPECULATION_LOOKUP_H_

#include <cstdint>
#include <span>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "coordinator/speculation/drafter.h"

namespace anyshard::speculation {

// Finds an earlier place in the sequence that ends as the sequence does, and
// guesses that it goes on in the same way. The longer the match, the surer the
// guess. Each token takes constant time, and 30 to 60 bytes. The early part of
// a long prompt takes a sixth of that, until the model copies from it.
class Lookup final : public Drafter {
 public:
  Lookup();

  Draft Continue(std::span<const int32_t> tokens, int most) override;

 private:
  void IndexPrompt(std::span<const int32_t> prompt);
  // Notes the n-grams of at least `least_order` with which `tokens` end.
  void Index(std::span<const int32_t> tokens, int least_order = 0);
  // So that the place is soon found again after an edit.
  void IndexAheadOfMatch(std::span<const int32_t> tokens);
  void Advance(std::span<const int32_t> tokens);
  // Takes the match that ends at `end`, if it is longer than the present one.
  void Consider(std::span<const int32_t> tokens, int end, int order);
  HitRate& RateOf(int length);

  // By the hash of an n-gram: where its last occurrence ends.
  absl::flat_hash_map<uint32_t, int32_t> ends_;
  int size_ = 0;        // Of the sequence as it was last seen.
  int source_ = 0;      // The token that follows the match.
  int length_ = 0;      // Of the match. Zero if there is none.
  int sparse_end_ = 0;  // Before this, only some n-grams are indexed.
  int ahead_ = 0;       // How far IndexAheadOfMatch has come.
  std::vector<HitRate> rates_;
};

}  // namespace anyshard::speculation

#endif  // ANYSHARD_COORDINATOR_SPECULATION_LOOKUP_H_
