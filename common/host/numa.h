// Keeps a CPU rank's threads and memory on the same NUMA nodes.
//
// Nothing here acts on a machine with one node, or in a process that was given
// a memory policy, as by numactl. It only ever narrows the affinity mask, and
// memory still comes from other nodes when the chosen ones are full. What the
// kernel refuses is logged, since it only costs speed.

#ifndef ANYSHARD_COMMON_HOST_NUMA_H_
#define ANYSHARD_COMMON_HOST_NUMA_H_

#include <memory>
#include <span>
#include <vector>

#include "common/host/numa_placement.h"

namespace anyshard::host {

// The nodes that have any of the CPUs numbered `affinity`, by ascending id, as
// hwloc sees them. Empty where the kernel has a single node.
std::vector<NumaNode> ReadNumaNodes(std::span<const int> affinity);

// Binds the calling thread to the CPUs of local rank `rank` for as long as it
// lives, so that a process started meanwhile has them from its first page on.
// Does nothing under a CPU quota: the coordinator would count that once for
// each set of CPUs.
class ScopedRankAffinity {
 public:
  ScopedRankAffinity(const LocalRanks& ranks, int rank);
  ScopedRankAffinity(const ScopedRankAffinity&) = delete;
  ScopedRankAffinity& operator=(const ScopedRankAffinity&) = delete;
  ~ScopedRankAffinity();

 private:
  struct Saved;
  std::unique_ptr<Saved> saved_;
};

// If the calling thread's CPUs span several nodes, spreads over those what it
// and the threads that it starts allocate from now on. Any thread of a rank may
// read any weight, so no page has a home.
void InterleaveMemory();

}  // namespace anyshard::host

#endif  // ANYSHARD_COMMON_HOST_NUMA_H_
