#include "worker/process/stall_detector.h"

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace anyshard::worker {
namespace {

using std::chrono::seconds;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr StallDetector::Awaiting kWork = StallDetector::Awaiting::kWork;

// Runs `work` on a watched thread, and tells it when the test is over.
class Watched {
 public:
  Watched(StallDetector& stall_detector,
          const std::function<void(Watched&)>& work)
      : thread_([this, &stall_detector, work] {
          stall_detector.Attach();
          { const StallDetector::Pause pause(stall_detector, kWork); }
          work(*this);
        }) {
    begun_.wait(false);
  }
  ~Watched() {
    over_ = true;
    over_.notify_all();
    thread_.join();
  }

  void Block() {
    Begin();
    over_.wait(false);
  }
  void Spin() {
    Begin();
    while (!over_) {
    }
  }

 private:
  void Begin() {
    begun_ = true;
    begun_.notify_all();
  }

  std::atomic<bool> begun_ = false;
  std::atomic<bool> over_ = false;
  std::thread thread_;
};

Stall AwaitStall(StallDetector& stall_detector, Clock::duration least) {
  while (true) {
    const Stall stall = stall_detector.Sample(seconds(1)).value();
    if (stall.duration >= least) return stall;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void ExpectNoStall(StallDetector& stall_detector) {
  for (int sample = 0; sample < 50; ++sample)
    EXPECT_EQ(stall_detector.Sample(seconds(1)).value().duration, seconds(0));
}

TEST(StallDetectorTest, SleepingThreadStallsOnlyOnceItIsOfferedWork) {
  StallDetector stall_detector({});
  const Watched thread(stall_detector, [&](Watched& self) {
    const StallDetector::Pause pause(stall_detector, kWork);
    self.Block();
  });
  EXPECT_FALSE(stall_detector.Sample(seconds(9)).has_value());
  stall_detector.Offer();
  EXPECT_THAT(AwaitStall(stall_detector, seconds(5)).waiting_for, IsEmpty());
}

TEST(StallDetectorTest, BlockedThreadStallsUntilSomethingIsFinished) {
  StallDetector stall_detector({});
  const Watched thread(stall_detector, &Watched::Block);
  EXPECT_THAT(AwaitStall(stall_detector, seconds(5)).waiting_for, IsEmpty());
  stall_detector.Advance();
  EXPECT_EQ(stall_detector.Sample(seconds(1)).value().duration, seconds(0));
}

TEST(StallDetectorTest, ComputingIsProgress) {
  StallDetector stall_detector({});
  const Watched thread(stall_detector, &Watched::Spin);
  ExpectNoStall(stall_detector);
}

TEST(StallDetectorTest, WaitingForAHelperThatComputesIsProgress) {
  StallDetector stall_detector({});
  const Watched thread(stall_detector, [](Watched& self) {
    std::thread(&Watched::Spin, &self).join();
  });
  ExpectNoStall(stall_detector);
}

TEST(StallDetectorTest, EndlessLoopStalls) {
  StallDetector stall_detector({.busy = std::chrono::milliseconds(5)});
  const Watched thread(stall_detector, &Watched::Spin);
  EXPECT_THAT(AwaitStall(stall_detector, seconds(5)).waiting_for, IsEmpty());
}

TEST(StallDetectorTest, ExchangeStallsOnceItsBytesHaveHadTheirTime) {
  StallDetector stall_detector({.least_bytes_per_second = 100});
  const Watched thread(stall_detector, [&](Watched& self) {
    const int peers[] = {2, 5};
    const StallDetector::Exchange exchange(stall_detector, peers,
                                           /*bytes=*/400);
    self.Spin();  // Polling is no progress.
  });
  stall_detector.Sample(seconds(1));
  EXPECT_EQ(stall_detector.Sample(seconds(8)).value().duration, seconds(0));
  const Stall stall = stall_detector.Sample(seconds(3)).value();
  EXPECT_EQ(stall.duration, seconds(3));
  EXPECT_THAT(stall.waiting_for, ElementsAre(2, 5));
}

TEST(StallDetectorTest, ThreadIsBusyUntilItsLastBytesMustHaveArrived) {
  StallDetector stall_detector(
      {.least_bytes_per_second = 100, .echo = seconds(2)});
  const Watched thread(stall_detector, [&](Watched& self) {
    const int peers[] = {1};
    {
      const StallDetector::Exchange exchange(stall_detector, peers,
                                             /*bytes=*/400);
    }
    const StallDetector::Pause pause(stall_detector, kWork);
    self.Block();
  });
  stall_detector.Sample(seconds(1));
  EXPECT_EQ(stall_detector.Sample(seconds(5)).value().duration, seconds(0));
  EXPECT_FALSE(stall_detector.Sample(seconds(1)).has_value());
}

TEST(StallDetectorTest, WaitingForADeviceIsProgressUpToALimit) {
  StallDetector stall_detector({.unseen = seconds(60)});
  const Watched thread(stall_detector, &Watched::Block);
  ExpectNoStall(stall_detector);
  EXPECT_EQ(stall_detector.Sample(seconds(20)).value().duration, seconds(9));
}

TEST(StallDetectorTest, TaskOfADeviceStallsOnceItIsOverdue) {
  StallDetector stall_detector({.unseen = seconds(300)});
  const Watched thread(stall_detector, [&](Watched& self) {
    const int peers[] = {0, 2};
    const StallDetector::Task task(stall_detector, seconds(2), peers);
    self.Block();
  });
  stall_detector.Sample(seconds(1));
  EXPECT_EQ(stall_detector.Sample(seconds(2)).value().duration, seconds(0));
  const Stall stall = stall_detector.Sample(seconds(3)).value();
  EXPECT_EQ(stall.duration, seconds(3));
  EXPECT_THAT(stall.waiting_for, ElementsAre(0, 2));
}

TEST(StallDetectorTest, TaskMeansNothingWhereComputingCanBeSeen) {
  StallDetector stall_detector({});
  const Watched thread(stall_detector, [&](Watched& self) {
    const int peers[] = {1};
    const StallDetector::Task task(stall_detector, seconds(2), peers);
    self.Spin();
  });
  ExpectNoStall(stall_detector);
}

}  // namespace
}  // namespace anyshard::worker
