#include "coordinator/engine/adapter_loader.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/base/status.h"

namespace anyshard::engine {

void AdapterLoader::Adopt(const std::vector<weights::AdapterRef>& adapters) {
  registry_ = weights::AdapterRegistry(adapters);
  preloads_.clear();
  for (const weights::AdapterRef& adapter : adapters)
    preloads_.push_back(adapter->name);
}

void AdapterLoader::BeginEpoch(int slots, int ranks,
                               std::vector<weights::AdapterRef> urgent) {
  slots_.emplace(slots, ranks);
  for (const std::string& name : std::exchange(preloads_, {}))
    urgent.push_back(registry_.Find(name));
  std::set<weights::AdapterRef> loading;
  for (const weights::AdapterRef& adapter : urgent) {
    if (adapter != nullptr && loading.insert(adapter).second)
      slots_->Preload(adapter);
  }
}

void AdapterLoader::EndEpoch() {
  for (const weights::AdapterRef& adapter : slots_->Held()) {
    if (registry_.Find(adapter->name) == adapter)
      preloads_.push_back(adapter->name);
  }
  slots_.reset();
}

absl::StatusOr<std::optional<AdapterLoader::Loaded>> AdapterLoader::OnLoaded(
    int slot, const std::string& error) {
  ASSIGN_OR_RETURN(const std::optional<AdapterSlots::Outcome> outcome,
                   slots_->OnLoaded(slot, error));
  if (!outcome) return std::optional<Loaded>();
  const weights::AdapterRef& adapter = outcome->adapter;
  absl::Status status;
  if (!outcome->error.empty()) {
    status = absl::FailedPreconditionError(
        absl::StrCat("the adapter ", adapter->name, " could not be loaded by ",
                     outcome->error));
  }
  ++(status.ok() ? loads_ : load_failures_);
  return std::optional(
      Loaded{adapter, status, registry_.Finish(adapter, status.ok())});
}

bool AdapterLoader::HoldsChangedFiles() const {
  return slots_ && !changed_digests_.empty() &&
         std::ranges::any_of(slots_->Held(), [&](const auto& adapter) {
           return changed_digests_.contains(adapter->digest);
         });
}

void AdapterLoader::Describe(ClusterReport& report) const {
  if (slots_) report.adapters_held = static_cast<int>(slots_->Held().size());
  report.adapter_loads = loads_;
  report.adapter_load_failures = load_failures_;
  for (const auto& [name, adapter] : *registry_.all())
    *report.status.add_adapters() = adapter->Describe();
}

}  // namespace anyshard::engine
