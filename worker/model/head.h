#ifndef ANYSHARD_WORKER_MODEL_HEAD_H_
#define ANYSHARD_WORKER_MODEL_HEAD_H_

#include <functional>
#include <optional>
#include <vector>

#include "absl/status/statusor.h"
#include "worker/model/sampler.h"
#include "worker/model/slot_table.h"
#include "worker/weights/loader.h"

namespace anyshard::runner {

// Takes one message of a step's results.
using ResultSink = std::function<void(StepResult)>;

// Waits for the masks of the next step that has any.
using MaskSource = std::function<absl::StatusOr<StepMasks>()>;

// The end of the last stage: computes the logits that a step needs, and turns
// them into what it asks for.
class Head {
 public:
  static absl::StatusOr<Head> Create(const RankContext& rank,
                                     const loader::LoadedBlock& block,
                                     Workspace& memory);

  // Adds to `result`, for which it waits until the device has done all that is
  // queued. Logits themselves are large, so they go to `early` as they are
  // made. It asks for `masks` only once it has queued the logits.
  absl::Status Run(const Step& step, const SlotTable& slots, const Batch& batch,
                   const MaskSource& masks, const ResultSink& early,
                   StepResult& result);

 private:
  Head(const RankContext& rank, const loader::LoadedBlock& block,
       const Sampler& sampler)
      : rank_(rank),
        block_(&block),
        sampler_(sampler),
        masks_(rank.plan.capacity.slots) {}

  absl::Status CheckWeights();
  // These rows of the residual, after the last norm.
  View States(const std::vector<int32_t>& tokens, const Batch& batch);
  // Of those rows, in the sampler's buffer.
  View Logits(const std::vector<int32_t>& tokens, const Batch& batch);
  absl::Status SendLogits(const Step& step, const Batch& batch,
                          const ResultSink& sink);
  absl::Status Pool(const Step& step, const Batch& batch, StepResult& result);
  absl::Status AwaitMasks(const Step& step, const MaskSource& source,
                          std::span<LogitRow> rows);

  RankContext rank_;
  const loader::LoadedBlock* block_;
  Sampler sampler_;
  View indices_;
  View states_;
  std::vector<std::optional<std::vector<uint32_t>>> masks_;  // By slot.
};

}  // namespace anyshard::runner

#endif  // ANYSHARD_WORKER_MODEL_HEAD_H_
