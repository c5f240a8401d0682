// Which files of a model folder hold its weights.

#ifndef ANYSHARD_COMMON_CHECKPOINT_WEIGHT_FILES_H_
#define ANYSHARD_COMMON_CHECKPOINT_WEIGHT_FILES_H_

#include <cstdint>
#include <map>
#include <set>
#include <string>

#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "common/base/units.h"

namespace anyshard::checkpoint {

inline constexpr char kSingleWeightsFile[] = "model.safetensors";
inline constexpr char kWeightsIndexFile[] = "model.safetensors.index.json";
inline constexpr int64_t kMaxIndexBytes = 128 * kMiB;
inline constexpr size_t kMaxWeightFiles = 4096;

struct WeightFiles {
  // Relative to the folder and within it. Those of an index may be absent.
  std::set<std::string> names;
  // The index's file for each tensor. Empty if no index is in use.
  std::map<std::string, std::string> file_of_tensor;
};

// Chooses model.safetensors, else the shards of the index (the order in which
// transformers looks), else every safetensors file in the folder, less
// Mistral's consolidated copy if there are numbered shards. If there is none,
// the error says what was found instead.
absl::StatusOr<WeightFiles> FindWeightFiles(const std::string& folder);

// Fails, naming both, if model.safetensors hides a sharded checkpoint. That is
// how transformers leaves a folder when it saves shards over a single file.
absl::Status CheckOneCheckpoint(const std::string& folder);

// Whether `path`, appended to a folder, names something inside that folder.
bool IsContainedPath(absl::string_view path);

}  // namespace anyshard::checkpoint

#endif  // ANYSHARD_COMMON_CHECKPOINT_WEIGHT_FILES_H_
