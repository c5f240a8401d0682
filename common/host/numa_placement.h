// Decides where CPU ranks go on a machine with several NUMA nodes. Pure.

#ifndef ANYSHARD_COMMON_HOST_NUMA_PLACEMENT_H_
#define ANYSHARD_COMMON_HOST_NUMA_PLACEMENT_H_

#include <span>
#include <vector>

namespace anyshard::host {

// What a process may use of a node that has CPUs.
struct NumaNode {
  int id = 0;             // The kernel's, as are the CPUs' numbers.
  std::vector<int> cpus;  // Not empty.
  int cores = 1;
  bool has_memory = true;
};

// The CPU ranks that one command starts.
struct LocalRanks {
  int count = 1;
  int threads = 0;  // Of each. Zero if they share out the cores they may use.
};

// The CPUs of each rank: those of one node or, with fewer ranks than nodes, of
// a run of whole nodes. Every node is used, and larger ones get more ranks.
//
// Empty if the ranks are better left unbound: there is one node or one rank, or
// `ranks.threads` would crowd some nodes.
std::vector<std::vector<int>> CpusOfRanks(std::span<const NumaNode> nodes,
                                          const LocalRanks& ranks);

// The nodes over which a rank that runs on `nodes` spreads its memory. Empty if
// the kernel's default is right, which prefers the node of the CPU that asks.
std::vector<int> NodesToInterleave(std::span<const NumaNode> nodes);

}  // namespace anyshard::host

#endif  // ANYSHARD_COMMON_HOST_NUMA_PLACEMENT_H_
