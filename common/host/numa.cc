#include "common/host/numa.h"

#include <hwloc.h>
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <cstring>
#include <map>
#include <set>
#include <string>
#include <utility>

#include "common/base/file.h"
#include "common/base/log.h"
#include "common/base/units.h"
#include "common/host/limits.h"

namespace anyshard::host {
namespace {

struct HwlocDeleter {
  void operator()(hwloc_topology_t topology) const {
    hwloc_topology_destroy(topology);
  }
  void operator()(hwloc_bitmap_t bitmap) const { hwloc_bitmap_free(bitmap); }
};
using HwlocTopology = std::unique_ptr<hwloc_topology, HwlocDeleter>;
using Bitmap = std::unique_ptr<hwloc_bitmap_s, HwlocDeleter>;

Bitmap BitmapOf(std::span<const int> numbers) {
  Bitmap bitmap(hwloc_bitmap_alloc());
  for (const int number : numbers) hwloc_bitmap_set(bitmap.get(), number);
  return bitmap;
}

// As in "0-15,32-47".
std::string ListOf(std::span<const int> numbers) {
  const Bitmap bitmap = BitmapOf(numbers);
  std::string list(hwloc_bitmap_list_snprintf(nullptr, 0, bitmap.get()), ' ');
  hwloc_bitmap_list_snprintf(list.data(), list.size() + 1, bitmap.get());
  return list;
}

// Spares most machines hwloc's discovery, and the plug-ins that it loads.
bool MayHaveSeveralNodes() {
  // These describe a machine to hwloc in the kernel's place.
  if (std::getenv("HWLOC_SYNTHETIC") != nullptr ||
      std::getenv("HWLOC_XMLFILE") != nullptr)
    return true;
  return ReadFile("/sys/devices/system/node/online", kMiB)
             .value_or("")
             .find_first_of(",-") != std::string::npos;
}

// Null if there is nothing to place.
HwlocTopology LoadTopology() {
  hwloc_topology_t handle = nullptr;
  if (!MayHaveSeveralNodes() || hwloc_topology_init(&handle) != 0)
    return nullptr;
  HwlocTopology topology(handle);
  hwloc_topology_set_cache_types_filter(handle, HWLOC_TYPE_FILTER_KEEP_NONE);
  // A cpuset may allow a node's CPUs and not its memory.
  hwloc_topology_set_flags(handle, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED |
                                       HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  if (hwloc_topology_load(handle) == 0) return topology;
  LogWarning("cannot read the NUMA nodes, so ranks are not placed on them: %s",
             std::strerror(errno));
  return nullptr;
}

std::vector<NumaNode> NodesOf(hwloc_topology_t topology,
                              std::span<const int> affinity) {
  std::map<int, hwloc_obj_t> by_id;
  for (hwloc_obj_t node =
           hwloc_get_obj_by_type(topology, HWLOC_OBJ_NUMANODE, 0);
       node != nullptr; node = node->next_cousin)
    by_id[static_cast<int>(node->os_index)] = node;

  // hwloc lends a node without CPUs, such as HBM or CXL memory, those that are
  // near it. The kernel numbers such nodes last, so none are left for them.
  std::set<int> unclaimed(affinity.begin(), affinity.end());
  std::vector<NumaNode> nodes;
  for (const auto& [id, object] : by_id) {
    NumaNode node = {
        .id = id,
        .has_memory = object->attr->numanode.local_memory > 0 &&
                      hwloc_bitmap_isset(
                          hwloc_topology_get_allowed_nodeset(topology), id)};
    std::set<hwloc_obj_t> cores;
    for (const int cpu : affinity) {
      if (!hwloc_bitmap_isset(object->cpuset, cpu) || unclaimed.erase(cpu) == 0)
        continue;
      node.cpus.push_back(cpu);
      hwloc_obj_t thread = hwloc_get_pu_obj_by_os_index(topology, cpu);
      hwloc_obj_t core =
          hwloc_get_ancestor_obj_by_type(topology, HWLOC_OBJ_CORE, thread);
      cores.insert(core != nullptr ? core : thread);
    }
    node.cores = static_cast<int>(cores.size());
    if (!node.cpus.empty()) nodes.push_back(std::move(node));
  }
  return nodes;
}

// hwloc does not tell the default from `numactl --localalloc`.
bool HasMemoryPolicy() {
  int mode = MPOL_DEFAULT;
  return syscall(SYS_get_mempolicy, &mode, nullptr, 0UL, nullptr, 0UL) == 0 &&
         mode != MPOL_DEFAULT;
}

void BindThread(hwloc_topology_t topology, std::span<const int> cpus) {
  if (hwloc_set_cpubind(topology, BitmapOf(cpus).get(), HWLOC_CPUBIND_THREAD) !=
      0) {
    LogWarning("cannot bind a thread to CPUs %s: %s", ListOf(cpus),
               std::strerror(errno));
  }
}

}  // namespace

std::vector<NumaNode> ReadNumaNodes(std::span<const int> affinity) {
  const HwlocTopology topology = LoadTopology();
  if (topology == nullptr) return {};
  return NodesOf(topology.get(), affinity);
}

struct ScopedRankAffinity::Saved {
  HwlocTopology topology;
  std::vector<int> affinity;
};

ScopedRankAffinity::ScopedRankAffinity(const LocalRanks& ranks, int rank) {
  Saved saved = {LoadTopology(), Affinity()};
  if (saved.topology == nullptr || HasMemoryPolicy()) return;
  const HostLimits limits = ReadHostLimits();
  if (limits.cpus < limits.cpu_set_size) return;
  const std::vector<std::vector<int>> cpus =
      CpusOfRanks(NodesOf(saved.topology.get(), saved.affinity), ranks);
  if (cpus.empty()) return;
  LogInfo("NUMA: local worker %d runs on CPUs %s", rank, ListOf(cpus[rank]));
  BindThread(saved.topology.get(), cpus[rank]);
  saved_ = std::make_unique<Saved>(std::move(saved));
}

ScopedRankAffinity::~ScopedRankAffinity() {
  if (saved_ != nullptr) BindThread(saved_->topology.get(), saved_->affinity);
}

void InterleaveMemory() {
  const HwlocTopology topology = LoadTopology();
  if (topology == nullptr || HasMemoryPolicy()) return;
  const std::vector<int> nodes =
      NodesToInterleave(NodesOf(topology.get(), Affinity()));
  if (nodes.empty()) return;
  const std::string names = ListOf(nodes);
  if (hwloc_set_membind(topology.get(), BitmapOf(nodes).get(),
                        HWLOC_MEMBIND_INTERLEAVE,
                        HWLOC_MEMBIND_THREAD | HWLOC_MEMBIND_BYNODESET) == 0) {
    LogInfo("NUMA: interleaving memory over nodes %s", names);
  } else {
    LogWarning(
        "cannot interleave memory over NUMA nodes %s, which may slow decoding: "
        "%s. A container may need the capability SYS_NICE for it",
        names, std::strerror(errno));
  }
}

}  // namespace anyshard::host
