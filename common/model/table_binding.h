// BindCheckpoint's work on tables of integers and on n-gram tables.

#ifndef ANYSHARD_COMMON_MODEL_TABLE_BINDING_H_
#define ANYSHARD_COMMON_MODEL_TABLE_BINDING_H_

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/checkpoint/checkpoint.h"
#include "common/model/model_spec.h"
#include "common/quant/layout_finder.h"

namespace anyshard::model {

// For a weight of Form::kIndices.
void BindIndices(const checkpoint::Checkpoint& checkpoint, WeightSpec& weight,
                 quant::Findings& found);

// All values of such a weight. Fails if one is not below its bound.
absl::StatusOr<std::vector<int32_t>> ReadIndices(
    const checkpoint::TensorSource& source, const WeightSpec& weight);

// Stored multipliers of the hash replace those that follow from the config, as
// in transformers. Fails only if a file cannot be read.
absl::Status BindTable(const checkpoint::Checkpoint& checkpoint,
                       int64_t vocabulary, NgramTable& table,
                       quant::Findings& found);

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_TABLE_BINDING_H_
