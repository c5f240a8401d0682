#ifndef ANYSHARD_COORDINATOR_COORDINATOR_H_
#define ANYSHARD_COORDINATOR_COORDINATOR_H_

#include <memory>
#include <mutex>

#include "absl/status/statusor.h"
#include "coordinator/api/grpc/grpc_server.h"
#include "coordinator/api/http/http_server.h"
#include "coordinator/engine/engine.h"
#include "coordinator/frontend/admin.h"
#include "coordinator/frontend/frontend.h"
#include "coordinator/frontend/frontend_options.h"
#include "coordinator/metrics/metrics.h"
#include "coordinator/weights/shared_files.h"

namespace anyshard {

struct CoordinatorOptions {
  engine::EngineOptions engine;
  frontend::FrontendOptions frontend;
  weights::AdminOptions admin;
  api::GrpcOptions grpc;
  bool vllm_metrics = false;  // Exports series under vLLM's names too.
};

// The parts of a coordinator, started and stopped in the right order.
class Coordinator {
 public:
  // Returns once it listens. `model` must outlive the coordinator.
  static absl::StatusOr<std::unique_ptr<Coordinator>> Start(
      const weights::ServedModel& model, CoordinatorOptions options);
  ~Coordinator();

  engine::Engine& engine() { return *engine_; }
  frontend::Frontend& frontend() { return *frontend_; }
  // The routes of docs/http-api.md. The coordinator must outlive them.
  std::unique_ptr<api::HttpHandler> MakeHttpHandler();
  int grpc_port() const { return grpc_->port(); }
  int local_grpc_port() const { return grpc_->local_port(); }

 private:
  Coordinator() = default;

  weights::SharedFiles files_;
  std::unique_ptr<metrics::Metrics> metrics_;
  std::unique_ptr<engine::Engine> engine_;
  std::unique_ptr<frontend::Frontend> frontend_;
  std::unique_ptr<frontend::Admin> admin_;
  std::mutex starting_;  // Workers can be ready before Start has returned.
  std::unique_ptr<api::GrpcServer> grpc_;
};

}  // namespace anyshard

#endif  // ANYSHARD_COORDINATOR_COORDINATOR_H_
