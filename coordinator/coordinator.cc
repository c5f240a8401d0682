#include "coordinator/coordinator.h"

#include <utility>

#include "common/base/status.h"
#include "coordinator/api/openai/routes.h"
#include "coordinator/frontend/resume.h"
#include "coordinator/weights/inspection.h"

namespace anyshard {

absl::StatusOr<std::unique_ptr<Coordinator>> Coordinator::Start(
    const weights::ServedModel& model, CoordinatorOptions options) {
  const weights::ModelRef weights =
      weights::WeightsOf(model, /*version=*/"", /*updates=*/0);
  RETURN_IF_ERROR(frontend::PrepareAdmin(*weights, options.frontend.model_names,
                                         options.admin, options.engine));
  std::unique_ptr<Coordinator> self(new Coordinator());
  self->metrics_ = std::make_unique<metrics::Metrics>(metrics::MetricsOptions{
      .model_name = options.frontend.model_names.front(),
      .prefix_caching = options.engine.prefix_caching,
      .vllm_names = options.vllm_metrics});
  options.engine.settings = frontend::HashOfSettings(model, options.frontend);
  options.engine.on_step = [&metrics = *self->metrics_](const v1::Step& step) {
    metrics.OnStep(step);
  };
  options.engine.on_model =
      [&files = self->files_](const weights::ModelRef& served) {
        files.Add(served);
      };
  options.engine.on_adapter =
      [&files = self->files_](const weights::AdapterRef& adapter) {
        files.Add(adapter);
      };
  options.engine.on_readiness = [self = self.get()](bool ready) {
    const std::lock_guard lock(self->starting_);
    self->grpc_->SetReady(ready);
  };
  const std::lock_guard lock(self->starting_);
  self->engine_ =
      std::make_unique<engine::Engine>(weights, std::move(options.engine));
  self->admin_ = std::make_unique<frontend::Admin>(
      std::move(options.admin), options.frontend.model_names, *self->engine_,
      *self->metrics_);
  frontend::AccessPolicy access({.api_keys = options.frontend.api_keys,
                                 .admin_key = options.grpc.admin_key,
                                 .cluster_token = options.grpc.cluster_token},
                                options.frontend.allow_unauthenticated_clients);
  ASSIGN_OR_RETURN(self->frontend_,
                   frontend::Frontend::Create(
                       model, *self->engine_, *self->metrics_,
                       std::move(options.frontend), std::move(access)));
  ASSIGN_OR_RETURN(
      self->grpc_,
      api::GrpcServer::Start(options.grpc, *self->engine_, *self->frontend_,
                             *self->admin_, self->files_));
  return self;
}

Coordinator::~Coordinator() { engine_->Stop(); }

std::unique_ptr<api::HttpHandler> Coordinator::MakeHttpHandler() {
  return api::MakeHttpApi(*frontend_, *engine_, *admin_);
}

}  // namespace anyshard
