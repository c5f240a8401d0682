#ifndef ANYSHARD_COORDINATOR_COORDINATOR_H_
#define ANYSHARD_COORDINATOR_COORDINATOR_H_

#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "coordinator/frontend/admin.h"
#include "coordinator/engine/engine.h"
#include "coordinator/weights/shared_files.h"
#include "coordinator/frontend/frontend.h"
#include "coordinator/frontend/frontend_options.h"
#include "coordinator/api/grpc/grpc_server.h"
#include "coordinator/api/http/http_server.h"
#include "coordinator/metrics/metrics.h"

namespace anyshard {

struct CoordinatorOptions {
  EngineOptions engine;
  FrontendOptions frontend;
  AdminOptions admin;
  GrpcOptions grpc;
  bool vllm_metrics = false;  // Exports series under vLLM's names too.
};

// The parts of a coordinator, started and stopped in the right order.
class Coordinator {
 public:
  // Returns once it listens. `model` must outlive the coordinator.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Start(
      const ServedModel& model, CoordinatorOptions options);
  ~Coordinator();

  Engine& engine() { return *engine_; }
  Frontend& frontend() { return *frontend_; }
  // The routes of docs/http-api.md. The coordinator must outlive them.
  std::unique_ptr<HttpHandler> MakeHttpHandler();
  int grpc_port() const { return grpc_->port(); }
  int local_grpc_port() const { return grpc_->local_port(); }

 private:
  Coordinator() = default;

  SharedFiles files_;
  std::unique_ptr<Metrics> metrics_;
  std::unique_ptr<Engine> engine_;
  std::unique_ptr<Frontend> frontend_;
  std::unique_ptr<Admin> admin_;
  std::mutex starting_;  // Workers can be ready before Start has returned.
  std::unique_ptr<GrpcServer> grpc_;
};

}  // namespace anyshard

#endif  // ANYSHARD_COORDINATOR_COORDINATOR_H_
