#include <array>
#include <filesystem>

#include "absl/time/clock.h"
#include "tests/worker/net/ucx/rank_process.h"
#include "tests/worker/net/ucx/thread_ranks.h"

namespace anyshard::ucx {
namespace {

constexpr absl::Duration kShort = absl::Milliseconds(100);
// Elements in a message of one fragment, and in one that overfills a queue.
constexpr std::array<int64_t, 2> kCounts = {1024, 1 << 19};

std::jthread After(absl::Duration delay, std::function<void()> action) {
  return std::jthread([delay, action = std::move(action)] {
    absl::SleepFor(delay);
    action();
  });
}

absl::Status ReduceUntilError(UcxCollective& member, int size, int64_t count) {
  std::vector<double> data(count);
  for (;;) {
    RETURN_IF_ERROR(
        member.AllReduce({0, size}, DType::kF64, data.data(), count));
  }
}

class FailureTest : public testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(Ucx, FailureTest, testing::Bool(), TransportName);

TEST_P(FailureTest, ADeadlineNamesTheSilentRanksAndSticks) {
  ThreadRanks ranks(3, Loopback(GetParam(), kShort));
  ranks.ConnectAll();
  const absl::Status status = ReduceUntilError(ranks[1], 3, 1);
  EXPECT_TRUE(absl::IsDeadlineExceeded(status));
  EXPECT_THAT(status, FailsWith("no answer from ranks 0, 2 within 100ms"));
  float value = 0;
  EXPECT_EQ(ranks[1].AllReduce({1, 2}, DType::kF32, &value, 1), status);
  EXPECT_EQ(ranks[1].Send(0, &value, 4), status);
}

TEST_P(FailureTest, AbortEndsAWaitAndKeepsItsFirstReason) {
  for (const int64_t count : kCounts) {
    ThreadRanks ranks(2, Loopback(GetParam(), absl::InfiniteDuration()));
    ranks.ConnectAll();
    const absl::Status reason = absl::CancelledError("new plan");
    const std::jthread aborter = After(absl::Milliseconds(20), [&] {
      ranks[0].Abort(reason);
      ranks[0].Abort(absl::InternalError("late"));
    });
    EXPECT_EQ(ReduceUntilError(ranks[0], 2, count), reason);
    char byte = 0;
    EXPECT_EQ(ranks[0].Receive(1, &byte, 1), reason);
  }
}

TEST_P(FailureTest, AbortEndsAllStartedAllReduces) {
  ThreadRanks ranks(2, Loopback(GetParam(), absl::InfiniteDuration()));
  ranks.ConnectAll();
  const absl::Status reason = absl::CancelledError("new plan");
  const std::jthread aborter =
      After(absl::Milliseconds(20), [&] { ranks[0].Abort(reason); });
  {
    std::vector<double> data(kCounts[0] + kCounts[1]);
    EXPECT_OK(
        ranks[0].StartAllReduce({0, 2}, DType::kF64, data.data(), kCounts[0]));
    EXPECT_OK(ranks[0].StartAllReduce({0, 2}, DType::kF64, &data[kCounts[0]],
                                      kCounts[1]));
    EXPECT_EQ(ranks[0].AwaitAllReduces(1), reason);
  }
  EXPECT_EQ(ReduceUntilError(ranks[0], 2, 1), reason);
}

TEST_P(FailureTest, DestructionWaitsForNoStartedAllReduce) {
  float value = 0;
  ThreadRanks ranks(2, Loopback(GetParam(), absl::InfiniteDuration()));
  ranks.ConnectAll();
  EXPECT_OK(ranks[0].StartAllReduce({0, 2}, DType::kF32, &value, 1));
  ranks.members[0].reset();
  EXPECT_EQ(value, 0);
}

TEST_P(FailureTest, EpochsAbortedMidTransferLeakNoDescriptor) {
  const auto epoch = [&](int number) {
    ThreadRanks ranks(3, Loopback(GetParam()));
    ranks.ConnectAll();
    const std::jthread aborter = After(absl::Milliseconds(5 + number), [&] {
      for (auto& member : ranks.members) member->Abort(absl::AbortedError(""));
    });
    ranks.Run([&](int, UcxCollective& member) {
      EXPECT_FALSE(absl::IsDeadlineExceeded(
          ReduceUntilError(member, 3, kCounts[number % 2])));
    });
  };
  const auto descriptors = [] {
    return std::distance(std::filesystem::directory_iterator("/proc/self/fd"),
                         {});
  };
  epoch(0);
  const auto before = descriptors();
  for (int number = 1; number <= 10; ++number) epoch(number);
  EXPECT_EQ(descriptors(), before);
}

TEST_P(FailureTest, AKilledPeerIsReportedWithoutADeadline) {
  for (const int64_t count : kCounts) {
    RankProcess peer(GetParam(), count);
    ThreadRanks ranks(1, Loopback(GetParam()));
    ASSERT_OK(peer.Connect(ranks[0]));
    EXPECT_EQ(ranks[0].TransportTo(1), GetParam() ? "sysv" : "tcp");
    const std::jthread killer =
        After(absl::Milliseconds(30), [&] { peer.Kill(); });
    EXPECT_THAT(ReduceUntilError(ranks[0], 2, count),
                FailsWith("rank 0 lost its connection to rank 1"));
  }
}

TEST_P(FailureTest, AFrozenPeerRunsIntoTheDeadline) {
  for (const int64_t count : kCounts) {
    RankProcess peer(GetParam(), count);
    ThreadRanks ranks(1, Loopback(GetParam(), 3 * kShort));
    ASSERT_OK(peer.Connect(ranks[0]));
    const std::jthread freezer =
        After(absl::Milliseconds(30), [&] { peer.Freeze(); });
    EXPECT_THAT(ReduceUntilError(ranks[0], 2, count),
                FailsWith("no answer from rank 1"));
  }
}

TEST_P(FailureTest, ARankThatLeftDoesNotDisturbTheOthers) {
  ThreadRanks ranks(3, Loopback(GetParam()));
  ranks.ConnectAll();
  ranks.members.pop_back();
  ranks.Run([](int rank, UcxCollective& member) {
    if (rank == 1) absl::SleepFor(3 * kShort);
    float value = 1;
    EXPECT_OK(member.AllReduce({0, 2}, DType::kF32, &value, 1));
    EXPECT_EQ(value, 2);
  });
}

TEST_P(FailureTest, ConnectNamesTheRanksThatNeverCame) {
  ThreadRanks ranks(3, Loopback(GetParam()));
  EXPECT_THAT(ranks[0].Connect(0, ranks.addresses, std::array{1, 2}, kShort),
              FailsWith("rank 0 cannot reach ranks 1, 2"));
}

TEST_P(FailureTest, ConnectNamesARankThatIsGone) {
  ThreadRanks ranks(2, Loopback(GetParam()));
  ranks.members.pop_back();
  EXPECT_THAT(ranks[0].Connect(0, ranks.addresses, std::array{1}, 3 * kShort),
              FailsWith("rank 0 cannot reach rank 1"));
}

TEST_P(FailureTest, AbortEndsConnect) {
  ThreadRanks ranks(2, Loopback(GetParam()));
  const absl::Status reason = absl::CancelledError("new plan");
  const std::jthread aborter =
      After(absl::Milliseconds(20), [&] { ranks[0].Abort(reason); });
  EXPECT_EQ(ranks[0].Connect(0, ranks.addresses, std::array{1},
                             absl::InfiniteDuration()),
            reason);
}

TEST_P(FailureTest, AHugeSendWaitsForItsReceive) {
  ThreadRanks ranks(2, Loopback(GetParam(), kShort));
  ranks.ConnectAll();
  const std::string data(UcxCollective::kPieceBytes + 1, 'x');
  EXPECT_THAT(ranks[0].Send(1, data.data(), std::ssize(data)),
              FailsWith("no answer from rank 1"));
  EXPECT_EQ(ranks[0].bytes_sent(), 0);
}

TEST_P(FailureTest, AMessageOfAnotherSizeIsAnError) {
  for (const int expected : {3, 5}) {
    ThreadRanks ranks(2, Loopback(GetParam()));
    ranks.ConnectAll();
    std::array<char, 8> data = {};
    ASSERT_OK(ranks[0].Send(1, data.data(), 4));
    EXPECT_THAT(ranks[1].Receive(0, data.data(), expected),
                FailsWith(expected < 4 ? "rank 0, which sent more"
                                       : "rank 0, which sent fewer"));
  }
}

TEST(UcxMisuseTest, IsRefusedByName) {
  EXPECT_THAT(UcxCollective::Create({.interface = "absent0"}),
              FailsWith("no network interface \"absent0\""));

  ThreadRanks ranks(5, Loopback(false));
  float value = 0;
  EXPECT_THAT(ranks[0].AllReduce({0, 1}, DType::kF32, &value, 1),
              FailsWith("Connect has not been called"));
  EXPECT_THAT(ranks[1].Connect(1, ranks.addresses, std::array{5}, kShort),
              FailsWith("no rank 5"));
  ranks.addresses[0].pop_back();
  EXPECT_THAT(ranks[2].Connect(2, ranks.addresses, std::array{0}, kShort),
              FailsWith("rank 0: its address is malformed"));
  ASSERT_OK(ranks[3].Connect(3, ranks.addresses, {}, kShort));
  EXPECT_THAT(ranks[3].AllReduce({3, 4}, DType::kBF16, &value, 1),
              FailsWith("not BF16"));
  ASSERT_OK(ranks[4].Connect(4, ranks.addresses, {}, kShort));
  EXPECT_THAT(ranks[4].AllGather({0, 2}, &value, 4, &value),
              FailsWith("rank 4 is not in the group"));
}

}  // namespace
}  // namespace anyshard::ucx
