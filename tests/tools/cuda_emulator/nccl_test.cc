#include <nccl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cstdlib>
#include <functional>
#include <thread>

#include "tests/tools/cuda_emulator/fixture.h"

namespace anyshard::emulator {
namespace {

using testing::Each;
using testing::ElementsAre;
using Floats = std::vector<float>;

struct Rank {
  // Waits until the call that gave `state` is no longer in progress.
  ncclResult_t Await(ncclResult_t state) const {
    while (state == ncclInProgress) {
      EXPECT_EQ(ncclCommGetAsyncError(comm, &state), ncclSuccess);
      std::this_thread::yield();
    }
    return state;
  }

  ncclResult_t StartToJoin(ncclUniqueId id, int ranks, int device) {
    EXPECT_EQ(cudaSetDevice(device), cudaSuccess);
    EXPECT_EQ(cudaStreamCreate(&stream), cudaSuccess);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    return ncclCommInitRankConfig(&comm, ranks, id, number, &config);
  }

  ncclResult_t Sum(float* data, size_t count) const {
    return Await(
        ncclAllReduce(data, data, count, ncclFloat, ncclSum, comm, stream));
  }

  // Waits until the stream is done or the communicator has failed.
  ncclResult_t Drain() const {
    ncclResult_t state = ncclSuccess;
    while (state == ncclSuccess && cudaStreamQuery(stream) == cudaErrorNotReady)
      state = Await(ncclInProgress);
    return state;
  }

  int number;
  ncclComm_t comm = nullptr;
  cudaStream_t stream = nullptr;
};

class EmulatedNcclTest : public EmulatorTest {
 protected:
  EmulatedNcclTest() { EXPECT_EQ(ncclGetUniqueId(&id), ncclSuccess); }

  void OnThreads(int ranks, const std::function<void(Rank&)>& body) {
    std::vector<std::jthread> threads;
    for (int i = 0; i < ranks; ++i) {
      threads.emplace_back([&, i] {
        Rank rank = {i};
        ASSERT_EQ(rank.Await(rank.StartToJoin(id, ranks, i)), ncclSuccess);
        body(rank);
        EXPECT_EQ(ncclCommAbort(rank.comm), ncclSuccess);
      });
    }
  }

