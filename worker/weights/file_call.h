#ifndef ANYSHARD_WORKER_WEIGHTS_FILE_CALL_H_
#define ANYSHARD_WORKER_WEIGHTS_FILE_CALL_H_

#include <memory>
#include <span>

#include "absl/status/status.h"
#include "anyshard/v1/cluster.pb.h"
#include "common/checkpoint/readable_file.h"
#include "worker/weights/files_link.h"

namespace anyshard::loader {

// One request to the coordinator's Files service. Thread-safe.
class FileCall {
 public:
  // Sends it, and does not wait. Borrows `link`.
  FileCall(const FilesLink& link, const v1::WeightsFile& file,
           std::span<const checkpoint::Runs> runs);
  // Cancels it.
  ~FileCall();

  // Unavailable if the reply is lost, late or damaged.
  absl::Status Wait() const;

  // Only after Wait has succeeded.
  const char* data() const;

 private:
  struct State;

  const FilesLink& link_;
  std::unique_ptr<State> state_;
};

}  // namespace anyshard::loader

#endif  // ANYSHARD_WORKER_WEIGHTS_FILE_CALL_H_
