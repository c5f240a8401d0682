#include "coordinator/planner/deployment.h"

#include <vector>

#include "common/model/slicing.h"
#include "coordinator/planner/memory_model.h"
#include "tests/coordinator/test_model.h"
#include "tests/support/status_matchers.h"

namespace anyshard::planner {
namespace {

using ::testing::AllOf;
using ::testing::ElementsAre;

// One stage of all the workers, unless the options say more.
absl::StatusOr<Deployment> Deploy(const std::vector<v1::Registration>& workers,
                                  DeploymentOptions options = {}) {
  if (options.ranks() == 1)
    options.stage_widths = {static_cast<int>(workers.size())};
  return PlanDeployment(TestModel(), {}, options, workers);
}

std::vector<int> Threads(const absl::StatusOr<Deployment>& deployment) {
  std::vector<int> threads;
  for (const v1::ShardPlan& plan : deployment.value().shard_plans)
    threads.push_back(plan.threads());
  return threads;
}

int64_t BytesOf(const Deployment& deployment, int rank) {
  const RankPlan& plan = deployment.plan.ranks[rank];
  return plan.weight_bytes + plan.kv_bytes_per_token * model::kPageTokens *
                                 deployment.capacity.pages();
}

TEST(DeploymentTest, RanksShareTheCoresOfTheirMachine) {
  EXPECT_THAT(
      Threads(Deploy({WorkerOn("a", 9), WorkerOn("b", 6), WorkerOn("a", 9)})),
      ElementsAre(4, 6, 4));
  EXPECT_THAT(Threads(Deploy(std::vector(3, WorkerOn("a", 2)))),
              ElementsAre(1, 1, 1));
  EXPECT_THAT(Threads(Deploy({WorkerOn("a"), WorkerOn("b")}, {.threads = 3})),
              ElementsAre(3, 3));
}

TEST(DeploymentTest, TablesBesideAGpuNeedRoomOnItsHost) {
  model::ModelSpec model = TestModel();
  model.blocks.insert(model.blocks.end() - 1,
                      {.kind = model::BlockKind::kNgramTable,
                       .parameters = model::NgramTable{.width = 512},
                       .layer = model.layers - 1,
                       .owned = {"rows", 8 << 20},
                       .use = 0});
  const auto deploy = [&](int64_t host_bytes, bool integrated = false) {
    std::vector workers = {WorkerOn("a"), WorkerOn("b")};
    for (v1::Registration& worker : workers) {
      worker.set_memory_bytes(host_bytes);
      worker.mutable_gpu()->set_total_bytes(int64_t{7} << 30);
      worker.mutable_gpu()->set_free_bytes(int64_t{7} << 30);
      worker.mutable_gpu()->set_integrated(integrated);
    }
    return PlanDeployment(model, {}, {.stage_widths = {2}}, workers);
  };
  EXPECT_EQ(deploy(int64_t{5} << 30).value().plan.ranks[0].table_bytes,
            int64_t{4} << 30);
  EXPECT_THAT(deploy(int64_t{4} << 30),
              FailsWith("no room for the n-gram tables"));
  // Weights and tables would each fit in 7 GiB, but not together.
  EXPECT_THAT(deploy(int64_t{7} << 30, /*integrated=*/true),
              FailsWith("are missing"));
}

TEST(DeploymentTest, RecurrentStateSharesMemoryWithTheCache) {
  model::ModelSpec model = TestModel();
  model::BlockSpec& block = model.blocks[2];
  block.owned_state = (16 << 20) / block.owned.units;
  const int64_t state = model::StateBytes(block, {0, block.owned.units});
  const auto deploy = [&](int64_t states, DeploymentOptions options) {
    v1::Registration worker = WorkerOn("a");
    worker.set_memory_bytes(
        ReservedBytes(model, options)[0] +
        MakePlan(model, BasePlanRequest(model, options).value())
            ->ranks[0]
            .weight_bytes +
        states * state + state / 2);
    options.memory_utilization = 1;
    const Deployment deployment =
        PlanDeployment(model, {}, options, {&worker, 1}).value();
    const v1::Capacity& capacity = deployment.capacity;
    EXPECT_LE(BytesOf(deployment, 0) +
                  (capacity.slots() + capacity.snapshots()) * state,
              *deployment.plan.ranks[0].memory_bytes);
    return std::vector{capacity.slots(), capacity.snapshots()};
  };
  EXPECT_THAT(deploy(1000, {}), ElementsAre(256, 32));
  EXPECT_THAT(deploy(39, {}), ElementsAre(15, 5));
  EXPECT_THAT(deploy(39, {.max_num_seqs = 4}), ElementsAre(4, 16));
  EXPECT_THAT(deploy(39, {.state_snapshots = 0}), ElementsAre(20, 0));
  EXPECT_THAT(deploy(1, {}), ElementsAre(1, 0));
  EXPECT_EQ(Deploy({WorkerOn("a")}).value().capacity.snapshots(), 0);
}

TEST(DeploymentTest, SpinsOnlyWithinTheCpuQuota) {
  const auto spins = [](int ranks, int threads) {
    v1::Registration worker = WorkerOn("a", 2);
    worker.set_cpus(4);  // Two hardware threads in each core.
    return Deploy(std::vector(ranks, worker), {.threads = threads})
        .value()
        .shard_plans[0]
        .may_spin();
  };
  EXPECT_TRUE(spins(1, 0));
  EXPECT_TRUE(spins(4, 0));
  EXPECT_TRUE(spins(2, 2));
  EXPECT_FALSE(spins(5, 0));
  EXPECT_FALSE(spins(1, 5));
  EXPECT_FALSE(spins(2, 3));
}

TEST(DeploymentTest, CrowdedMachineDoesNotStopOthersFromSpinning) {
  ASSERT_OK_AND_ASSIGN(
      const Deployment deployment,
      Deploy({WorkerOn("a", 1), WorkerOn("a", 1), WorkerOn("b", 1)}));
  EXPECT_FALSE(deployment.shard_plans[0].may_spin());
  EXPECT_TRUE(deployment.shard_plans[2].may_spin());
}

TEST(DeploymentTest, WorkFollowsCores) {
  ASSERT_OK_AND_ASSIGN(const Deployment deployment,
                       Deploy({WorkerOn("a", 12), WorkerOn("b", 4)}));
  EXPECT_NEAR(static_cast<double>(deployment.plan.ranks[0].weight_bytes) /
                  static_cast<double>(deployment.plan.ranks[1].weight_bytes),
              3, 0.1);
}

TEST(DeploymentTest, RanksShareTheMemoryOfTheirMachine) {
  const v1::Registration worker = WorkerOn("a", 8, 32 * kGiB);
  ASSERT_OK_AND_ASSIGN(const Deployment deployment,
                       Deploy({worker, worker}, {.memory_utilization = 0.5}));
  const int64_t total = BytesOf(deployment, 0) + BytesOf(deployment, 1);
  EXPECT_LT(total, 16 * kGiB);
  EXPECT_GT(total, 15 * kGiB);
}

TEST(DeploymentTest, WorkersShareCoresOnlyWithThoseOnTheSameCpus) {
  const auto on = [](const char* machine, const char* cpu_set) {
    v1::Registration worker = WorkerOn(machine, 8);
    worker.set_cpu_set(cpu_set);
    worker.set_cpu_set_size(8);
    return worker;
  };
  // Pinned to a socket each; then in containers with only a memory limit.
  EXPECT_EQ(Threads(Deploy({on("a", "0-7"), on("a", "8-15")})),
            (std::vector{8, 8}));
  EXPECT_EQ(Threads(Deploy({on("a", "0-7"), on("b", "0-7")})),
            (std::vector{4, 4}));
  v1::Registration modest = on("b", "0-7");
  modest.set_threads(3);
  EXPECT_EQ(Threads(Deploy({on("a", "0-7"), modest})), (std::vector{4, 3}));
}

TEST(DeploymentTest, LatecomerDoesNotCountItsNeighboursWeightsAsTaken) {
  ASSERT_OK_AND_ASSIGN(
      const Deployment deployment,
      Deploy({WorkerOn("a", 8, 12 * kGiB), WorkerOn("a", 8, 7 * kGiB)}));
  EXPECT_EQ(deployment.capacity.context_tokens(), 32768);
}

TEST(DeploymentTest, SmallMachineGetsLessThanItsCoresWouldEarn) {
  ASSERT_OK_AND_ASSIGN(const Deployment deployment,
                       Deploy({WorkerOn("a", 8, 2 * kGiB), WorkerOn("b")}));
  EXPECT_LT(BytesOf(deployment, 0), 2 * kGiB);
  EXPECT_EQ(deployment.capacity.context_tokens(), 32768);
}

TEST(DeploymentTest, ContextIsTheLongestThatFits) {
  const auto context = [](const DeploymentOptions& options) {
    return Deploy({WorkerOn("a")}, options).value().capacity.context_tokens();
  };
  EXPECT_EQ(context({}), 32768);
  EXPECT_EQ(context({.max_model_len = 1000}), 1000);
  EXPECT_EQ(context({.kv_cache_bytes = kGiB}), 16384);
  EXPECT_EQ(context({.float32 = true, .kv_cache_bytes = kGiB}), 8192);
}

TEST(DeploymentTest, CacheIsNoLargerThanItsSequencesCanUse) {
  ASSERT_OK_AND_ASSIGN(
      const Deployment deployment,
      Deploy({WorkerOn("a")}, {.max_model_len = 160, .max_num_seqs = 3}));
  EXPECT_GE(deployment.capacity.pages(), 3 * 10);
  EXPECT_LE(deployment.capacity.pages(), 3 * 11);
}

// Each of the 16 layers takes 64 KiB for a page. The first `layers` get a
// window of 1,024, for which a sequence needs 97 pages with steps of 512
// tokens.
absl::StatusOr<Deployment> DeployWindows(int layers,
                                         const DeploymentOptions& options) {
  model::ModelSpec model = TestModel();
  for (model::BlockSpec& block : model.blocks) {
    if (block.cache.width > 0 && block.layer < layers)
      block.cache.window = 1024;
  }
  const v1::Registration worker = WorkerOn("a");
  return PlanDeployment(model, {}, options, {&worker, 1});
}

// The context, and then the pages of each pool.
std::vector<int> PoolsOf(int layers, const DeploymentOptions& options) {
  const Deployment deployment = DeployWindows(layers, options).value();
  EXPECT_LE(CacheBytesOf(deployment.plan.ranks[0], deployment.capacity),
            options.kv_cache_bytes);
  std::vector<int> sizes = {deployment.capacity.context_tokens()};
  for (const v1::CacheGroup& group : deployment.capacity.groups())
    sizes.push_back(group.pages());
  return sizes;
}

TEST(DeploymentTest, WindowsHoldAnyContextInABoundedCache) {
  EXPECT_THAT(PoolsOf(16, {.kv_cache_bytes = 97 * kMiB}),
              ElementsAre(32768, 97));
  EXPECT_THAT(PoolsOf(16, {.kv_cache_bytes = 96 * kMiB}),
              ElementsAre(1536, 96));
  EXPECT_THAT(PoolsOf(16, {.max_num_seqs = 2, .kv_cache_bytes = kGiB}),
              ElementsAre(32768, 2 * 98));
  EXPECT_FALSE(DeployWindows(16, {}).value().plan.context_tokens);
}

TEST(DeploymentTest, PoolsAreEqualUnlessTheContextNeedsOtherwise) {
  EXPECT_THAT(PoolsOf(12, {.max_model_len = 8000, .kv_cache_bytes = kGiB}),
              ElementsAre(8000, 1024, 1024));
  EXPECT_THAT(PoolsOf(12, {.kv_cache_bytes = kGiB}),
              ElementsAre(32768, 2048, (16384 - 4 * 2048) / 12));
  // The windows keep half of their even share, unless the user wants it.
  EXPECT_THAT(PoolsOf(12, {.kv_cache_bytes = 600 * kMiB}),
              ElementsAre(1500 * 16, 1500, 300));
  EXPECT_THAT(
      PoolsOf(12, {.max_model_len = 32768, .kv_cache_bytes = 600 * kMiB}),
      ElementsAre(32768, 2048, (9600 - 4 * 2048) / 12));
  EXPECT_THAT(
      DeployWindows(12, {.max_model_len = 32768, .kv_cache_bytes = 500 * kMiB}),
      FailsWith("room for 27344 tokens"));
}

TEST(DeploymentTest, RefusesAContextThatCannotBeHad) {
  EXPECT_THAT(Deploy({WorkerOn("a")}, {.max_model_len = 32769}),
              AllOf(FailsWith("--max-model-len"), FailsWith("32768")));
  EXPECT_THAT(
      Deploy({WorkerOn("a")}, {.max_model_len = 20000, .kv_cache_bytes = kGiB}),
      AllOf(FailsWith("16384"), FailsWith("lower --max-model-len")));
}

TEST(DeploymentTest, SuggestsTheMildestQuantizationThatFits) {
  EXPECT_THAT(Deploy({WorkerOn("a", 8, 6 * kGiB)}),
              FailsWith("fits with --quantization int8"));
  EXPECT_THAT(Deploy({WorkerOn("a", 8, 3 * kGiB)}),
              FailsWith("fits with --quantization int4"));
  EXPECT_THAT(Deploy({WorkerOn("a", 8, 2 * kGiB)}),
              FailsWith("add memory or machines"));
}

}  // namespace
}  // namespace anyshard::planner
