#include "coordinator/weights/adapter_registry.h"

#include <utility>

#include "absl/strings/str_format.h"
#include "common/base/status.h"

namespace anyshard::weights {

absl::Status NoSuchAdapter(const std::string& name) {
  return absl::NotFoundError(
      absl::StrFormat("no adapter named %.200s is loaded", name));
}

AdapterRegistry::AdapterRegistry(const std::vector<AdapterRef>& adapters) {
  AdapterMap all;
  for (const AdapterRef& adapter : adapters) all[adapter->name] = adapter;
  all_ = std::make_shared<AdapterMap>(std::move(all));
}

AdapterRef AdapterRegistry::Find(const std::string& name) const {
  const auto found = all_->find(name);
  return found == all_->end() ? nullptr : found->second;
}

absl::Status AdapterRegistry::CheckNotArriving(const std::string& name) const {
  if (!arrivals_.contains(name)) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrFormat(
      "another call is loading the adapter %s: wait for its end", name));
}

absl::Status AdapterRegistry::Begin(ChangeId change, const PutAdapter& put) {
  const std::string& name = put.adapter->name;
  RETURN_IF_ERROR(CheckNotArriving(name));
  const bool in_use = all_->contains(name);
  if (!in_use && put.name == PutAdapter::Name::kInUse)
    return NoSuchAdapter(name);
  if (in_use && put.name == PutAdapter::Name::kNew) {
    return absl::InvalidArgumentError(
        absl::StrFormat("an adapter named %s is loaded already: unload it, or "
                        "set replace (over HTTP, load_inplace)",
                        name));
  }
  if (!in_use &&
      std::ssize(*all_) + std::ssize(arrivals_) >= kMaxRegisteredAdapters) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "the server has %d adapters, which is the limit: unload one",
        kMaxRegisteredAdapters));
  }
  arrivals_[name] = {change, put.adapter};
  return absl::OkStatus();
}

std::optional<ChangeId> AdapterRegistry::Finish(const AdapterRef& adapter,
                                                bool loaded) {
  const auto found = arrivals_.find(adapter->name);
  if (found == arrivals_.end() || found->second.adapter != adapter)
    return std::nullopt;
  if (loaded) {
    auto all = std::make_shared<AdapterMap>(*all_);
    (*all)[adapter->name] = adapter;
    all_ = std::move(all);
  }
  return arrivals_.extract(found).mapped().change;
}

absl::Status AdapterRegistry::Drop(const std::string& name) {
  RETURN_IF_ERROR(CheckNotArriving(name));
  auto all = std::make_shared<AdapterMap>(*all_);
  if (all->erase(name) == 0) return NoSuchAdapter(name);
  all_ = std::move(all);
  return absl::OkStatus();
}

}  // namespace anyshard::weights
