#ifndef ANYSHARD_WORKER_WEIGHTS_WEIGHT_STORE_H_
#define ANYSHARD_WORKER_WEIGHTS_WEIGHT_STORE_H_

#include <atomic>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "anyshard/v1/cluster.pb.h"
#include "worker/weights/loader.h"

namespace anyshard::loader {

// The weights on a worker's device, block by block. They outlive the epoch that
// loaded them, so that the next loads only what it lacks. For the thread that
// drives the device.
class WeightStore {
 public:
  // Frees all that `plan` has no use for.
  void NarrowTo(const model::ModelSpec& model, const v1::ShardPlan& plan);
  void Clear();
  bool empty() const { return blocks_.empty(); }

  // Gives `block` its weights, if they are here.
  bool Fill(LoadedBlock& block) const;
  // `memory` holds the block's vectors.
  void Add(const LoadedBlock& block, runner::Workspace memory, int64_t bytes);
  // By StoredLayout::transform and columns, so that each is held once.
  std::weak_ptr<const InputTransform>& transform(const std::string& name,
                                                 Range columns) {
    return transforms_[{name, columns.begin, columns.end}];
  }
  // Stops at the first error.
  absl::Status ForEachMatrix(
      absl::FunctionRef<absl::Status(const Matrix&)> visit) const;

  // All of `plan` has been loaded. That is the holding until anything is freed.
  void NoteComplete(const v1::ShardPlan& plan);
  const std::optional<v1::Holding>& holding() const { return holding_; }

  // Of all blocks ever added. Thread-safe.
  int64_t bytes_loaded() const { return bytes_loaded_; }

 private:
  struct Entry {
    LoadedBlock block;  // Without its spec, which is an epoch's.
    runner::Workspace memory;
  };

  bool ShareAMatrix(int block, int twin) const;

  std::string origin_;
  std::map<int, Entry> blocks_;  // By index.
  std::map<std::tuple<std::string, int64_t, int64_t>,
           std::weak_ptr<const InputTransform>>
      transforms_;
  std::optional<v1::Holding> holding_;
  std::atomic<int64_t> bytes_loaded_ = 0;
};

}  // namespace anyshard::loader

#endif  // ANYSHARD_WORKER_WEIGHTS_WEIGHT_STORE_H_
