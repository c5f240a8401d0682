#ifndef ANYSHARD_WORKER_MODEL_FUSION_H_
#define ANYSHARD_WORKER_MODEL_FUSION_H_

#include "absl/status/statusor.h"
#include "worker/model/batch.h"
#include "worker/weights/loader.h"

namespace anyshard::runner {

// The start of a multi-token-prediction layer. See model::Predictor.
class Fusion {
 public:
  // Borrows `block`, and what `rank` does.
  static absl::StatusOr<Fusion> Create(const RankContext& rank,
                                       const loader::LoadedBlock& block,
                                       Workspace& memory);

  // Where Run expects the state of each token of the batch.
  View states(int64_t tokens) const {
    return joined_.Rows({0, tokens})
        .Columns({rank_.model.hidden, joined_.columns});
  }

  // Replaces the embedding in the residual. See ops::AddToResidual for
  // `overflows`.
  absl::Status Run(const Batch& batch, View overflows) const;

 private:
  Fusion(const RankContext& rank, const loader::LoadedBlock& block)
      : rank_(rank), block_(&block) {}

  void Project(View joined, View residual, View overflows) const;

  RankContext rank_;
  const loader::LoadedBlock* block_;
  View joined_;    // [tokens, embedding | state]
  View embedded_;  // This rank's channels of the embedding's projection.
};

}  // namespace anyshard::runner

#endif  // ANYSHARD_WORKER_MODEL_FUSION_H_
