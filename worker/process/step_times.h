// How long a step on a GPU may take, by those that came before it.

#ifndef ANYSHARD_WORKER_PROCESS_STEP_TIMES_H_
#define ANYSHARD_WORKER_PROCESS_STEP_TIMES_H_

#include <array>
#include <chrono>
#include <compare>
#include <cstdint>
#include <map>
#include <optional>

#include "common/base/clock.h"
#include "worker/model/step.h"

namespace anyshard::worker {

class StepTimes {
 public:
  // A step unlike the earlier ones may have to load or compile kernels.
  static constexpr std::chrono::seconds kWarmUp{60};

  // A rank may wait for each of the other `stages` as long as it computes.
  explicit StepTimes(int stages) : stages_(stages) {}

  // None before the first step.
  std::optional<Clock::duration> Longest(const runner::Step& step) const;
  void Record(const runner::Step& step, Clock::duration time);

 private:
  // Steps of one kind run the same kernels, for about the same time.
  struct Kind {
    // The logarithms of what the time grows with: the tokens, the keys that
    // they attend to, and the rows of logits.
    std::array<int, 3> size = {};
    uint64_t leading_bits = 0;  // Of the tokens, by which kernels are chosen.
    bool takes_adapter = false;
    bool pools = false;
    bool traces = false;

    auto operator<=>(const Kind&) const = default;
  };

  static Kind KindOf(const runner::Step& step);

  const int stages_;
  std::map<Kind, double> seconds_;
};

}  // namespace anyshard::worker

#endif  // ANYSHARD_WORKER_PROCESS_STEP_TIMES_H_
