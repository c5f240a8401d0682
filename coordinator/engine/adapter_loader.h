// Gets the adapters of the registry onto the workers, epoch after epoch. A new
// epoch loads those that the last one held, unasked. For one thread.

#ifndef ANYSHARD_COORDINATOR_ENGINE_ADAPTER_LOADER_H_
#define ANYSHARD_COORDINATOR_ENGINE_ADAPTER_LOADER_H_

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "coordinator/engine/adapter_slots.h"
#include "coordinator/engine/report.h"
#include "coordinator/weights/adapter_registry.h"

namespace anyshard::engine {

class AdapterLoader {
 public:
  struct Loaded {
    weights::AdapterRef adapter;
    absl::Status status;
    std::optional<weights::ChangeId> change;  // That waits for it, if any.
  };

  explicit AdapterLoader(const std::vector<weights::AdapterRef>& adapters)
      : registry_(adapters) {
    Adopt(adapters);
  }

  // Replaces all adapters, before the first epoch.
  void Adopt(const std::vector<weights::AdapterRef>& adapters);
  void OnFiles(std::set<std::string> changed_digests) {
    changed_digests_ = std::move(changed_digests);
  }

  // Starts loading `urgent` first. Null stands for no adapter.
  void BeginEpoch(int slots, int ranks,
                  std::vector<weights::AdapterRef> urgent);
  void EndEpoch();
  // As AdapterSlots::OnLoaded. An adapter that was arriving has its name then,
  // unless it has failed.
  absl::StatusOr<std::optional<Loaded>> OnLoaded(int slot,
                                                 const std::string& error);

  weights::AdapterRegistry& registry() { return registry_; }
  const weights::AdapterRegistry& registry() const { return registry_; }
  AdapterSlots& slots() { return *slots_; }  // During an epoch.
  bool IsPreloading() const { return slots_ && slots_->IsPreloading(); }
  // Whether the workers hold one that another epoch could not load.
  bool HoldsChangedFiles() const;
  void Describe(ClusterReport& report) const;

 private:
  weights::AdapterRegistry registry_;
  std::optional<AdapterSlots> slots_;
  std::vector<std::string> preloads_;  // Names, for the next epoch.
  std::set<std::string> changed_digests_;
  int64_t loads_ = 0;
  int64_t load_failures_ = 0;
};

}  // namespace anyshard::engine

#endif  // ANYSHARD_COORDINATOR_ENGINE_ADAPTER_LOADER_H_
