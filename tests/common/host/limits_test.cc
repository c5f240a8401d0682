#include "common/host/limits.h"

#include <sched.h>
#include <sys/mman.h>

#include <cstring>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/base/units.h"
#include "gtest/gtest.h"
#include "tests/support/temp_dir.h"

namespace anyshard::host {
namespace {

// A machine with 4 cores of 2 threads each, and 600 of 692 GiB available.
class FakeHostTest : public ::testing::Test {
 protected:
  FakeHostTest() {
    root_.Write("proc/meminfo",
                absl::StrCat("MemTotal:  ", 692 * kMiB,
                             " kB\nMemFree:  1 kB\nMemAvailable:  ", 600 * kMiB,
                             " kB\n"));
    root_.Write("proc/sys/kernel/random/boot_id", "first\n");
    for (int cpu = 0; cpu < 8; ++cpu) {
      root_.Write(absl::StrCat("sys/devices/system/cpu/cpu", cpu,
                               "/topology/thread_siblings_list"),
                  absl::StrCat(cpu % 4, ",", cpu % 4 + 4, "\n"));
    }
  }

  void EnterV2(const std::string& cgroup) {
    root_.Write("proc/self/mountinfo",
                "22 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n30 22 0:26 / "
                "/sys/fs/cgroup rw shared:4 - cgroup2 cgroup2 rw\n");
    root_.Write("proc/self/cgroup", "0::" + cgroup + "\n");
  }

  void Set(const std::string& file, const absl::AlphaNum& value) {
    root_.Write("sys/fs/cgroup/" + file, absl::StrCat(value, "\n"));
  }

  HostLimits Read(const std::vector<int>& affinity = {0, 1, 2, 3, 4, 5, 6, 7}) {
    return ReadHostLimits(root_.path(), affinity);
  }

  TempDir root_;
};

TEST_F(FakeHostTest, WithoutCgroupsTheMachineAndTheMaskCount) {
  EXPECT_EQ(Read().cpus, 8);
  EXPECT_EQ(Read().physical_cores, 4);
  EXPECT_EQ(Read().available_memory, 600 * kGiB);
  EXPECT_EQ(Read({0, 4, 5}).cpus, 3);
  EXPECT_EQ(Read({0, 4, 5}).physical_cores, 2);
  EXPECT_EQ(Read({20, 21}).physical_cores, 2);
}

TEST_F(FakeHostTest, V2TakesTheTightestQuotaOfAnyAncestor) {
  EnterV2("/pod/app");
  Set("pod/app/cpu.max", "max 100000");
  EXPECT_EQ(Read().cpus, 8);
  Set("pod/cpu.max", "225000 50000");
  EXPECT_EQ(Read().cpus, 4);
  EXPECT_EQ(Read({0, 1}).cpus, 2);
  Set("pod/app/cpu.max", "20000 100000");
  EXPECT_EQ(Read().cpus, 1);
  EXPECT_EQ(Read().physical_cores, 1);
}

TEST_F(FakeHostTest, V2CountsPageCacheAsFreeButNotTmpfs) {
  EnterV2("/pod/app");
  Set("pod/app/memory.max", "max");
  EXPECT_EQ(Read().available_memory, 600 * kGiB);
  Set("pod/memory.max", 150 * kGiB);
  Set("pod/memory.current", 140 * kGiB);
  Set("pod/memory.stat", absl::StrCat("anon ", 10 * kGiB, "\nfile ", 130 * kGiB,
                                      "\nshmem ", 30 * kGiB, "\ninactive_file ",
                                      60 * kGiB, "\nactive_file ", 40 * kGiB));
  EXPECT_EQ(Read().available_memory, 110 * kGiB);
  Set("pod/memory.high", 30 * kGiB);
  EXPECT_EQ(Read().available_memory, 0);
}

TEST_F(FakeHostTest, V1InAContainerThatSeesOnlyItsOwnSubtree) {
  root_.Write("proc/self/cgroup",
              "5:cpuset:/\n4:cpu,cpuacct:/docker/a b\n3:memory:/docker/a "
              "b/job\n0::/\n");
  root_.Write("proc/self/mountinfo",
              "1 0 0:1 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw\n"
              "2 0 0:2 / /sys/fs/cgroup/cpuset ro - cgroup cgroup rw,cpuset\n"
              "3 0 0:3 /docker/a\\040b /sys/fs/cgroup/cpu ro - cgroup cgroup "
              "rw,cpu,cpuacct\n"
              "4 0 0:4 /docker/a\\040b /sys/fs/cgroup/memory ro - cgroup "
              "cgroup rw,memory\n");
  Set("cpu/cpu.cfs_period_us", 100000);
  Set("cpu/cpu.cfs_quota_us", -1);
  Set("memory/memory.limit_in_bytes", "9223372036854771712");
  EXPECT_EQ(Read().cpus, 8);
  EXPECT_EQ(Read().available_memory, 600 * kGiB);

  Set("cpu/cpu.cfs_quota_us", 400000);
  Set("memory/memory.usage_in_bytes", 50 * kGiB);
  Set("memory/memory.stat",
      absl::StrCat("inactive_file 1\nhierarchical_memory_limit ", 150 * kGiB,
                   "\ntotal_inactive_file ", 20 * kGiB));
  EXPECT_EQ(Read().cpus, 4);
  EXPECT_EQ(Read().available_memory, 120 * kGiB);
  Set("memory/job/memory.limit_in_bytes", 2 * kGiB);
  EXPECT_EQ(Read().available_memory, 2 * kGiB);
}

TEST_F(FakeHostTest, MachineIdFollowsTheCgroupThatSetsTheLimit) {
  const auto id_in = [&](const std::string& cgroup) {
    EnterV2(cgroup);
    return MachineId(root_.path());
  };
  Set("pod/a/memory.max", "max");
  Set("pod/b/memory.max", "max");
  const std::string host = id_in("/");
  EXPECT_EQ(id_in("/pod/a"), host);
  Set("pod/memory.max", 8 * kGiB);
  EXPECT_NE(id_in("/pod/a"), host);
  EXPECT_EQ(id_in("/pod/a"), id_in("/pod/b"));
  Set("pod/a/memory.max", 4 * kGiB);
  EXPECT_NE(id_in("/pod/a"), id_in("/pod/b"));
  root_.Write("proc/sys/kernel/random/boot_id", "second\n");
  EXPECT_NE(id_in("/"), host);
}

TEST(RealHostTest, HonoursTheAffinityMask) {
  cpu_set_t original;
  ASSERT_EQ(sched_getaffinity(0, sizeof(original), &original), 0);
  cpu_set_t one;
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  ASSERT_EQ(sched_setaffinity(0, sizeof(one), &one), 0);
  const HostLimits limits = ReadHostLimits();
  ASSERT_EQ(sched_setaffinity(0, sizeof(original), &original), 0);
  EXPECT_EQ(limits.cpus, 1);
  EXPECT_GT(limits.available_memory, 0);
  EXPECT_NE(HostName(), "");
}

TEST(RealHostTest, ThePeakOutlastsTheMemory) {
  const int64_t before = ResidentBytes();
  void* block = mmap(nullptr, 64 * kMiB, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  ASSERT_NE(block, MAP_FAILED);
  std::memset(block, 1, 64 * kMiB);
  EXPECT_GT(ResidentBytes(), before + 48 * kMiB);
  munmap(block, 64 * kMiB);
  EXPECT_GT(PeakResidentBytes(), ResidentBytes() + 32 * kMiB);
}

}  // namespace
}  // namespace anyshard::host
