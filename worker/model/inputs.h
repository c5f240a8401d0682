#ifndef ANYSHARD_WORKER_MODEL_INPUTS_H_
#define ANYSHARD_WORKER_MODEL_INPUTS_H_

#include <map>
#include <span>

#include "absl/status/statusor.h"
#include "worker/model/slot_table.h"
#include "worker/weights/loader.h"

namespace anyshard::runner {

// Makes the batches of one model, in buffers that fit the largest step.
class Inputs {
 public:
  // Borrows what `rank` does, and the specs of `blocks`.
  static absl::StatusOr<Inputs> Create(
      const RankContext& rank, std::span<const loader::LoadedBlock> blocks,
      Workspace& memory);

  // Their pages must be in `slots`. Leaves `output` and `adapters` unset.
  Batch Upload(std::span<const Chunk> chunks, const SlotTable& slots) const;
  // Comes before the layers. It may be part of a Backend::Repeat.
  void MakeAngles(const Batch& batch) const;

 private:
  explicit Inputs(const RankContext& rank) : rank_(rank) {}

  Checkpoints UploadCheckpoints(std::span<const Chunk> chunks,
                                std::span<const ChunkInfo> whole) const;

  RankContext rank_;
  Batch room_;  // Each view at its largest.
  std::map<const model::RopeSpec*, View> frequencies_;
};

// Copies one row of the recurrent state of every block to another.
void CopyState(Backend& backend, std::span<const loader::LoadedBlock> blocks,
               int64_t from, int64_t to);

}  // namespace anyshard::runner

#endif  // ANYSHARD_WORKER_MODEL_INPUTS_H_
