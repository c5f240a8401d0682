// The weights that a coordinator serves, as workers keep them on record.

#ifndef ANYSHARD_COORDINATOR_WEIGHTS_CATALOG_H_
#define ANYSHARD_COORDINATOR_WEIGHTS_CATALOG_H_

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

// Equal for coordinators that were told to serve the same.
std::string OriginOf(const ModelWeights& model, const AdapterMap& adapters);

// As in Versions. `settings` stands for whatever shapes an answer and is not in
// the plan. `worker` is any of the plan's.
uint64_t FingerprintOf(const v1::ShardPlan& plan,
                       const v1::Registration& worker, uint64_t settings);
uint64_t FingerprintOf(const Adapter& adapter, uint64_t of_model);

// As in v1::Catalog::Limits.
uint64_t BasisOf(const v1::ModelSource& source, const std::string& flags);

// Leaves out its origin, changes and limits.
v1::Catalog CatalogOf(const ModelWeights& model, const AdapterMap& adapters);

}  // namespace anyshard::weights

#endif  // ANYSHARD_COORDINATOR_WEIGHTS_CATALOG_H_
