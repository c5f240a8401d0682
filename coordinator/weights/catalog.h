// The weights that a coordinator serves, as workers keep them on record.

#ifndef ANYSHARD_COORDINATOR_WEIGHTS_CATALOG_H_
#define ANYSHARD_COORDINATOR_WEIGHTS_CATALOG_H_

#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "coordinator/weights/weights.h"

namespace anyshard::weights {

struct Inventory {
  ModelRef model;
  std::vector<AdapterRef> adapters;
  // An error if the weights to serve cannot be had. Then `model` only gives
  // their version and shape.
  absl::Status missing;
};

// Of the weights files and the configs, however they are loaded.
std::string DigestOf(const v1::ModelSource& source);

// As in Versions. `settings` stands for whatever shapes an answer and is not in
// the plan. `worker` is any of the plan's.
uint64_t FingerprintOf(const v1::ShardPlan& plan,
                       const v1::Registration& worker, uint64_t settings);
uint64_t FingerprintOf(const Adapter& adapter, uint64_t of_model);

// As in v1::Catalog::Limits.
uint64_t BasisOf(const v1::ModelSource& source, const std::string& flags);

// Keeps the workers' catalog up to date, and tells whether the one that a
// worker brings is from before a restart. For one thread.
class CatalogKeeper {
 public:
  // Takes the weights that the coordinator was told to serve.
  CatalogKeeper(const ModelWeights& model, const AdapterMap& adapters);

  // Whether a coordinator that was told the same has seen more changes.
  bool IsBehind(const v1::Catalog& catalog) const {
    return catalog.origin() == origin_ && catalog.changes() > changes_;
  }
  // The next catalog supersedes one that has seen so many.
  void Supersede(uint64_t changes) {
    changes_ = changes;
    OnWeightsChanged();
  }
  void OnWeightsChanged() { weights_changed_ = true; }
  void OnLimitsChanged() { limits_changed_ = true; }

  // The new catalog, without its limits, if anything has changed since the
  // last.
  std::optional<v1::Catalog> TakeUpdate(const ModelWeights& model,
                                        const AdapterMap& adapters);

 private:
  std::string origin_;
  uint64_t changes_ = 0;
  bool weights_changed_ = false;
  bool limits_changed_ = false;
};

}  // namespace anyshard::weights

#endif  // ANYSHARD_COORDINATOR_WEIGHTS_CATALOG_H_
