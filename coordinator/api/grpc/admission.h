#ifndef ANYSHARD_COORDINATOR_API_GRPC_ADMISSION_H_
#define ANYSHARD_COORDINATOR_API_GRPC_ADMISSION_H_

#include <atomic>
#include <utility>

#include "absl/status/status.h"
#include "common/base/clock.h"
#include "coordinator/api/grpc/grpc_server.h"
#include "grpcpp/server_context.h"

namespace anyshard::api {

// Who may call as a worker, and who as an operator: see docs/security.md. A
// refusal is Unauthenticated, and tells the caller the cure. Thread-safe.
class Admission {
 public:
  // `access` must outlive this.
  Admission(GrpcOptions options, const frontend::AccessPolicy& access)
      : options_(std::move(options)), access_(access) {}

  // Logs refusals, but at most one a second.
  absl::Status AdmitWorker(const grpc::ServerContextBase& call);
  absl::Status AdmitOperator(const grpc::ServerContextBase& call) const;

 private:
  absl::Status CheckWorker(const grpc::ServerContextBase& call) const;

  const GrpcOptions options_;
  const frontend::AccessPolicy& access_;
  std::atomic<TimePoint> quiet_until_ = TimePoint::min();
};

}  // namespace anyshard::api

#endif  // ANYSHARD_COORDINATOR_API_GRPC_ADMISSION_H_
