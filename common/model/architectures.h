#ifndef ANYSHARD_COMMON_MODEL_ARCHITECTURES_H_
#define ANYSHARD_COMMON_MODEL_ARCHITECTURES_H_

#include <functional>
#include <string>

#include "absl/status/statusor.h"
#include "common/base/json.h"
#include "common/model/model_spec.h"

namespace anyshard::model {

// Whether the checkpoint has this tensor.
using IsStored = std::function<bool(const std::string& tensor)>;

// Describes the model of a config.json. Every weight has the config's dtype,
// until BindCheckpoint learns better. Fails, listing all obstacles at once, on
// an unknown architecture or on a field that changes the arithmetic in a way
// that is not implemented. Where checkpoints of a family differ in their names,
// `is_stored` decides; without it, they are the published ones.
absl::StatusOr<ModelSpec> DescribeModel(const Json& config,
                                        const IsStored& is_stored = {});

// Likewise for its multi-token-prediction layer, as a model of one layer whose
// embedding and head are the checkpoint's. Also fails if it has none.
absl::StatusOr<ModelSpec> DescribePredictionLayer(
    const Json& config, const IsStored& is_stored = {});

// Makes the float matrices of `model` take `format` while it loads. Only a
// coded format needs a scaling.
void Quantize(ModelSpec& model, quant::WeightFormat format,
              quant::Scaling scaling = {});

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_ARCHITECTURES_H_
