// Notices when the coordinator's files are no longer those that were loaded, as
// after a trainer has saved over them.

#ifndef ANYSHARD_COORDINATOR_WEIGHTS_FILE_WATCHER_H_
#define ANYSHARD_COORDINATOR_WEIGHTS_FILE_WATCHER_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "common/base/executor.h"
#include "coordinator/weights/weights.h"

namespace anyshard::weights {

class FileWatcher {
 public:
  // All are called on its own thread, which alone waits for the disk.
  struct Callbacks {
    std::function<ModelRef()> model;
    std::function<std::shared_ptr<const AdapterMap>()> adapters;
    std::function<void(ChangedFiles)> report;  // After every look.
  };

  explicit FileWatcher(Callbacks callbacks);
  ~FileWatcher() { stopping_ = true; }

 private:
  struct Sighting {
    uint64_t local_stamp = 0;
    bool matches = false;
    int looks_until_hashed = 0;
  };
  // By path and expected hash.
  using Sightings = std::map<std::pair<std::string, uint64_t>, Sighting>;

  void LookAt(TimePoint time);
  ChangedFiles Look();
  bool Matches(const std::string& path, const v1::WeightsFile& entry,
               const Sightings& before);

  const Callbacks callbacks_;
  Sightings sightings_;
  std::atomic<bool> stopping_ = false;
  Executor thread_{1};  // Last, since its tasks use the rest.
};

}  // namespace anyshard::weights

#endif  // ANYSHARD_COORDINATOR_WEIGHTS_FILE_WATCHER_H_
