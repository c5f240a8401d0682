#include "common/host/numa.h"

#include <cstdlib>
#include <numeric>
#include <vector>

#include "common/host/numa_placement.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace anyshard::host {
namespace {

using ::testing::ElementsAre;
using ::testing::FieldsAre;
using ::testing::IsEmpty;
using Cpus = std::vector<int>;

// As Linux numbers them: the second threads of all cores come last.
constexpr char kTwoSockets[] =
    "pack:2 [numa(memory=1GB)] core:2 pu:2(indexes=0,4,1,5,2,6,3,7)";

Cpus Numbers(int begin, int end) {
  Cpus cpus(end - begin);
  std::iota(cpus.begin(), cpus.end(), begin);
  return cpus;
}

std::vector<NumaNode> Read(const char* machine, const Cpus& affinity) {
  setenv("HWLOC_SYNTHETIC", machine, /*overwrite=*/1);
  std::vector<NumaNode> nodes = ReadNumaNodes(affinity);
  unsetenv("HWLOC_SYNTHETIC");
  return nodes;
}

std::vector<NumaNode> NodesWith(const std::vector<int>& cores) {
  std::vector<NumaNode> nodes;
  int next = 0;
  for (const int count : cores) {
    nodes.push_back(
        {static_cast<int>(nodes.size()), Numbers(next, next + count), count});
    next += count;
  }
  return nodes;
}

TEST(NumaTest, TwoSocketsWithSmt) {
  const std::vector<NumaNode> nodes = Read(kTwoSockets, Numbers(0, 8));
  const Cpus first = {0, 1, 4, 5};
  const Cpus second = {2, 3, 6, 7};
  ASSERT_THAT(nodes, ElementsAre(FieldsAre(0, first, 2, true),
                                 FieldsAre(1, second, 2, true)));
  EXPECT_THAT(CpusOfRanks(nodes, {.count = 1}), IsEmpty());
  EXPECT_THAT(NodesToInterleave(nodes), ElementsAre(0, 1));
  EXPECT_THAT(CpusOfRanks(nodes, {.count = 2}), ElementsAre(first, second));
  EXPECT_THAT(CpusOfRanks(nodes, {.count = 3}),
              ElementsAre(first, first, second));
  EXPECT_THAT(CpusOfRanks(nodes, {.count = 4}),
              ElementsAre(first, first, second, second));
}

TEST(NumaTest, StaysWithinTheAffinityMask) {
  EXPECT_THAT(CpusOfRanks(Read(kTwoSockets, {0, 2, 3, 4}), {.count = 3}),
              ElementsAre(Cpus{0, 4}, Cpus{2, 3}, Cpus{2, 3}));
  const std::vector<NumaNode> one = Read(kTwoSockets, {2, 3, 6});
  EXPECT_THAT(one, ElementsAre(FieldsAre(1, Cpus{2, 3, 6}, 2, true)));
  EXPECT_THAT(CpusOfRanks(one, {.count = 2}), IsEmpty());
  EXPECT_THAT(NodesToInterleave(one), IsEmpty());
}

TEST(NumaTest, NodesWithoutCpusAreLeftOut) {
  const char* const hbm =
      "pack:2 [numa(memory=1GB indexes=0,2,1,3)] [numa(memory=1GB)] core:2 "
      "pu:1";
  EXPECT_THAT(Read(hbm, Numbers(0, 4)),
              ElementsAre(FieldsAre(0, Cpus{0, 1}, 2, true),
                          FieldsAre(1, Cpus{2, 3}, 2, true)));
  const std::vector<NumaNode> expanded =
      Read("pack:1 [numa(memory=1GB)] [numa(memory=1GB)] core:4 pu:1",
           Numbers(0, 4));
  EXPECT_THAT(expanded, ElementsAre(FieldsAre(0, Numbers(0, 4), 4, true)));
}

TEST(NumaTest, NodesWithoutMemoryGiveOnlyTheirCpus) {
  std::vector<NumaNode> nodes = NodesWith({2, 2, 2, 2});
  nodes[1].has_memory = nodes[3].has_memory = false;
  EXPECT_THAT(NodesToInterleave(nodes), ElementsAre(0, 2));
  EXPECT_THAT(CpusOfRanks(nodes, {.count = 2}),
              ElementsAre(Numbers(0, 4), Numbers(4, 8)));
  nodes.resize(2);
  EXPECT_THAT(NodesToInterleave(nodes), IsEmpty());
  EXPECT_THAT(Read("pack:2 [numa(memory=0)] core:1 pu:1", {0, 1}),
              ElementsAre(FieldsAre(0, Cpus{0}, 1, false),
                          FieldsAre(1, Cpus{1}, 1, false)));
}

TEST(NumaTest, FewRanksGetEvenRunsOfWholeNodes) {
  EXPECT_THAT(CpusOfRanks(NodesWith({2, 2, 2, 2, 2, 2}), {.count = 2}),
              ElementsAre(Numbers(0, 6), Numbers(6, 12)));
  EXPECT_THAT(CpusOfRanks(NodesWith({8, 2, 2, 4}), {.count = 2}),
              ElementsAre(Numbers(0, 8), Numbers(8, 16)));
  EXPECT_THAT(CpusOfRanks(NodesWith({1, 1, 1, 16}), {.count = 3}),
              ElementsAre(Numbers(0, 2), Numbers(2, 3), Numbers(3, 19)));
}

TEST(NumaTest, LargerNodesGetMoreRanks) {
  const Cpus large = Numbers(2, 8);
  EXPECT_THAT(CpusOfRanks(NodesWith({2, 6}), {.count = 4}),
              ElementsAre(Numbers(0, 2), large, large, large));
}

TEST(NumaTest, ThreadsThatWouldCrowdANodeStayUnbound) {
  const std::vector<NumaNode> nodes =
      Read("pack:2 [numa(memory=1GB)] core:6 pu:2", Numbers(0, 24));
  EXPECT_EQ(CpusOfRanks(nodes, {.count = 3, .threads = 3}).size(), 3);
  // The machine has a core for each of these, and the first node has not.
  EXPECT_THAT(CpusOfRanks(nodes, {.count = 3, .threads = 4}), IsEmpty());
  EXPECT_EQ(CpusOfRanks(nodes, {.count = 2, .threads = 12}).size(), 2);
  EXPECT_THAT(CpusOfRanks(nodes, {.count = 2, .threads = 13}), IsEmpty());
}

}  // namespace
}  // namespace anyshard::host
