#ifndef ANYSHARD_COORDINATOR_SPECULATION_RELAY_H_
#define ANYSHARD_COORDINATOR_SPECULATION_RELAY_H_

#include <cstdint>
#include <span>
#include <vector>

#include "coordinator/speculation/drafter.h"

namespace anyshard::speculation {

// Passes on guesses that were made elsewhere: by a model's drafter on the
// workers, or by a grammar that leaves no choice.
class Relay final : public Drafter {
 public:
  explicit Relay(double prior) : rate_(prior) {}

  // Replaces the guesses by those for the tokens from `position` on. `tokens`
  // is as for Continue.
  void Offer(std::span<const int32_t> tokens, int position,
             std::vector<int32_t> guesses);
  Draft Continue(std::span<const int32_t> tokens, int most) override;

  // Of a guess that it has yet to get. Without evidence this returns to the
  // prior, so a source that has been given up is tried again.
  double chance() const { return rate_.chance(); }
  // The position after its last guess.
  int end() const { return first_ + static_cast<int>(guesses_.size()); }

 private:
  void Advance(std::span<const int32_t> tokens);

  HitRate rate_;
  int size_ = 0;   // Of the sequence as it was last seen.
  int first_ = 0;  // The position of the first guess.
  std::vector<int32_t> guesses_;
};

}  // namespace anyshard::speculation

#endif  // ANYSHARD_COORDINATOR_SPECULATION_RELAY_H_
