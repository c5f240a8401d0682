// A model while it is being described, and the parts that its layers are made
// of.

#ifndef ANYSHARD_COMMON_MODEL_BUILDER_H_
#define ANYSHARD_COMMON_MODEL_BUILDER_H_

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/string_view.h"
#include "common/base/config_reader.h"
#include "common/model/architectures.h"
#include "common/model/family.h"

namespace anyshard::model {

struct ModelBuilder {
  const ConfigReader& config;  // Of the text model.
  const Family& family;
  const IsStored& is_stored;
  std::string prefix;  // Of all tensors but the head's, such as "model.".
  ModelSpec model;

  Dim hidden() const { return {.units = model.hidden}; }
  // The start of the names of a layer's tensors.
  std::string At(int layer) const;
  // Adds the RMS norm `module`, as the family has its norms.
  void AddNorm(BlockSpec& block, Role role, const std::string& module,
               int64_t size) const;
};

// Appends its blocks for one layer to the builder that it was read from. It may
// be called only if the config had no problems.
using Part = std::function<void(int layer)>;

// Each reads its share of the config.
Part ReadAttention(ModelBuilder& builder);
Part ReadLatentAttention(ModelBuilder& builder);
Part ReadDeltaNet(ModelBuilder& builder);
// Dense or a mixture of experts, layer by layer.
Part ReadFeedForward(ModelBuilder& builder);

// The config's list `key`, which must have one of `names` for each layer. Empty
// if it is absent or wrong.
std::vector<std::string> ReadLayerTypes(const ModelBuilder& builder,
                                        const std::string& key,
                                        const std::vector<std::string>& names);

inline Dim Whole(int64_t size) { return {.units = size}; }
inline Dim Owned(const BlockSpec& block, int64_t width = 1) {
  return {Follows::kOwnedAxis, block.owned.units, width};
}
inline Dim Shared(const BlockSpec& block, int64_t width) {
  return {Follows::kSharedAxis, block.shared.units, width};
}

// The segments of a module whose rows are `parts`, one after another.
std::vector<Segment> Stacked(const std::string& module,
                             const std::vector<Dim>& parts);
// Likewise if they take turns, a unit of each.
std::vector<Segment> Alternating(const std::string& module,
                                 const std::vector<Dim>& parts);

// These three add a weight to `block`. Segments are named without ".weight" or
// ".bias".
WeightSpec& AddMatrix(BlockSpec& block, Role role, std::vector<Segment> modules,
                      Dim columns);
WeightSpec& AddVector(BlockSpec& block, Role role,
                      std::vector<Segment> modules);
void AddBias(BlockSpec& block, Role role, std::vector<Segment> modules);

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_BUILDER_H_
