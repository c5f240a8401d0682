// The terms in which ModelBuilder lists a block's weights.

#ifndef ANYSHARD_COMMON_MODEL_WEIGHT_SPECS_H_
#define ANYSHARD_COMMON_MODEL_WEIGHT_SPECS_H_

#include <string>
#include <vector>

#include "common/model/model_spec.h"

namespace anyshard::model {

using Segments = std::vector<Segment>;

inline Dim Whole(int64_t size) { return {.units = size}; }
inline Dim Owned(const BlockSpec& block, int64_t width = 1) {
  return {Follows::kOwnedAxis, block.owned.units, width};
}
inline Dim Shared(const BlockSpec& block, int64_t width) {
  return {Follows::kSharedAxis, block.shared.units, width};
}

// The segments of a module whose rows are `parts`, one after another.
Segments Stacked(const std::string& module, const std::vector<Dim>& parts);

// Likewise if they take `turns` turns, with an equal share of each part in
// each.
Segments Alternating(const std::string& module, const std::vector<Dim>& parts,
                     int64_t turns);

inline void Append(Segments& to, const Segments& more) {
  to.insert(to.end(), more.begin(), more.end());
}

// Modules are named without the suffix.
WeightSpec& AddVector(BlockSpec& block, Role role, Segments modules,
                      const char* suffix = ".weight");
WeightSpec& AddMatrix(BlockSpec& block, Role role, Segments modules,
                      Dim columns, const char* suffix = ".weight");
void AddNorm(BlockSpec& block, Role role, const Norm& norm,
             const std::string& module, Dim size);

// Each module has the shape of its channels.
void AddConvolution(BlockSpec& block, const Segments& modules, int64_t taps);

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_WEIGHT_SPECS_H_
