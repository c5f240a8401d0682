#ifndef ANYSHARD_WORKER_PROCESS_CONNECTION_H_
#define ANYSHARD_WORKER_PROCESS_CONNECTION_H_

#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "anyshard/v1/cluster.pb.h"
#include "worker/process/worker.h"

namespace anyshard::worker {

// One Join call. It reads on one thread of its own and sends heartbeats on
// another. Thread-safe.
class Connection {
 public:
  struct Callbacks {
    // For each message, in order. It must not wait: leases would wait too.
    std::function<void(v1::CoordinatorMessage)> receive;
    std::function<v1::WorkerMessage()> heartbeat;
    std::function<void()> ended;  // After the last message.
  };

  // Returns when the coordinator has answered or refused, and fails if it is
  // silent for long. Borrows `options`.
  static absl::StatusOr<std::shared_ptr<Connection>> Dial(
      const WorkerOptions& options);

  virtual ~Connection() = default;

  // Once. Finish must follow.
  virtual void Start(v1::WorkerMessage registration, Callbacks callbacks) = 0;

  // Waits until the network has taken the message. Once the call has ended,
  // both drop it.
  virtual void Send(const v1::WorkerMessage& message) = 0;
  // Does not wait. No later message overtakes it.
  virtual void Post(v1::WorkerMessage message) = 0;

  // The coordinator's numeric address, once a message has come.
  virtual std::string peer() const = 0;

  // Ends the call if need be, and waits for its callbacks.
  virtual void Finish() = 0;
  // After Finish: why it ended. This may take some seconds to find out.
  virtual absl::Status Explain() const = 0;
};

}  // namespace anyshard::worker

#endif  // ANYSHARD_WORKER_PROCESS_CONNECTION_H_
