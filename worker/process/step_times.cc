#include "worker/process/step_times.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>

namespace anyshard::worker {

StepTimes::Kind StepTimes::KindOf(const runner::Step& step) {
  Kind kind;
  uint64_t tokens = 0;
  uint64_t keys = 0;
  uint64_t rows = 1;
  for (const runner::Chunk& chunk : step.chunks) {
    kind.takes_adapter |= chunk.setup && chunk.setup->settings.adapter;
    kind.pools |= !chunk.pooled.empty();
    kind.traces |= chunk.trace;
    tokens += chunk.size();
    keys += chunk.size() * chunk.end();
    rows += chunk.logits ? chunk.size()
                         : chunk.targets.size() + chunk.draft +
                               chunk.proposals + (chunk.draws ? 1 : 0);
  }
  const auto bits = [](uint64_t count) {
    return static_cast<int>(std::bit_width(count));
  };
  kind.size = {bits(tokens), bits(keys), bits(rows)};
  kind.leading_bits = tokens >> std::max(0, bits(tokens) - 4);
  return kind;
}

std::optional<Clock::duration> StepTimes::Longest(
    const runner::Step& step) const {
  if (seconds_.empty()) return std::nullopt;
  const auto allow = [&](double seconds) {
    // Steps of one kind differ by a factor of up to two.
    return std::chrono::duration_cast<Clock::duration>(
        std::chrono::duration<double>(2 * stages_ * seconds));
  };
  const Kind kind = KindOf(step);
  if (const auto same = seconds_.find(kind); same != seconds_.end())
    return allow(same->second);
  double least = Seconds(std::chrono::hours(1));
  for (const auto& [other, seconds] : seconds_) {
    int doublings = 0;
    for (size_t i = 0; i < kind.size.size(); ++i)
      doublings = std::max(doublings, kind.size[i] - other.size[i]);
    least = std::min(least, std::ldexp(seconds, doublings));
  }
  return kWarmUp + allow(least);
}

void StepTimes::Record(const runner::Step& step, Clock::duration time) {
  // A slow step counts at once, and then fades.
  double& seconds = seconds_[KindOf(step)];
  seconds = std::max(Seconds(time), seconds / 2);
}

}  // namespace anyshard::worker
