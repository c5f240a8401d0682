#ifndef ANYSHARD_COORDINATOR_GRAMMAR_LAUNCHER_H_
#define ANYSHARD_COORDINATOR_GRAMMAR_LAUNCHER_H_

#include <functional>
#include <mutex>
#include <optional>
#include <utility>

#include <sys/types.h>

#include "absl/status/statusor.h"
#include "coordinator/grammar/channel.h"
#include "coordinator/grammar/helper.pb.h"

namespace anyshard::grammar {

// Starts processes for grammars. The helper that forks them is started when it
// is first needed, and again if it has died. Thread-safe.
class Launcher {
 public:
  explicit Launcher(std::function<Vocabulary()> vocabulary)
      : vocabulary_(std::move(vocabulary)) {}
  ~Launcher() { StopHelper(); }

  // A channel to a new process, which waits for its Form. Or Unavailable.
  absl::StatusOr<Channel> Launch();

 private:
  absl::StatusOr<Channel> AskHelper();
  absl::Status StartHelper();
  void StopHelper();

  const std::function<Vocabulary()> vocabulary_;
  std::mutex mutex_;
  std::optional<Channel> helper_;
  pid_t pid_ = 0;
};

}  // namespace anyshard::grammar

#endif  // ANYSHARD_COORDINATOR_GRAMMAR_LAUNCHER_H_
