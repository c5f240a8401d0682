#include "coordinator/planner/machine_shares.h"

#include <vector>

#include "tests/coordinator/test_model.h"
#include "tests/support/status_matchers.h"

namespace anyshard::planner {
namespace {

v1::Registration GpuWorker(const std::string& uuid, int64_t total, int64_t free,
                           int64_t bytes_per_second = 0) {
  v1::Registration worker = WorkerOn("a", 8, kGiB);
  worker.set_device("cuda");
  worker.mutable_gpu()->set_uuid(uuid);
  worker.mutable_gpu()->set_total_bytes(total);
  worker.mutable_gpu()->set_free_bytes(free);
  worker.mutable_gpu()->set_bytes_per_second(bytes_per_second);
  return worker;
}

int64_t MemoryOf(const v1::Registration& worker,
                 const DeploymentOptions& options) {
  return ShareMachines(options, std::vector(options.ranks(), worker))
      .front()
      .memory_bytes;
}

TEST(MachineSharesTest, UtilizationIsAShareOfTheWholeGpu) {
  const DeploymentOptions half = {.memory_utilization = 0.5};
  EXPECT_EQ(MemoryOf(GpuWorker("0", 80 * kGiB, 79 * kGiB), half), 39 * kGiB);
  // So two servers at a half each fit on one GPU.
  EXPECT_EQ(MemoryOf(GpuWorker("0", 80 * kGiB, 40 * kGiB), half), 39 * kGiB);
}

TEST(MachineSharesTest, NeverCountsOnMoreThanIsFree) {
  EXPECT_LT(MemoryOf(GpuWorker("0", 80 * kGiB, 10 * kGiB), {}), 10 * kGiB);
  EXPECT_EQ(MemoryOf(GpuWorker("0", 80 * kGiB, kMiB), {}), 0);
}

TEST(MachineSharesTest, IntegratedGpuHasWhatItsHostHasAvailable) {
  // CUDA counts the page cache as used.
  v1::Registration worker = GpuWorker("0", 120 * kGiB, 3 * kGiB);
  worker.mutable_gpu()->set_integrated(true);
  worker.set_memory_bytes(110 * kGiB);
  EXPECT_EQ(MemoryOf(worker, {}), 99 * kGiB - kGiB / 2);
  EXPECT_EQ(MemoryOf(worker, {.memory_utilization = 0.5}), 59 * kGiB);
  // A container's limit holds, whatever CUDA says.
  worker.mutable_gpu()->set_free_bytes(115 * kGiB);
  worker.set_memory_bytes(5 * kGiB);
  EXPECT_THAT(PlanDeployment(TestModel(), {}, {}, {&worker, 1}),
              FailsWith("host's memory, of which only 5.00 GiB"));
}

TEST(MachineSharesTest, SaysWhatKeepsAModelFromItsGpu) {
  const auto deploy = [](int64_t free, const DeploymentOptions& options = {}) {
    return PlanDeployment(TestModel(), {}, options,
                          std::vector{GpuWorker("GPU-7", 24 * kGiB, free)});
  };
  EXPECT_OK(deploy(23 * kGiB));
  EXPECT_THAT(
      deploy(2 * kGiB),
      FailsWith("Only 2.00 GiB of the 24.0 GiB of GPU-7 on a are free"));
  EXPECT_THAT(deploy(9 * kGiB, {.max_model_len = 32768}),
              FailsWith("give it more memory. Only 9.00 GiB"));
  EXPECT_THAT(deploy(23 * kGiB, {.memory_utilization = 0.25}),
              FailsWith("--gpu-memory-utilization allows only 0.25"));
  EXPECT_EQ(WhyGpuMemoryIsShort({}, std::vector{GpuWorker("0", kGiB, kGiB)}),
            "");
}

TEST(MachineSharesTest, LeavesRoomForEachCommunicator) {
  const auto memory = [](std::vector<int> widths) {
    return MemoryOf(GpuWorker("0", 80 * kGiB, 80 * kGiB),
                    {.stage_widths = std::move(widths)});
  };
  EXPECT_GT(memory({1}), memory({3}));
  EXPECT_EQ(memory({1, 1}), memory({3}));
  EXPECT_GT(memory({3}), memory({2, 1}));
}

TEST(MachineSharesTest, WorkFollowsMemoryBandwidthWhereAllReportIt) {
  const auto ratio = [](int64_t first, int64_t second) {
    const std::vector<Share> shares = ShareMachines(
        {.stage_widths = {2}}, std::vector{GpuWorker("0", kGiB, kGiB, first),
                                           GpuWorker("1", kGiB, kGiB, second)});
    return shares[0].speed / shares[1].speed;
  };
  EXPECT_DOUBLE_EQ(ratio(900 * kGiB, 300 * kGiB), 3);
  EXPECT_DOUBLE_EQ(ratio(900 * kGiB, 0), 1);
}

TEST(MachineSharesTest, RefusesMixedDevicesAndOneGpuTwice) {
  const v1::Registration gpu = GpuWorker("GPU-0", kGiB, kGiB);
  v1::Registration cpu = WorkerOn("b");
  cpu.set_device("cpu");
  EXPECT_OK(CheckDevices(cpu, cpu, "worker 1"));
  EXPECT_OK(CheckDevices(GpuWorker("GPU-1", kGiB, kGiB), gpu, "worker 1"));
  EXPECT_THAT(CheckDevices(gpu, gpu, "worker 1"),
              FailsWith("worker 1 already uses GPU-0"));
  EXPECT_THAT(CheckDevices(cpu, gpu, "worker 1"), FailsWith("--device"));
  EXPECT_THAT(CheckDevices(gpu, cpu, "worker 1"), FailsWith("--device"));
}

}  // namespace
}  // namespace anyshard::planner
