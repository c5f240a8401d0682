#ifndef ANYSHARD_WORKER_WEIGHTS_LOADER_H_
#define ANYSHARD_WORKER_WEIGHTS_LOADER_H_

#include <map>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "common/checkpoint/tensor_source.h"
#include "common/model/model_spec.h"
#include "worker/model/shard_plan.h"
#include "worker/model/workspace.h"
#include "worker/weights/host_table.h"

namespace anyshard::loader {

// One rank's part of a matrix weight. It has a piece for each run of segments
// that are encoded alike, or else for each owned unit or group.
struct Linear {
  struct Piece {
    std::shared_ptr<const Matrix> matrix;
    Range rows;
  };
  std::vector<Piece> pieces;
  int64_t rows = 0;
  int64_t columns = 0;
};

// One rank's part of a block, on its device.
struct LoadedBlock {
  int index = 0;  // In ModelSpec::blocks.
  const model::BlockSpec* spec = nullptr;
  Range owned;
  // If the block has an OrderOfUnits: the checkpoint's number of each owned
  // unit.
  std::vector<int32_t> stored_units;
  std::map<model::Role, Linear> linears;
  std::map<model::Role, View> vectors;
  std::shared_ptr<const HostTable> table;
  // The rest depends on the plan.
  bool keeps_groups = false;  // See BlockShard.
  CacheView cache;
  bool fills_cache = true;  // False if an earlier block of the stage does.
  CacheScales cache_scales;
  View state;  // A row for each slot, and then one for each snapshot.

  const Linear& linear(model::Role role) const { return linears.at(role); }
  // Of a weight with one segment.
  const Matrix& matrix(model::Role role) const {
    return *linear(role).pieces.front().matrix;
  }
  // None if the block has no such weight.
  View vector(model::Role role) const {
    return vectors.contains(role) ? vectors.at(role) : View();
  }
};

// For each element of `dim` that the rank holds, in the order in which it holds
// them, its index in the checkpoint's whole dimension.
std::vector<int32_t> HeldIndices(const LoadedBlock& block,
                                 const model::Dim& dim);

class WeightStore;

struct Sources {
  const checkpoint::TensorSource& model;
  // If its drafter is a checkpoint of its own.
  const checkpoint::TensorSource* draft_model = nullptr;
};

// Reads into `store` the slices that `plan` gives this rank and that it lacks,
// and makes room for their KV cache and state. The store must have been
// narrowed to this plan. The result borrows `model`, `store` and `memory`.
absl::StatusOr<std::vector<LoadedBlock>> LoadBlocks(
    const model::ModelSpec& model, const runner::ShardPlan& plan,
    Sources sources, Backend& backend, WeightStore& store,
    runner::Workspace& memory);

}  // namespace anyshard::loader

#endif  // ANYSHARD_WORKER_WEIGHTS_LOADER_H_
