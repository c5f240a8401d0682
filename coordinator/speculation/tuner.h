#ifndef ANYSHARD_COORDINATOR_SPECULATION_TUNER_H_
#define ANYSHARD_COORDINATOR_SPECULATION_TUNER_H_

#include <optional>
#include <span>
#include <vector>

#include "coordinator/speculation/step_costs.h"

namespace anyshard::speculation {

// Chooses the guesses that give the most tokens a second, by the steps that it
// has seen.
class Tuner {
 public:
  struct Timing {
    int tokens = 0;
    double seconds = 0;  // Without the drafter's.
    // It shared a pipeline with earlier steps, so this is the time since the
    // last of those ended.
    bool overlapped = false;
    int drafter_passes = 0;  // The most guesses that it made for a sequence.
    double drafter_seconds = 0;
  };
  // For steps that only decode, in the order in which they end.
  void Observe(const Timing& timing);

  // A step without its guesses.
  struct Load {
    int tokens = 0;
    int room = 0;                 // For guesses.
    double tokens_per_guess = 1;  // Counting those that will be run again.
    bool needs_drafter = false;   // The guesses have yet to be made.
  };
  // Takes the ChancesOf each sequence's draft, and returns how many of its
  // guesses are worth their time.
  std::vector<int> Choose(std::span<const std::vector<double>> chances,
                          const Load& load) const;

 private:
  StepCosts costs_;
  std::optional<Timing> last_;
  // A pass of the drafter, as a multiple of a step of one token.
  double drafter_cost_ = 0.1;
};

}  // namespace anyshard::speculation

#endif  // ANYSHARD_COORDINATOR_SPECULATION_TUNER_H_
