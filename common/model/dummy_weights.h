#ifndef ANYSHARD_COMMON_MODEL_DUMMY_WEIGHTS_H_
#define ANYSHARD_COMMON_MODEL_DUMMY_WEIGHTS_H_

#include <memory>

#include "common/checkpoint/tensor_source.h"
#include "common/model/model_spec.h"

namespace anyshard::model {

// Weights for `model` without a checkpoint. A value depends on its tensor's
// name and its global index alone, so every layout sees the same model, and is
// scaled so that a projection keeps activations near unit size. Quantized
// linears are made up in their stored form.
std::unique_ptr<checkpoint::TensorSource> MakeDummyWeights(
    const ModelSpec& model);

}  // namespace anyshard::model

#endif  // ANYSHARD_COMMON_MODEL_DUMMY_WEIGHTS_H_
