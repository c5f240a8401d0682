// What this process may use of its machine, containers taken into account.

#ifndef ANYSHARD_COMMON_HOST_LIMITS_H_
#define ANYSHARD_COMMON_HOST_LIMITS_H_

#include <cstdint>
#include <span>
#include <string>
#include <vector>

namespace anyshard::host {

struct HostLimits {
  // Threads that can run at once: the affinity mask, capped by the tightest CPU
  // quota of this cgroup and its ancestors, rounded down. At least 1.
  int cpus = 1;

  // The same, counting the hardware threads of a core once. 1 to `cpus`.
  int physical_cores = 1;

  // The CPUs of the affinity mask: how many, and an opaque string that is equal
  // for processes of one kernel with the same mask.
  int cpu_set_size = 1;
  std::string cpu_set;
  // Bytes that can be allocated now without swapping or being killed: the least
  // of MemAvailable and, for each enclosing cgroup, its limit minus the use
  // that the kernel cannot reclaim.
  int64_t available_memory = 0;
};

// The CPUs on which the calling thread may run, in ascending order.
std::vector<int> Affinity();

// Reads cgroups of version 1 and 2. What cannot be read sets no limit.
HostLimits ReadHostLimits();

// The same for the machine whose /proc and /sys lie under `root`, and a process
// that may run on the CPUs numbered `affinity`.
HostLimits ReadHostLimits(const std::string& root,
                          std::span<const int> affinity);

// This process's resident memory: now, and the most since it started.
int64_t ResidentBytes();
int64_t PeakResidentBytes();

std::string HostName();

// An opaque string that is equal for processes that draw on one pool of memory:
// the same boot of a kernel, and the same cgroup (or none) setting the limit.
std::string MachineId(const std::string& root = "");

}  // namespace anyshard::host

#endif  // ANYSHARD_COMMON_HOST_LIMITS_H_
