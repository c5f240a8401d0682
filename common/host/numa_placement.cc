#include "common/host/numa_placement.h"

#include <algorithm>
#include <cstdint>
#include <iterator>

namespace anyshard::host {
namespace {

// A run of nodes, and the number of ranks on it.
struct Group {
  std::vector<int> cpus;
  int64_t cores = 0;
  int ranks = 1;
};

int64_t CoresOf(std::span<const NumaNode> nodes) {
  int64_t cores = 0;
  for (const NumaNode& node : nodes) cores += node.cores;
  return cores;
}

// Cuts `nodes` into `runs`, each as near to an equal share of the remaining
// cores as whole nodes allow.
std::vector<Group> CutIntoRuns(std::span<const NumaNode> nodes, int64_t runs) {
  std::vector<Group> groups;
  for (; runs > 0; --runs) {
    const int64_t remaining = CoresOf(nodes);
    Group& group = groups.emplace_back();
    do {
      const NumaNode& node = nodes.front();
      group.cpus.insert(group.cpus.end(), node.cpus.begin(), node.cpus.end());
      group.cores += node.cores;
      nodes = nodes.subspan(1);
    } while (std::ssize(nodes) >= runs &&
             (2 * group.cores + nodes.front().cores) * runs <= 2 * remaining);
  }
  return groups;
}

std::vector<Group> GroupsFor(std::span<const NumaNode> nodes, int ranks) {
  std::vector<Group> groups =
      CutIntoRuns(nodes, std::min<int64_t>(ranks, std::ssize(nodes)));
  // Each further rank goes where it gets the most cores.
  for (auto placed = std::ssize(groups); placed < ranks; ++placed) {
    ++std::max_element(groups.begin(), groups.end(),
                       [](const Group& a, const Group& b) {
                         return a.cores * (b.ranks + 1) <
                                b.cores * (a.ranks + 1);
                       })
          ->ranks;
  }
  return groups;
}

}  // namespace

std::vector<std::vector<int>> CpusOfRanks(std::span<const NumaNode> nodes,
                                          const LocalRanks& ranks) {
  if (nodes.size() < 2 || ranks.count < 2) return {};
  const int64_t threads = ranks.threads;
  // Binding must not make threads share a core that would have had one each.
  const bool core_each = threads * ranks.count <= CoresOf(nodes);

  std::vector<std::vector<int>> cpus;
  for (Group& group : GroupsFor(nodes, ranks.count)) {
    const int64_t room = core_each ? group.cores : std::ssize(group.cpus);
    if (threads * group.ranks > room) return {};
    std::sort(group.cpus.begin(), group.cpus.end());
    cpus.insert(cpus.end(), group.ranks, group.cpus);
  }
  return cpus;
}

std::vector<int> NodesToInterleave(std::span<const NumaNode> nodes) {
  std::vector<int> ids;
  for (const NumaNode& node : nodes) {
    if (node.has_memory) ids.push_back(node.id);
  }
  if (ids.size() < 2) ids.clear();
  return ids;
}

}  // namespace anyshard::host
