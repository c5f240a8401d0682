#ifndef ANYSHARD_WORKER_PROCESS_REGISTRATION_H_
#define ANYSHARD_WORKER_PROCESS_REGISTRATION_H_

#include "absl/status/statusor.h"
#include "anyshard/v1/cluster.pb.h"
#include "kernels/device.h"
#include "worker/process/worker.h"

namespace anyshard::worker {

// This process and its machine as they are now, without what it remembers from
// earlier connections.
absl::StatusOr<v1::Registration> DescribeWorker(const WorkerOptions& options,
                                                const Device& device);

}  // namespace anyshard::worker

#endif  // ANYSHARD_WORKER_PROCESS_REGISTRATION_H_
