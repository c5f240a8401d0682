// A drafter guesses how one sequence goes on. A guess is accepted only if it
// equals the token that the model draws, so a drafter changes no result. It
// only has to know how likely it is to be right.

#ifndef ANYSHARD_COORDINATOR_SPECULATION_DRAFTER_H_
#define ANYSHARD_COORDINATOR_SPECULATION_DRAFTER_H_

#include <cstdint>
#include <span>
#include <vector>

namespace anyshard::speculation {

struct Guess {
  int32_t token = 0;
  double chance = 0;  // That it is right, if all before it are.
};
using Draft = std::vector<Guess>;

class Drafter {
 public:
  virtual ~Drafter() = default;

  // At most `most` guesses at what follows `tokens`: the prompt and the output,
  // which only grow from call to call.
  virtual Draft Continue(std::span<const int32_t> tokens, int most) = 0;
};

// For each guess, the chance that it and all before it are right.
std::vector<double> ChancesOf(std::span<const Guess> draft);

// Estimates how often a kind of guess is right. Drafters check their guesses
// against the tokens that come, and so learn from those that no step has tried.
class HitRate {
 public:
  explicit HitRate(double prior) : prior_(prior) {}

  double chance() const {
    return (hits_ + kPriorWeight * prior_) / (tries_ + kPriorWeight);
  }
  void Count(bool right) {
    hits_ += right ? 1 : 0;
    tries_ += 1;
  }
  // Keeps this share of the evidence.
  void Fade(double share) {
    hits_ *= share;
    tries_ *= share;
  }

 private:
  static constexpr double kPriorWeight = 3;  // In tries.

  double prior_;
  double hits_ = 0;
  double tries_ = 0;
};

}  // namespace anyshard::speculation

#endif  // ANYSHARD_COORDINATOR_SPECULATION_DRAFTER_H_