  ncclUniqueId id;
};

TEST_F(EmulatedNcclTest, ReducesAndGathers) {
  OnThreads(3, [](Rank& rank) {
    // More than a socket holds.
    const DeviceArray<float> large(Floats(150'000, 1 << rank.number));
    ASSERT_EQ(rank.Sum(large.data(), 150'000), ncclSuccess);
    EXPECT_EQ(large.Read(), Floats(150'000, 7));

    const DeviceArray<float> all(Floats(3, rank.number));
    ASSERT_EQ(rank.Await(ncclAllGather(all.data() + rank.number, all.data(), 1,
                                       ncclFloat, rank.comm, rank.stream)),
              ncclSuccess);
    EXPECT_THAT(all.Read(), ElementsAre(0, 1, 2));
  });
}

TEST_F(EmulatedNcclTest, OrderOfASumDependsOnThePlaceButNotOnTheRank) {
  OnThreads(3, [](Rank& rank) {
    const DeviceArray<float> data(Floats(3, Floats{1, 1e9, -1e9}[rank.number]));
    ASSERT_EQ(rank.Sum(data.data(), 3), ncclSuccess);
    EXPECT_THAT(data.Read(), ElementsAre(0, 1, 0));
  });
}

TEST_F(EmulatedNcclTest, SendsInARingNeedAGroup) {
  OnThreads(3, [](Rank& rank) {
    const DeviceArray<float> data(Floats(2, rank.number));
    const int before = (rank.number + 2) % 3;
    const auto send = [&] {
      return ncclSend(data.data(), 1, ncclFloat, (rank.number + 1) % 3,
                      rank.comm, rank.stream);
    };
    ASSERT_EQ(ncclGroupStart(), ncclSuccess);
    ASSERT_EQ(send(), ncclSuccess);
    ASSERT_EQ(
        ncclRecv(data.data() + 1, 1, ncclFloat, before, rank.comm, rank.stream),
        ncclSuccess);
    ASSERT_EQ(rank.Await(ncclGroupEnd()), ncclSuccess);
    EXPECT_THAT(data.Read(), ElementsAre(rank.number, before));

    ASSERT_EQ(rank.Await(send()), ncclSuccess);
    EXPECT_EQ(cudaStreamQuery(rank.stream), cudaErrorNotReady);
    EXPECT_EQ(ncclCommAbort(std::exchange(rank.comm, nullptr)), ncclSuccess);
    EXPECT_EQ(cudaStreamQuery(rank.stream), cudaSuccess);
  });
}

TEST_F(EmulatedNcclTest, SplitsByColorAndKey) {
  OnThreads(3, [](Rank& whole) {
    Rank part = whole;
    ASSERT_EQ(whole.Await(ncclCommSplit(
                  whole.comm, whole.number == 1 ? NCCL_SPLIT_NOCOLOR : 4,
                  -whole.number, &part.comm, nullptr)),
              ncclSuccess);
    ASSERT_EQ(part.comm == nullptr, whole.number == 1);
    if (part.comm == nullptr) return;
    ASSERT_EQ(ncclCommUserRank(part.comm, &part.number), ncclSuccess);
    EXPECT_EQ(part.number, whole.number == 0 ? 1 : 0);
    const DeviceArray<float> data(Floats(1, 1 << whole.number));
    ASSERT_EQ(part.Sum(data.data(), 1), ncclSuccess);
    EXPECT_THAT(data.Read(), ElementsAre(5));
    EXPECT_EQ(ncclCommDestroy(part.comm), ncclSuccess);
  });
}

TEST_F(EmulatedNcclTest, GraphsReplayCollectivesAndDelayAnAbort) {
  OnThreads(2, [](Rank& rank) {
    const DeviceArray<float> data(Floats{1});
    const cudaGraphExec_t executable = Capture(
        rank.stream, [&] { EXPECT_EQ(rank.Sum(data.data(), 1), ncclSuccess); });
    for (int i = 0; i < 3; ++i)
      ASSERT_EQ(cudaGraphLaunch(executable, rank.stream), cudaSuccess);
    EXPECT_THAT(data.Read(), ElementsAre(8));

    std::atomic<bool> destroying = false;
    const std::jthread aborter([&, comm = std::exchange(rank.comm, nullptr)] {
      EXPECT_EQ(ncclCommAbort(comm), ncclSuccess);
      EXPECT_TRUE(destroying);
    });
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    destroying = true;
    EXPECT_EQ(cudaGraphExecDestroy(executable), cudaSuccess);
  });
}

TEST_F(EmulatedNcclTest, ReportsMismatchedCallsAndAnAbortLeavesGarbage) {
  OnThreads(2, [](Rank& rank) {
    const DeviceArray<float> data(Floats{1, 2});
    ASSERT_EQ(rank.Sum(data.data(), 1 + rank.number), ncclSuccess);
    EXPECT_REFUSED(rank.Drain(), ncclInvalidUsage,
                   "an all-reduce of 2 float32");
    EXPECT_EQ(cudaStreamQuery(rank.stream), cudaErrorNotReady);
    EXPECT_EQ(ncclCommAbort(std::exchange(rank.comm, nullptr)), ncclSuccess);
    EXPECT_THAT(data.Read()[0], testing::IsNan());
  });
}

TEST_F(EmulatedNcclTest, ReportsACollectiveThatOnlySomeRanksCaptured) {
  OnThreads(2, [](Rank& rank) {
    const DeviceArray<float> data(Floats{1});
    const auto sum = [&] { EXPECT_EQ(rank.Sum(data.data(), 1), ncclSuccess); };
    if (rank.number == 0) {
      sum();
    } else {
      const cudaGraphExec_t graph = Capture(rank.stream, sum);
      EXPECT_EQ(cudaGraphLaunch(graph, rank.stream), cudaSuccess);
      EXPECT_EQ(cudaGraphExecDestroy(graph), cudaSuccess);
    }
    EXPECT_REFUSED(rank.Drain(), ncclInvalidUsage, "in a graph");
    EXPECT_EQ(ncclCommAbort(std::exchange(rank.comm, nullptr)), ncclSuccess);
  });
}

TEST_F(EmulatedNcclTest, RefusesWrongCalls) {
  Rank rank = {0};
  EXPECT_REFUSED(ncclCommInitRank(&rank.comm, 1, {}, 0), ncclInvalidArgument,
                 "not from ncclGetUniqueId");
  EXPECT_REFUSED(ncclCommInitRank(&rank.comm, 1, id, 1), ncclInvalidArgument,
                 "no rank 1");
  ncclConfig_t blank = {};
  EXPECT_REFUSED(ncclCommInitRankConfig(&rank.comm, 1, id, 0, &blank),
                 ncclInvalidArgument, "INITIALIZER");
  EXPECT_REFUSED(ncclGroupEnd(), ncclInvalidUsage, "no group");

  const DeviceArray<float> data(4);
  ASSERT_EQ(rank.StartToJoin(id, 1, 0), ncclInProgress);
  EXPECT_REFUSED(rank.Sum(data.data(), 1), ncclInvalidArgument,
                 "still in progress");
  ASSERT_EQ(rank.Await(ncclInProgress), ncclSuccess);
  float host = 0;
  EXPECT_REFUSED(rank.Sum(&host, 1), ncclInvalidArgument,
                 "not within an allocation");
  EXPECT_REFUSED(rank.Sum(data.data(), 5), ncclInvalidArgument,
                 "not within an allocation");
  EXPECT_REFUSED(ncclAllGather(data.data() + 1, data.data(), 2, ncclFloat,
                               rank.comm, stream),
                 ncclInvalidArgument, "overlap");
  EXPECT_REFUSED(ncclSend(data.data(), 1, ncclFloat, 1, rank.comm, stream),
                 ncclInvalidArgument, "no rank 1");
  ASSERT_EQ(ncclCommAbort(rank.comm), ncclSuccess);
  EXPECT_REFUSED(rank.Sum(data.data(), 1), ncclInvalidArgument,
                 "no such communicator");
}

TEST_F(EmulatedNcclTest, RefusesTwoRanksOnOneGpuOfOneHost) {
  for (const char* second_host : {"a", "b"}) {
    ASSERT_EQ(ncclGetUniqueId(&id), ncclSuccess);
    Rank ranks[] = {{0}, {1}};
    for (Rank& rank : ranks) {
      setenv("NCCL_HOSTID", rank.number == 0 ? "a" : second_host, 1);
      ASSERT_EQ(rank.StartToJoin(id, 2, 0), ncclInProgress);
    }
    unsetenv("NCCL_HOSTID");
    ncclResult_t states[] = {ncclInProgress, ncclInProgress};
    while (states[0] == ncclInProgress || states[1] == ncclInProgress) {
      for (const int i : {0, 1})
        ASSERT_EQ(ncclCommGetAsyncError(ranks[i].comm, &states[i]),
                  ncclSuccess);
    }
    EXPECT_THAT(states,
                Each(*second_host == 'a' ? ncclInvalidUsage : ncclSuccess));
    for (const Rank& rank : ranks)
      EXPECT_EQ(ncclCommAbort(rank.comm), ncclSuccess);
  }
}

TEST_F(EmulatedNcclTest, WorksBetweenProcessesUntilOneDies) {
  const pid_t child = fork();
  ASSERT_GE(child, 0);
  Rank rank = {child == 0 ? 1 : 0};
  EXPECT_EQ(rank.Await(rank.StartToJoin(id, 2, rank.number)), ncclSuccess);
  const DeviceArray<float> data(Floats(1, 1 + rank.number));
  EXPECT_EQ(rank.Sum(data.data(), 1), ncclSuccess);
  EXPECT_THAT(data.Read(), ElementsAre(3));
  if (child == 0) _exit(HasFailure());

  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  EXPECT_REFUSED(rank.Await(ncclInProgress), ncclRemoteError,
                 "rank 1 has gone");
  EXPECT_EQ(ncclCommAbort(rank.comm), ncclSuccess);
}

}  // namespace
}  // namespace anyshard::emulator
