// Coordinator and workers derive the model from a ModelSource by the same code.
// It comes with its prediction layer, if that is asked for. A draft model has
// files of its own, so the caller opens and attaches it.

#ifndef ANYSHARD_COMMON_NET_MODEL_SOURCE_H_
#define ANYSHARD_COMMON_NET_MODEL_SOURCE_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "anyshard/v1/cluster.pb.h"
#include "common/checkpoint/checkpoint.h"
#include "common/model/model_spec.h"
#include "common/quant/scheme.h"

namespace anyshard::net {

// How the configs say that the checkpoint is quantized. Fails if
// source.quantization() would quantize it again.
absl::StatusOr<quant::Scheme> SchemeOf(const v1::ModelSource& source);

// The model as config.json alone describes it.
absl::StatusOr<model::ModelSpec> EstimateModel(const v1::ModelSource& source);

// The files of source.files() in `folder`. Fails if one differs from its entry.
absl::StatusOr<std::unique_ptr<checkpoint::Checkpoint>> OpenAsListed(
    const std::string& folder, const v1::ModelSource& source);

struct OpenedModel {
  model::ModelSpec spec;
  std::unique_ptr<checkpoint::TensorSource> weights;
  std::unique_ptr<checkpoint::TensorSource> draft_weights;  // Of a draft model.
};

// The model as those files hold it. Also fails if they do not match the config.
absl::StatusOr<OpenedModel> OpenModel(const v1::ModelSource& source,
                                      const std::string& folder);

// The same for a checkpoint that the caller has opened, and has compared with
// source.files(). `folder` is for messages.
absl::StatusOr<OpenedModel> BindModel(
    const v1::ModelSource& source,
    std::unique_ptr<checkpoint::Checkpoint> checkpoint,
    const std::string& folder);

// Equal for sources from which workers load the same values, wherever their
// files lie and whenever those were written.
uint64_t ContentHash(v1::ModelSource source);

// All of `source` that results depend on.
v1::ModelSource WithoutDrafter(v1::ModelSource source);

}  // namespace anyshard::net

#endif  // ANYSHARD_COMMON_NET_MODEL_SOURCE_H_
