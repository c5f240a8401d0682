#include "common/host/limits.h"

#include <sched.h>
#include <sys/stat.h>
#include <sys/utsname.h>
#include <unistd.h>

#include <algorithm>
#include <limits>
#include <optional>
#include <set>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/match.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "common/base/file.h"
#include "common/base/units.h"

namespace anyshard::host {
namespace {

constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();

// Empty if the file cannot be read.
std::string ReadText(const std::string& path) {
  return std::string(
      absl::StripAsciiWhitespace(ReadFile(path, 64 * kMiB).value_or("")));
}

std::vector<absl::string_view> Words(absl::string_view text) {
  return absl::StrSplit(text, absl::ByAnyChar(" \t"), absl::SkipEmpty());
}

// Empty for the kernel's spellings of no limit, "max" and "-1".
std::optional<int64_t> ToCount(absl::string_view text) {
  int64_t count = 0;
  if (!absl::SimpleAtoi(text, &count) || count < 0) return std::nullopt;
  return count;
}

std::optional<int64_t> ReadCount(const std::string& path) {
  return ToCount(ReadText(path));
}

// The bytes on the line "`key` 4096" or "`key` 4 kB" of `table`.
std::optional<int64_t> BytesIn(absl::string_view table, absl::string_view key) {
  for (const absl::string_view line : absl::StrSplit(table, '\n')) {
    const std::vector<absl::string_view> words = Words(line);
    if (words.size() < 2 || words[0] != key) continue;
    const std::optional<int64_t> count = ToCount(words[1]);
    return count && words.back() == "kB" ? *count * kKiB : count;
  }
  return std::nullopt;
}

bool ListHas(absl::string_view list, absl::string_view item) {
  return absl::StrContains(absl::StrCat(",", list, ","),
                           absl::StrCat(",", item, ","));
}

struct Cgroups {
  bool v1 = false;
  // From the outermost that is visible down to this process's own.
  std::vector<std::string> folders;
};

Cgroups FindCgroups(const std::string& root, absl::string_view controller) {
  // Where both versions are mounted, a controller that version 1 lists is its.
  Cgroups cgroups;
  std::string own;
  const std::string memberships = ReadText(root + "/proc/self/cgroup");
  for (const absl::string_view line : absl::StrSplit(memberships, '\n')) {
    const std::vector<absl::string_view> fields =
        absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3 || cgroups.v1) continue;
    cgroups.v1 = ListHas(fields[1], controller);
    if (cgroups.v1 || fields[1].empty()) own = absl::StrCat(fields[2], "/");
  }

  const std::string mounts = ReadText(root + "/proc/self/mountinfo");
  for (const absl::string_view line : absl::StrSplit(mounts, '\n')) {
    // ID PARENT DEVICE SUBTREE MOUNT_POINT ... - TYPE SOURCE OPTIONS
    const std::pair<absl::string_view, absl::string_view> halves =
        absl::StrSplit(line, " - ");
    const std::vector<absl::string_view> mount = Words(halves.first);
    const std::vector<absl::string_view> system = Words(halves.second);
    if (mount.size() < 5 || system.empty() ||
        system[0] != (cgroups.v1 ? "cgroup" : "cgroup2") ||
        (cgroups.v1 && !ListHas(system.back(), controller))) {
      continue;
    }
    std::string subtree;
    std::string mount_point;
    if (!absl::CUnescape(mount[3], &subtree) ||
        !absl::CUnescape(mount[4], &mount_point))
      continue;
    if (subtree != "/") subtree += '/';

    // A container may be shown only its own subtree, under any name.
    absl::string_view below = own;
    const bool holds_own =
        absl::ConsumePrefix(&below, subtree) && !absl::StartsWith(below, "../");
    if (holds_own || cgroups.folders.empty())
      cgroups.folders = {root + mount_point};
    if (!holds_own) continue;
    for (const absl::string_view part :
         absl::StrSplit(below, '/', absl::SkipEmpty())) {
      cgroups.folders.push_back(
          absl::StrCat(cgroups.folders.back(), "/", part));
    }
    break;
  }
  return cgroups;
}

// Rounds down: threads that spin past a quota are all stopped for the rest of
// its period, which costs far more than the fraction of a CPU is worth.
int64_t CpuQuota(const std::string& root) {
  const Cgroups cgroups = FindCgroups(root, "cpu");
  int64_t cpus = kUnlimited;
  for (const std::string& folder : cgroups.folders) {
    const std::string text =
        cgroups.v1 ? absl::StrCat(ReadText(folder + "/cpu.cfs_quota_us"), " ",
                                  ReadText(folder + "/cpu.cfs_period_us"))
                   : ReadText(folder + "/cpu.max");
    const std::vector<absl::string_view> words = Words(text);
    if (words.size() != 2) continue;
    const std::optional<int64_t> quota = ToCount(words[0]);
    const int64_t period = ToCount(words[1]).value_or(0);
    if (quota && period > 0) cpus = std::min(cpus, *quota / period);
  }
  return cpus;
}

struct MemoryCgroup {
  std::string folder;
  int64_t limit = kUnlimited;
  int64_t unreclaimable = 0;
};

// Outermost first.
std::vector<MemoryCgroup> ReadMemoryCgroups(const std::string& root) {
  const Cgroups cgroups = FindCgroups(root, "memory");
  std::vector<MemoryCgroup> result;
  for (const std::string& folder : cgroups.folders) {
    const std::string stat = ReadText(folder + "/memory.stat");
    const auto stated = [&](const char* key) {
      return BytesIn(stat, key).value_or(0);
    };
    const auto limit_in = [&](const char* file) {
      return ReadCount(folder + file).value_or(kUnlimited);
    };
    // The file lists hold the page cache without tmpfs, which cannot be
    // dropped.
    int64_t limit = 0;
    int64_t used = 0;
    if (cgroups.v1) {
      // The hierarchical limit covers ancestors that a container cannot see.
      limit = std::min(
          limit_in("/memory.limit_in_bytes"),
          BytesIn(stat, "hierarchical_memory_limit").value_or(kUnlimited));
      used = ReadCount(folder + "/memory.usage_in_bytes").value_or(0) -
             stated("total_active_file") - stated("total_inactive_file");
    } else {
      // Above memory.high a process is slowed almost to a halt.
      limit = std::min(limit_in("/memory.max"), limit_in("/memory.high"));
      used = ReadCount(folder + "/memory.current").value_or(0) -
             stated("active_file") - stated("inactive_file") -
             stated("slab_reclaimable");
    }
    result.push_back({folder, limit, std::max<int64_t>(used, 0)});
  }
  return result;
}

std::string BootId(const std::string& root) {
  const std::string boot = ReadText(root + "/proc/sys/kernel/random/boot_id");
  return boot.empty() ? HostName() : boot;
}

}  // namespace

