#include "coordinator/frontend/work_pool.h"

#include <atomic>

#include "gtest/gtest.h"

namespace anyshard::frontend {
namespace {

TEST(WorkPoolTest, RefusesWorkPastItsLimitAndFinishesTheRest) {
  Queue<bool> gate;
  std::atomic<int> done = 0;
  {
    WorkPool pool(1, 100);
    EXPECT_TRUE(pool.Post(60, [&] { gate.Pop(); }).ok());
    EXPECT_TRUE(absl::IsResourceExhausted(pool.Post(41, [&] { done += 10; })));
    EXPECT_TRUE(pool.Post(40, [&] { ++done; }).ok());
    gate.Push(true);
  }
  EXPECT_EQ(done, 1);
}

TEST(WorkPoolTest, AFinishedTaskMakesRoom) {
  Queue<bool> reached;
  WorkPool pool(1, 100);
  ASSERT_TRUE(pool.Post(100, [] {}).ok());
  ASSERT_TRUE(pool.Post(0, [&] { reached.Push(true); }).ok());
  reached.Pop();
  EXPECT_TRUE(pool.Post(100, [] {}).ok());
}

}  // namespace
}  // namespace anyshard::frontend
