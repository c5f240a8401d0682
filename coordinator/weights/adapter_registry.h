// The adapters that requests can name, and those on their way in. It outlives
// epochs. For one thread.

#ifndef ANYSHARD_COORDINATOR_WEIGHTS_ADAPTER_REGISTRY_H_
#define ANYSHARD_COORDINATOR_WEIGHTS_ADAPTER_REGISTRY_H_

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "coordinator/weights/weights.h"

namespace anyshard::weights {

inline constexpr int kMaxRegisteredAdapters = 4096;

class AdapterRegistry {
 public:
  explicit AdapterRegistry(const std::vector<AdapterRef>& adapters);

  // Each change makes a new map, so that other threads may read this one.
  const std::shared_ptr<const AdapterMap>& all() const { return all_; }
  AdapterRef Find(const std::string& name) const;  // Null if there is none.

  // An adapter that gets its name once the workers have loaded it.
  struct Arrival {
    ChangeId change;
    AdapterRef adapter;
  };
  const std::map<std::string, Arrival>& arrivals() const { return arrivals_; }

  absl::Status Begin(ChangeId change, const PutAdapter& put);
  // Ends its arrival, if it is one, and returns the change that asked for it.
  std::optional<ChangeId> Finish(const AdapterRef& adapter, bool loaded);
  absl::Status Drop(const std::string& name);

 private:
  absl::Status CheckNotArriving(const std::string& name) const;

  std::shared_ptr<const AdapterMap> all_;
  std::map<std::string, Arrival> arrivals_;
};

absl::Status NoSuchAdapter(const std::string& name);

}  // namespace anyshard::weights

#endif  // ANYSHARD_COORDINATOR_WEIGHTS_ADAPTER_REGISTRY_H_