std::vector<int> Affinity() {
  // One cpu_set_t holds 1024 CPUs, and the call fails if the machine has more.
  std::vector<cpu_set_t> mask(64);
  const size_t bytes = mask.size() * sizeof(cpu_set_t);
  const bool known = sched_getaffinity(0, bytes, mask.data()) == 0;
  const int64_t count =
      known ? static_cast<int64_t>(bytes * 8) : sysconf(_SC_NPROCESSORS_ONLN);
  std::vector<int> cpus;
  for (int cpu = 0; cpu < count; ++cpu) {
    if (!known || CPU_ISSET_S(cpu, bytes, mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

HostLimits ReadHostLimits() { return ReadHostLimits("", Affinity()); }

HostLimits ReadHostLimits(const std::string& root,
                          std::span<const int> affinity) {
  HostLimits limits;
  limits.cpus = static_cast<int>(std::max<int64_t>(
      1, std::min<int64_t>(std::ssize(affinity), CpuQuota(root))));

  limits.cpu_set_size = static_cast<int>(affinity.size());
  limits.cpu_set =
      absl::StrCat(BootId(root), "/", absl::StrJoin(affinity, ","));

  std::set<std::string> cores;
  for (const int cpu : affinity) {
    const std::string siblings =
        ReadText(absl::StrCat(root, "/sys/devices/system/cpu/cpu", cpu,
                              "/topology/thread_siblings_list"));
    cores.insert(siblings.empty() ? absl::StrCat(cpu) : siblings);
  }
  limits.physical_cores =
      std::clamp(static_cast<int>(cores.size()), 1, limits.cpus);

  limits.available_memory =
      BytesIn(ReadText(root + "/proc/meminfo"), "MemAvailable:")
          .value_or(sysconf(_SC_AVPHYS_PAGES) * sysconf(_SC_PAGESIZE));
  for (const MemoryCgroup& cgroup : ReadMemoryCgroups(root)) {
    limits.available_memory = std::clamp<int64_t>(
        cgroup.limit - cgroup.unreclaimable, 0, limits.available_memory);
  }
  return limits;
}

int64_t ResidentBytes() {
  return BytesIn(ReadText("/proc/self/status"), "VmRSS:").value_or(0);
}

// Unlike getrusage's figure, this one is not inherited from the parent.
int64_t PeakResidentBytes() {
  return BytesIn(ReadText("/proc/self/status"), "VmHWM:").value_or(0);
}

std::string HostName() {
  utsname names = {};
  return uname(&names) == 0 ? names.nodename : "unknown";
}

std::string MachineId(const std::string& root) {
  const std::string boot = BootId(root);
  // Paths are no use here: every container calls its own cgroup "/".
  uint64_t pool = 0;
  int64_t tightest = BytesIn(ReadText(root + "/proc/meminfo"), "MemTotal:")
                         .value_or(kUnlimited);
  for (const MemoryCgroup& cgroup : ReadMemoryCgroups(root)) {
    struct stat info = {};
    if (cgroup.limit >= tightest || stat(cgroup.folder.c_str(), &info) != 0)
      continue;
    tightest = cgroup.limit;
    pool = info.st_ino;
  }
  return absl::StrCat(boot, "/", pool);
}

}  // namespace anyshard::host
