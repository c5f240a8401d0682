#include "coordinator/speculation/tuner.h"

#include <algorithm>
#include <functional>

namespace anyshard::speculation {
namespace {

// Of the drafter's cost, in each step.
constexpr double kLearningRate = 0.15;
// A drafter that seems too costly does not run, and so would never be measured
// again.
constexpr double kCostForgetting = 0.002;
constexpr double kLeastDrafterCost = 0.01;
// A guess costs more than its tokens, since the next step cannot be sent early.
constexpr double kLeastGain = 1.02;

}  // namespace

void Tuner::Observe(const Timing& timing) {
  if (timing.seconds <= 0) return;
  if (last_ && last_->overlapped == timing.overlapped)
    costs_.Observe(last_->tokens, timing.tokens,
                   timing.seconds / last_->seconds);
  last_ = timing;
  if (timing.drafter_passes == 0) {
    drafter_cost_ =
        std::max(kLeastDrafterCost, drafter_cost_ * (1 - kCostForgetting));
    return;
  }
  const double cost = timing.drafter_seconds / timing.drafter_passes /
                      timing.seconds * costs_.Growth(1, timing.tokens);
  drafter_cost_ +=
      kLearningRate * (std::min(cost, 2 * drafter_cost_) - drafter_cost_);
}

std::vector<int> Tuner::Choose(std::span<const std::vector<double>> chances,
                               const Load& load) const {
  struct Candidate {
    double chance;
    int sequence;
    int depth;
  };
  std::vector<Candidate> candidates;
  for (int sequence = 0; sequence < std::ssize(chances); ++sequence) {
    for (int i = 0; i < std::ssize(chances[sequence]); ++i)
      candidates.push_back({chances[sequence][i], sequence, i + 1});
  }
  // Chances fall along a draft, so each keeps its order.
  std::ranges::stable_sort(candidates, std::greater(), &Candidate::chance);

  const double per_pass =
      load.needs_drafter ? drafter_cost_ / costs_.Growth(1, load.tokens) : 0;
  double tokens = load.tokens;
  double best = tokens * kLeastGain;
  int taken = 0;
  int depth = 0;
  for (int count = 1;
       count <= std::min<int64_t>(load.room, std::ssize(candidates)); ++count) {
    tokens += candidates[count - 1].chance;
    depth = std::max(depth, candidates[count - 1].depth);
    const double time =
        costs_.HopedGrowth(load.tokens,
                           load.tokens + count * load.tokens_per_guess) +
        depth * per_pass;
    if (tokens / time <= best) continue;
    best = tokens / time;
    taken = count;
  }
  std::vector<int> lengths(chances.size());
  for (const Candidate& candidate : std::span(candidates).first(taken))
    ++lengths[candidate.sequence];
  return lengths;
}

}  // namespace anyshard::speculation
