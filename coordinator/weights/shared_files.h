#ifndef ANYSHARD_COORDINATOR_WEIGHTS_SHARED_FILES_H_
#define ANYSHARD_COORDINATOR_WEIGHTS_SHARED_FILES_H_

#include <cstdint>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "common/checkpoint/readable_file.h"
#include "coordinator/weights/weights.h"

namespace anyshard::weights {

// The files that workers may read: those in the manifests of the models and
// adapters that someone still holds. Thread-safe.
class SharedFiles {
 public:
  // These keep weak references, and do not touch the disk.
  void Add(const ModelRef& model);
  void Add(const AdapterRef& adapter);

  // Waits for the disk. The bytes come from a file that matches `entry`, and
  // that nobody has written to since that was checked. NotFound if no manifest
  // has `entry`; FailedPrecondition if the file is no longer as described.
  absl::StatusOr<std::string> Read(
      const v1::WeightsFile& entry,
      std::span<const checkpoint::Runs> runs) const;

 private:
  class File;

  void Add(const std::shared_ptr<const void>& owner, const std::string& folder,
           const v1::WeightsFile& entry);

  mutable std::mutex mutex_;
  std::vector<std::shared_ptr<File>> files_;  // The newest last.
};

}  // namespace anyshard::weights

#endif  // ANYSHARD_COORDINATOR_WEIGHTS_SHARED_FILES_H_
