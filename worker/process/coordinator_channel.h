// How a worker reaches its coordinator, and proves that it may.

#ifndef ANYSHARD_WORKER_PROCESS_COORDINATOR_CHANNEL_H_
#define ANYSHARD_WORKER_PROCESS_COORDINATOR_CHANNEL_H_

#include <memory>

#include "absl/status/statusor.h"
#include "grpcpp/channel.h"
#include "grpcpp/client_context.h"
#include "worker/process/worker.h"

namespace anyshard::worker {

// A new channel, which resolves the name and reads the TLS files afresh, and
// has no back-off to wait out. FailedPrecondition if those files are unusable.
absl::StatusOr<std::shared_ptr<grpc::Channel>> NewCoordinatorChannel(
    const WorkerOptions& options);

// For every call on such a channel.
void AddCredentials(const WorkerOptions& options, grpc::ClientContext& context);

// Turns the status of a failed call into one that says why and what to do:
// Unauthenticated for a wrong token or certificate, and FailedPrecondition if
// the two sides disagree about TLS. Any other passes unchanged. It may connect
// to the coordinator to find out, and then takes up to a few seconds.
absl::Status ExplainFailure(const WorkerOptions& options,
                            const grpc::Status& status);

}  // namespace anyshard::worker

#endif  // ANYSHARD_WORKER_PROCESS_COORDINATOR_CHANNEL_H_
