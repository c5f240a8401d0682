#include "common/base/executor.h"

#include <atomic>
#include <string>

#include "common/base/queue.h"
#include "gtest/gtest.h"

namespace anyshard {
namespace {

TEST(ExecutorTest, RefusesWorkPastItsLimitAndFinishesTheRest) {
  Queue<bool> gate;
  std::atomic<int> done = 0;
  {
    Executor pool(1, 100);
    EXPECT_TRUE(pool.TryPost(60, [&] { gate.Pop(); }).ok());
    EXPECT_TRUE(
        absl::IsResourceExhausted(pool.TryPost(41, [&] { done += 10; })));
    EXPECT_TRUE(pool.TryPost(40, [&] { ++done; }).ok());
    gate.Push(true);
  }
  EXPECT_EQ(done, 1);
}

TEST(ExecutorTest, AFinishedTaskMakesRoom) {
  Queue<bool> reached;
  Executor pool(1, 100);
  ASSERT_TRUE(pool.TryPost(100, [] {}).ok());
  ASSERT_TRUE(pool.TryPost(0, [&] { reached.Push(true); }).ok());
  reached.Pop();
  EXPECT_TRUE(pool.TryPost(100, [] {}).ok());
}

TEST(ExecutorTest, RunsTasksAsTheyBecomeDue) {
  std::string order;
  Queue<TimePoint> ran;
  Executor thread(1);
  TimePoint due;
  thread.Post([&] {
    thread.Post([&] { order += 'a'; });
    thread.Post([&] { order += 'b'; });
    thread.PostAt(Clock::now() + std::chrono::hours(1), [&] { order += 'x'; });
    due = Clock::now() + std::chrono::milliseconds(20);
    thread.PostAt(due, [&] {
      order += 'c';
      ran.Push(Clock::now());
      thread.Post([&] { order += 'd'; });
    });
  });
  const TimePoint time = ran.Pop();
  thread.Stop();
  EXPECT_GE(time, due);
  EXPECT_EQ(order, "abcd");
}

}  // namespace
}  // namespace anyshard
