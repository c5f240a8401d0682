// Tells a save that has not finished from a checkpoint. When a trainer saves
// over an earlier one, each shard is valid whether it is old or new, so only
// the folder's past can tell. Thread-safe.

#ifndef ANYSHARD_COORDINATOR_WEIGHTS_FOLDER_HISTORY_H_
#define ANYSHARD_COORDINATOR_WEIGHTS_FOLDER_HISTORY_H_

#include <deque>
#include <map>
#include <mutex>
#include <string>

#include "absl/status/status.h"
#include "anyshard/v1/cluster.pb.h"

namespace anyshard::weights {

class FolderHistory {
 public:
  void NoteLoaded(const std::string& folder, const v1::ModelSource& source);

  // InvalidArgument if some of the files are untouched since the folder was
  // last loaded, and others hold something new.
  absl::Status CheckWhole(const std::string& folder,
                          const v1::ModelSource& source) const;

 private:
  struct Load {
    std::string folder;
    std::map<std::string, v1::WeightsFile> files;  // By name.
  };

  mutable std::mutex mutex_;
  std::deque<Load> loads_;  // The last of each recent folder, oldest first.
};

}  // namespace anyshard::weights

#endif  // ANYSHARD_COORDINATOR_WEIGHTS_FOLDER_HISTORY_H_
