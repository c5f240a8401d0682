#include "worker/process/step_times.h"

#include <chrono>
#include <vector>

#include "gtest/gtest.h"

namespace anyshard::worker {
namespace {

using std::chrono::seconds;

runner::Step Prefill(int tokens, int position = 0) {
  return {.chunks = {
              {.position = position, .tokens = std::vector<int32_t>(tokens)}}};
}

TEST(StepTimesTest, KnowsNothingBeforeTheFirstStep) {
  EXPECT_FALSE(StepTimes(1).Longest(Prefill(1)).has_value());
}

TEST(StepTimesTest, AllowsALikeStepTwiceTheTimeForEachStage) {
  StepTimes times(/*stages=*/3);
  times.Record(Prefill(100), seconds(2));
  EXPECT_EQ(times.Longest(Prefill(103)), seconds(12));
}

TEST(StepTimesTest, ScalesToOtherSizesAndLetsThemWarmUp) {
  StepTimes times(1);
  times.Record(Prefill(64), seconds(1));
  EXPECT_EQ(times.Longest(Prefill(1)), StepTimes::kWarmUp + seconds(2));
  // It attends to 16 times as many keys.
  EXPECT_EQ(times.Longest(Prefill(64, 15 * 64)),
            StepTimes::kWarmUp + seconds(32));
}

TEST(StepTimesTest, LetsOneMoreTokenWarmUpOtherKernels) {
  StepTimes times(1);
  times.Record(Prefill(8), seconds(1));
  EXPECT_GT(times.Longest(Prefill(9)), StepTimes::kWarmUp);
}

TEST(StepTimesTest, ForgetsASlowStepByDegrees) {
  StepTimes times(1);
  times.Record(Prefill(8), seconds(16));
  for (const int longest : {16, 8, 4, 2, 2}) {
    times.Record(Prefill(8), seconds(1));
    EXPECT_EQ(times.Longest(Prefill(8)), seconds(longest));
  }
}

}  // namespace
}  // namespace anyshard::worker
