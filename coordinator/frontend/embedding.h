#ifndef ANYSHARD_COORDINATOR_FRONTEND_EMBEDDING_H_
#define ANYSHARD_COORDINATOR_FRONTEND_EMBEDDING_H_

#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "anyshard/v1/inference.pb.h"
#include "common/base/clock.h"
#include "common/base/executor.h"
#include "coordinator/engine/engine.h"
#include "coordinator/metrics/metrics.h"
#include "coordinator/weights/pooling.h"

namespace anyshard::frontend {

// One request for vectors, from its arrival to its reply, its line in the log
// and its metrics. The engine keeps it alive while its sequences run.
class Embedding : public std::enable_shared_from_this<Embedding> {
 public:
  using Callback = std::function<void(absl::StatusOr<v1::EmbedResponse>)>;

  Embedding(std::string id, Callback done, engine::Engine& engine,
            metrics::Metrics& metrics)
      : id_(std::move(id)),
        done_(std::move(done)),
        engine_(engine),
        metrics_(metrics) {}

  // Runs a sequence for each input. Unless that fails, in which case the caller
  // calls Finish, `output` takes over, which must have one thread.
  absl::Status Submit(std::vector<scheduler::SequenceRequest> sequences,
                      const std::string& adapter,
                      const weights::Pooling& pooling, int64_t dimensions,
                      Executor& output);
  void Finish(const absl::Status& status);
  void Cancel();  // Thread-safe.

 private:
  struct Input {
    int tokens = 0;
    int64_t pooled = 0;  // How many of them.
    std::vector<double> sum;
  };

  void OnUpdate(size_t index,
                const absl::StatusOr<scheduler::SequenceUpdate>& update);
  void Complete(size_t index, const scheduler::SequenceUpdate& last);

  const std::string id_;
  const TimePoint arrived_ = Clock::now();
  Callback done_;  // Null once it is finished.
  engine::Engine& engine_;
  metrics::Metrics& metrics_;

  std::mutex mutex_;
  bool cancelled_ = false;
  std::vector<scheduler::SequenceId> sequences_;

  // Once the sequences are submitted, these are the output thread's.
  bool normalizes_ = false;
  std::vector<Input> inputs_;
  int64_t dimensions_ = 0;
  size_t unfinished_ = 0;
  v1::EmbedResponse response_;
};

}  // namespace anyshard::frontend

#endif  // ANYSHARD_COORDINATOR_FRONTEND_EMBEDDING_H_
