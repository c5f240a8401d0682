#include "worker/process/stall_detector.h"

#include <atomic>
#include <chrono>
#include <functional>
#include <thread>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace anyshard {
namespace {

using std::chrono::seconds;
using ::testing::ElementsAre;
using ::testing::IsEmpty;

constexpr Headway::Awaiting kWork = Headway::Awaiting::kWork;

// Runs `work` on a watched thread, and tells it when the test is over.
class Watched {
 public:
  Watched(Headway& headway, const std::function<void(Watched&)>& work)
      : thread_([this, &headway, work] {
          headway.Attach();
          { const Headway::Pause pause(headway, kWork); }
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

Stall AwaitStall(Headway& headway, Clock::duration least) {
  while (true) {
    const Stall stall = headway.Sample(seconds(1)).value();
    if (stall.duration >= least) return stall;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

void ExpectNoStall(Headway& headway) {
  for (int sample = 0; sample < 50; ++sample)
    EXPECT_EQ(headway.Sample(seconds(1)).value().duration, seconds(0));
}

TEST(HeadwayTest, SleepingThreadStallsOnlyOnceItIsOfferedWork) {
  Headway headway({});
  const Watched thread(headway, [&](Watched& self) {
    const Headway::Pause pause(headway, kWork);
    self.Block();
  });
  EXPECT_FALSE(headway.Sample(seconds(9)).has_value());
  headway.Offer();
  EXPECT_THAT(AwaitStall(headway, seconds(5)).waiting_for, IsEmpty());
}

TEST(HeadwayTest, BlockedThreadStallsUntilSomethingIsFinished) {
  Headway headway({});
  const Watched thread(headway, &Watched::Block);
  EXPECT_THAT(AwaitStall(headway, seconds(5)).waiting_for, IsEmpty());
  headway.Advance();
  EXPECT_EQ(headway.Sample(seconds(1)).value().duration, seconds(0));
}

TEST(HeadwayTest, ComputingIsProgress) {
  Headway headway({});
  const Watched thread(headway, &Watched::Spin);
  ExpectNoStall(headway);
}

TEST(HeadwayTest, WaitingForAHelperThatComputesIsProgress) {
  Headway headway({});
  const Watched thread(headway, [](Watched& self) {
    std::thread(&Watched::Spin, &self).join();
  });
  ExpectNoStall(headway);
}

TEST(HeadwayTest, EndlessLoopStalls) {
  Headway headway({.busy = std::chrono::milliseconds(5)});
  const Watched thread(headway, &Watched::Spin);
  EXPECT_THAT(AwaitStall(headway, seconds(5)).waiting_for, IsEmpty());
}

TEST(HeadwayTest, ExchangeStallsOnceItsBytesHaveHadTheirTime) {
  Headway headway({.least_bytes_per_second = 100});
  const Watched thread(headway, [&](Watched& self) {
    const int peers[] = {2, 5};
    const Headway::Exchange exchange(headway, peers, /*bytes=*/400);
    self.Spin();  // Polling is no progress.
  });
  headway.Sample(seconds(1));
  EXPECT_EQ(headway.Sample(seconds(8)).value().duration, seconds(0));
  const Stall stall = headway.Sample(seconds(3)).value();
  EXPECT_EQ(stall.duration, seconds(3));
  EXPECT_THAT(stall.waiting_for, ElementsAre(2, 5));
}

TEST(HeadwayTest, ThreadIsBusyUntilItsLastBytesMustHaveArrived) {
  Headway headway({.least_bytes_per_second = 100, .echo = seconds(2)});
  const Watched thread(headway, [&](Watched& self) {
    const int peers[] = {1};
    { const Headway::Exchange exchange(headway, peers, /*bytes=*/400); }
    const Headway::Pause pause(headway, kWork);
    self.Block();
  });
  headway.Sample(seconds(1));
  EXPECT_EQ(headway.Sample(seconds(5)).value().duration, seconds(0));
  EXPECT_FALSE(headway.Sample(seconds(1)).has_value());
}

TEST(HeadwayTest, WaitingForADeviceIsProgressUpToALimit) {
  Headway headway({.unseen = seconds(60)});
  const Watched thread(headway, &Watched::Block);
  ExpectNoStall(headway);
  EXPECT_EQ(headway.Sample(seconds(20)).value().duration, seconds(9));
}

}  // namespace
}  // namespace anyshard
