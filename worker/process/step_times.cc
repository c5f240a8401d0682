#include "worker/process/step_times.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace anyshard::worker {

StepTimes::Size StepTimes::SizeOfStep(const runner::Step& step) {
  uint64_t tokens = 0;
  uint64_t keys = 0;
  uint64_t rows = 1;
  for (const runner::Chunk& chunk : step.chunks) {
    tokens += chunk.size();
    keys += chunk.size() * chunk.end();
    rows += chunk.logits ? chunk.size()
                         : chunk.targets.size() + chunk.draft +
                               chunk.proposals + (chunk.draws ? 1 : 0);
  }
  const auto bits = [](uint64_t count) {
    return static_cast<int>(std::bit_width(count));
  };
  return {bits(tokens), bits(keys), bits(rows)};
}

std::optional<Clock::duration> StepTimes::Longest(
    const runner::Step& step) const {
  if (seconds_.empty()) return std::nullopt;
  const auto allow = [&](double seconds) {
    // Steps of one size differ by a factor of up to two.
    return std::chrono::duration_cast<Clock::duration>(
        std::chrono::duration<double>(2 * stages_ * seconds));
  };
  const Size size = SizeOfStep(step);
  if (const auto same = seconds_.find(size); same != seconds_.end())
    return allow(same->second);
  double least = Seconds(std::chrono::hours(1));
  for (const auto& [other, seconds] : seconds_) {
    int doublings = 0;
    for (size_t i = 0; i < size.size(); ++i)
      doublings = std::max(doublings, size[i] - other[i]);
    least = std::min(least, std::ldexp(seconds, doublings));
  }
  return kWarmUp + allow(least);
}

void StepTimes::Record(const runner::Step& step, Clock::duration time) {
  // A slow step counts at once, and then fades.
  double& seconds = seconds_[SizeOfStep(step)];
  seconds = std::max(Seconds(time), seconds / 2);
}

}  // namespace anyshard::worker
